//! Affinity: a call that names something, such as a stored response, goes where that is held.
//!
//! Who holds what is remembered only to save sends. An upstream refuses a call that names what it
//! lacks, so after a restart, or at another replica, the holder is found by asking each in turn.

use std::sync::Arc;

use http::{Method, StatusCode};
use memchr::memmem;
use quick_cache::sync::Cache;

use crate::{
    classify::{self, ResponseView},
    policy::{Class, Effect, Selector},
    proxy::{Body, Call, Outcome, admission::is_id},
    util::Digest,
};

/// Of all upstreams together. Those least used are forgotten first.
const MAX_REMEMBERED: usize = 100_000;
/// Of one request or answer.
const MAX_IDS: usize = 16;
/// A longer value, such as encrypted reasoning, is known by its end.
const MAX_ID: usize = 256;

/// Which upstream holds each thing that calls have made or named.
pub struct Holders(Cache<Digest, Holder>);

#[derive(Clone)]
pub struct Holder {
    pub upstream: Arc<str>,
    /// Otherwise it has only served a call that named the thing, which others might too.
    pub is_maker: bool,
}

/// What one call names.
#[derive(Default)]
pub struct Names {
    ids: Vec<Vec<u8>>,
    /// The call lists or makes things, if it names none.
    is_about_things: bool,
}

impl Default for Holders {
    fn default() -> Self {
        Self(Cache::new(MAX_REMEMBERED))
    }
}

impl Holders {
    pub fn find(&self, call: &Call, names: &Names) -> Option<Holder> {
        let known = names.ids.iter().filter_map(|id| self.0.get(&key(call, id)));
        known.min_by_key(|holder| !holder.is_maker)
    }

    /// Takes in an outcome of `call` that came from `upstream`.
    pub fn learn(&self, call: &Call, outcome: &Outcome, upstream: &Arc<str>) {
        let route = &call.route.policy;
        let (Some(affinity), Ok(answer), Class::Success) =
            (&route.affinity, &outcome.result, outcome.class)
        else {
            return;
        };
        let holder = |is_maker| Holder { upstream: Arc::clone(upstream), is_maker };
        for named in Names::of(call).ids.iter().map(|id| key(call, id)) {
            if self.0.peek(&named).is_none_or(|known| !known.is_maker) {
                self.0.insert(named, holder(false));
            }
        }
        let (status, headers, body) = (answer.status(), answer.headers(), answer.body().in_hand());
        let answer = ResponseView { status, headers, body };
        for made in classify::fields(route, &answer, &affinity.made_in).iter().take(MAX_IDS) {
            self.0.insert(key(call, id_in(made)), holder(true));
        }
    }
}

impl Names {
    pub fn of(call: &Call) -> &Self {
        call.names.get_or_init(|| Self::find(call).into())
    }

    fn find(call: &Call) -> Self {
        let Some(affinity) = &call.route.policy.affinity else { return Self::default() };
        let (view, mut names) = (call.view(), Self::default());
        let mut note = |value: &[u8]| {
            if names.ids.len() < MAX_IDS && !value.is_empty() {
                names.ids.push(id_in(value).to_vec());
            }
        };
        // The path of a computation holds a model or a project, which other upstreams have too.
        let computes = call.method == Method::POST
            && call.route.policy.usual_effect(&call.method) == Effect::None;
        for selector in affinity.named_in.iter().filter(|it| !computes || **it != Selector::Path) {
            if *selector == Selector::Path {
                names.is_about_things = true;
                call.target
                    .path()
                    .split('/')
                    .filter(|it| is_id(it))
                    .for_each(|it| note(it.as_bytes()));
            } else {
                view.each(selector, &mut |value| note(&value));
            }
        }
        names
    }

    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// Whether it matters which upstream gets the call.
    pub fn are_binding(&self) -> bool {
        self.is_about_things || !self.is_empty()
    }

    /// Whether an outcome seems to say that its upstream lacks what is named: it is a 404, or a
    /// refusal that quotes an id.
    pub fn are_missing_in(&self, outcome: &Outcome) -> bool {
        let Ok(answer) = &outcome.result else { return false };
        let is_quoted = || {
            let Body::Whole(body) = answer.body() else { return false };
            let plain = classify::decode_whole(answer.headers(), body, classify::MAX_BODY);
            self.ids.iter().any(|id| memmem::find(plain.as_deref().unwrap_or(body), id).is_some())
        };
        !self.is_empty()
            && matches!(outcome.class, Class::Permanent | Class::Critical)
            && (answer.status() == StatusCode::NOT_FOUND || is_quoted())
    }
}

/// One thing may be named by its id in one place, and by a path or URL in another.
fn id_in(value: &[u8]) -> &[u8] {
    let end = &value[value.len().saturating_sub(MAX_ID)..];
    end.rsplit(|byte| *byte == b'/').find(|part| !part.is_empty()).unwrap_or(end)
}

fn key(call: &Call, id: &[u8]) -> Digest {
    Digest::of([call.route.upstream.name.as_bytes(), id])
}
