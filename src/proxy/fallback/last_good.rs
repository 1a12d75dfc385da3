//! The last good answer to each read, for each caller, in bounded memory.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{ACCEPT_ENCODING, AGE, CACHE_CONTROL, VARY},
};
use quick_cache::{Weighter, sync::Cache};
use tokio::time::Instant;

use crate::{
    policy::{Canned, Class, Effect, Limits},
    proxy::{Body, Call, Outcome, headers},
    util::Digest,
};

const MAX_BYTES: usize = 64 << 20;
const MAX_ANSWER: usize = 1 << 20;
/// Of one request, as `Vary` tells them apart.
const MAX_VARIANTS: usize = 4;

pub struct LastGood {
    /// The newest variant first.
    requests: Cache<Digest, Arc<[Arc<Variant>]>, ByBytes>,
}

struct Variant {
    varies_by: Vec<HeaderName>,
    values: Digest,
    answer: Canned,
    received: Instant,
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<Digest, Arc<[Arc<Variant>]>> for ByBytes {
    fn weight(&self, _: &Digest, variants: &Arc<[Arc<Variant>]>) -> u64 {
        variants
            .iter()
            .map(|variant| (size_of::<Variant>() + variant.answer.footprint()) as u64)
            .sum()
    }
}

impl LastGood {
    pub fn new(limits: &Limits) -> Self {
        let bytes = limits.share(8, MAX_BYTES);
        // Few estimated items make few shards, each with room for the largest entry.
        let items = 4 * bytes.div_ceil(MAX_ANSWER);
        Self { requests: Cache::with_weighter(items, bytes as u64, ByBytes) }
    }

    pub fn recall(&self, call: &Call, oldest: Duration) -> Option<Canned> {
        let variants = self.requests.get(&key(call)?)?;
        let variant = variants.iter().find(|v| v.values == values(call, &v.varies_by))?;
        let age = Some(variant.received.elapsed()).filter(|age| *age <= oldest)?;
        let mut answer = variant.answer.clone();
        let earlier = answer.headers.get(AGE).and_then(|age| age.to_str().ok()?.parse().ok());
        answer.headers.insert(AGE, age.as_secs().saturating_add(earlier.unwrap_or(0)).into());
        Some(answer)
    }

    pub fn learn(self: &Arc<Self>, call: &Call, outcome: &mut Outcome) {
        let (Ok(answer), None) = (&mut outcome.result, outcome.source) else { return };
        let says_nothing_new = matches!(outcome.class, Class::Transient | Class::Throttled)
            || matches!(answer.status(), StatusCode::NOT_MODIFIED | StatusCode::PARTIAL_CONTENT);
        let Some(key) = key(call).filter(|_| !says_nothing_new) else { return };
        let may_keep = outcome.class == Class::Success
            && answer.status().is_success()
            && !headers::has_token(call.headers.get_all(&CACHE_CONTROL), "no-store")
            && !headers::has_token(answer.headers().get_all(CACHE_CONTROL), "no-store");
        let Some(varies_by) = varies_by(answer.headers()).filter(|_| may_keep) else {
            // What is gone, forbidden or not to be kept must not come back in an outage.
            self.requests.remove(&key);
            return;
        };

        let values = values(call, &varies_by);
        let head = Canned::copy_of(answer.status(), answer.headers(), &[]);
        let this = Arc::clone(self);
        let keep = move |body: Bytes| {
            let answer = Canned { body, ..head };
            this.keep(key, Variant { varies_by, values, answer, received: Instant::now() });
        };
        match answer.body_mut() {
            Body::Whole(body) if body.len() <= MAX_ANSWER => keep(Bytes::copy_from_slice(body)),
            Body::Streaming(flow) if flow.events().is_none() => {
                flow.copy_when_whole(MAX_ANSWER, keep)
            }
            _ => {}
        }
    }

    fn keep(&self, key: Digest, newest: Variant) {
        let (older, newest) = (self.requests.peek(&key).unwrap_or_default(), Arc::new(newest));
        let others =
            older.iter().filter(|v| v.varies_by == newest.varies_by && v.values != newest.values);
        let variants = [&newest].into_iter().chain(others).take(MAX_VARIANTS).cloned();
        self.requests.insert(key, variants.collect());
    }
}

/// `None` for a call whose answer cannot stand in for a later one's.
fn key(call: &Call) -> Option<Digest> {
    let body = call.payload.bytes().filter(|_| call.effect() == Effect::None)?;
    Some(call.identity(&call.view()).and(call.target.as_str().as_bytes()).and(body))
}

/// `None` for `Vary: *`.
fn varies_by(answer: &HeaderMap) -> Option<Vec<HeaderName>> {
    let named =
        answer.get_all(VARY).iter().flat_map(headers::tokens).filter(|name| !name.is_empty());
    let names = named.map(|name| HeaderName::from_bytes(name).ok().filter(|name| name != "*"));
    names.chain([Some(ACCEPT_ENCODING)]).collect()
}

fn values(call: &Call, names: &[HeaderName]) -> Digest {
    let of_name =
        |name| call.headers.get_all(name).iter().map(HeaderValue::as_bytes).chain([&b"\n"[..]]);
    Digest::of(names.iter().flat_map(of_name))
}
