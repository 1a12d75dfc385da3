//! Times sends, to learn what is usual for each kind of call.
//!
//! With `hedge` on, every call that could be hedged is timed. With it off, only a sample is, which
//! is enough for the status page to say where hedging would help.

use std::{
    hash::BuildHasher,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::quality::FixedState;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{Call, UpstreamState};
use crate::{
    guard::{LatencyHistogram, LatencyTail, Trait, Traits},
    policy::{Effect, Selector},
    util::{Digest, Forgettable},
};

/// With hedging off, at most one call of a route is timed in this long.
const SAMPLE_GAP: Duration = Duration::from_millis(20);
/// A kind of call that has not succeeded for this long may be forgotten, and shows no tail.
const RETENTION: Duration = Duration::from_mins(10);

/// A stream's first content comes far sooner than a whole answer.
static KIND_FROM: LazyLock<Vec<Selector>> = LazyLock::new(|| {
    ["method", "json.model", "json.stream"].iter().filter_map(|it| it.parse().ok()).collect()
});

/// The latencies of one kind of call.
pub(super) struct KindLatency {
    /// The route's name, unless this stands for all its endpoints together.
    route: Option<Arc<str>>,
    seen: Mutex<(LatencyHistogram, Instant)>,
}

/// Picks the calls of a route that are timed although they will not be hedged.
pub(super) struct LatencySampler {
    origin: Instant,
    next_micros: AtomicU64,
}

/// Times the sends of one call.
pub(super) struct SendTimer<'c> {
    call: &'c Call,
    /// Its route and model at its own endpoint, and at any. The second serves until the first is
    /// known, which it never is where paths hold names.
    kinds: [Digest; 2],
    sent_at: Mutex<Option<Instant>>,
    /// The upstream of its latest send.
    sent_to: Mutex<Option<Arc<str>>>,
    started: Notify,
    /// Set when a send or its hedge has won.
    pub is_decided: Arc<AtomicBool>,
}

impl Forgettable for KindLatency {
    fn is_at_rest(&self, now: Instant) -> bool {
        now > self.seen.lock().1 + RETENTION
    }
}

impl UpstreamState {
    /// The tail of each kind of call that has one, with the name of its route.
    pub fn latency_tails(&self, now: Instant) -> impl Iterator<Item = (Arc<str>, LatencyTail)> {
        let recent = self.latencies.iter().filter(move |kind| !kind.is_at_rest(now));
        recent.filter_map(|kind| {
            kind.seen.lock().0.tail().and_then(|it| Some((kind.route.clone()?, it)))
        })
    }
}

impl LatencySampler {
    pub fn new(now: Instant) -> Self {
        Self { origin: now, next_micros: 0.into() }
    }

    /// Workers that race may both get a sample, which does no harm.
    fn takes(&self, now: Instant) -> bool {
        let age = now.saturating_duration_since(self.origin);
        let is_due = age.as_micros() as u64 >= self.next_micros.load(Relaxed);
        if is_due {
            self.next_micros.store((age + SAMPLE_GAP).as_micros() as u64, Relaxed);
        }
        is_due
    }
}

impl<'c> SendTimer<'c> {
    /// `None` for a call that could not be hedged, or is not in the sample.
    pub fn of(call: &'c Call, traits: impl FnOnce() -> Traits) -> Option<Box<Self>> {
        let route = &call.route.policy;
        let is_timed = (route.hedge.is_some() || call.route.sampler.takes(call.began))
            && !call.is_queued
            && !call.is_upgrade()
            && call.payload.bytes().is_some()
            && call.effect() == Effect::None;
        is_timed.then(|| {
            // Presets name the model in `breaker.per`, wherever the provider has it.
            let per = route.breaker.iter().flat_map(|breaker| &breaker.block.per);
            let parts = KIND_FROM.iter().chain(per.filter(|it| **it != Selector::Credential));
            let kind = call.view().digest_of(parts);
            let within = |endpoint: Option<u32>| {
                let place =
                    FixedState::default().hash_one((&route.name, call.host_name(), endpoint));
                kind.mix(Digest(place.into()))
            };
            let kinds = [traits().get(Trait::Endpoint), None].map(within);
            Box::new(Self {
                call,
                kinds,
                sent_at: Mutex::default(),
                sent_to: Mutex::default(),
                started: Notify::new(),
                is_decided: Arc::default(),
            })
        })
    }

    /// `sent` is the call, or its part at a member of its pool.
    pub fn start(&self, sent: &Call) {
        *self.sent_to.lock() = Some(Arc::clone(&sent.route.upstream.name));
        *self.sent_at.lock() = Some(Instant::now());
        self.started.notify_one();
    }

    pub fn stop(&self, has_delivered: bool) {
        let Some(sent_at) = self.sent_at.lock().take() else { return };
        let (route, now) = (&self.call.route, Instant::now());
        for (kind, name) in self.kinds.into_iter().zip([Some(&route.policy.name), None]) {
            // Only a success makes an entry, so that callers cannot fill the table with made-up models.
            if has_delivered {
                let seen = || Mutex::new((LatencyHistogram::default(), now));
                let make = || KindLatency { route: name.cloned(), seen: seen() };
                let latency = route.state.latencies.get_or_make(kind, now, make);
                let (histogram, last_at) = &mut *latency.seen.lock();
                histogram.delivered(now - sent_at);
                *last_at = now;
            } else if let Some(latency) = route.state.latencies.get(kind) {
                latency.seen.lock().0.given_up(now - sent_at);
            }
        }
    }

    /// When the send that is in flight began, if one is.
    pub fn sent_at(&self) -> Option<Instant> {
        *self.sent_at.lock()
    }

    pub fn was_sent_to(&self, upstream: &str) -> bool {
        self.sent_to.lock().as_deref() == Some(upstream)
    }

    /// Waits for a send to start. It may also end for one that started since it was last awaited.
    pub async fn next_start(&self) {
        self.started.notified().await;
    }

    pub fn learned_delay(&self) -> Option<Duration> {
        let latencies = &self.call.route.state.latencies;
        self.kinds.iter().find_map(|&kind| latencies.get(kind)?.seen.lock().0.hedge_delay())
    }
}

/// A stall ends with its caller leaving.
impl Drop for SendTimer<'_> {
    fn drop(&mut self) {
        self.stop(false);
    }
}
