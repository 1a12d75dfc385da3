//! Who may read a job's status: whoever shows as much of its caller as a GET can.

use http::HeaderName;

use crate::{
    classify::{RequestView, sounds_secret},
    durable::idempotency::hash_of_fields,
    policy::{Route, Selector},
    store::{Hash, JobProgress, Store},
};

pub fn credential(store: &Store, view: &RequestView) -> Hash {
    presentable(store, view, view.trusted_parts())
}

pub fn doubtful_headers(store: &Store, view: &RequestView) -> Vec<(String, Hash)> {
    let hashed = |name: &HeaderName| Some((name.to_string(), header(store, view, name)?));
    view.doubtful_headers().into_iter().filter_map(hashed).collect()
}

pub fn may_read(store: &Store, route: &Route, view: &RequestView, job: &JobProgress) -> bool {
    // Release 0.1.0 took cookies for a part of the credential.
    let as_before = || presentable(store, view, view.listed_parts());
    let is_anonymous = job.caller == Hash::default();
    let agrees = |(name, value): &(String, Hash)| {
        let Ok(name) = HeaderName::try_from(name) else { return false };
        match header(store, view, &name) {
            _ if route.doubts.neutral.contains(&name) => true,
            Some(shown) => shown == *value,
            // Beside a listed credential, a GET need not repeat each plain header of the call.
            None => !is_anonymous && !sounds_secret(name.as_str()),
        }
    };
    (credential(store, view) == job.caller || as_before() == job.caller)
        && job.doubtful_headers.iter().all(agrees)
}

fn presentable<'s>(
    store: &Store,
    view: &RequestView,
    parts: impl Iterator<Item = &'s Selector>,
) -> Hash {
    let parts = parts.filter(|part| matches!(part, Selector::Header(_) | Selector::Query(_)));
    hash_of_fields(store, view, parts).unwrap_or_default()
}

fn header(store: &Store, view: &RequestView, name: &HeaderName) -> Option<Hash> {
    hash_of_fields(store, view, [Selector::Header(name.clone())].iter())
}
