//! What one replica tells the others, and what they make of it.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Peers;
use crate::{
    guard::{LimitTerms, Pacer, ThrottleReport},
    policy::{Canned, Timeout},
    proxy::{Proxy, UpstreamState, admission::Gate, remembered},
    store,
    util::Digest,
};

/// Between one replica's first call after a pause and the next one's.
const RELEASE_GAP: Duration = Duration::from_millis(10);
const MAX_RELEASE: Duration = Duration::from_secs(1);

/// Replicas of different releases exchange these: add to them, and change nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct News {
    pub upstream: String,
    pub scope: Digest,
    /// A duration, since replicas' clocks may differ.
    pub lasts: Duration,
    pub event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// With no lesson under `throttle.learn: false`.
    Pause(Option<ThrottleReport>),
    NarrowPause,
    BreakerOpened,
    Refused(Refused),
    Succeeded,
    LimitLow {
        terms: LimitTerms,
        level: f64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Refused {
    pub rule: String,
    /// With no success between.
    pub count: u32,
    /// Present once repeats are to be answered with it.
    pub reply: Option<Box<Reply>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    head: store::StoredResponse,
    /// In Base64.
    body: String,
}

impl News {
    pub fn apply(self, proxy: &Proxy, peers: &Peers, now: Instant) {
        let Self { upstream, scope, lasts, event } = self;
        let until = now + lasts.min(Timeout::NEVER);
        let snapshot = proxy.snapshot();
        let state: Option<&UpstreamState> = snapshot.upstream(&upstream).map(|it| &*it.state);
        // The sender goes first, so that one call finds out whether the provider is ready.
        let in_turn = || {
            let spread = (RELEASE_GAP * peers.replicas()).min(lasts).min(MAX_RELEASE);
            until + spread.mul_f64(0.2 + 0.8 * fastrand::f64())
        };
        match (event, state) {
            (Event::LimitLow { terms, level }, _) => {
                peers.lease(scope, terms, now).update(|leased| leased.lease.see(now, level));
            }
            (_, None) => {}
            (Event::Pause(lesson), Some(state)) => {
                let pacer = state.pacers.get_or_make(scope, now, || Gate::new(Pacer::default()));
                pacer.update(|pacer| {
                    lesson.iter().for_each(|lesson| pacer.overhear(now, until, lesson));
                    if pacer.paused_until(now) < Some(until) {
                        pacer.pause(now, in_turn());
                    }
                });
                pacer.turn_away_hopeless(now);
            }
            (Event::NarrowPause, Some(state)) => state.narrow_pauses.pause(scope, now, in_turn()),
            (Event::BreakerOpened, Some(state)) => {
                if let Some(scoped) = state.breakers.get(scope) {
                    scoped.breaker.lock().warn(now);
                }
            }
            (Event::Refused(Refused { rule, count, reply }), Some(state)) => {
                let reply = reply.and_then(|reply| reply.into_canned());
                proxy.negative_cache.adopt(&state.name, scope, count, until, reply, now);
                remembered::note_rule_in_use(state, &rule.into(), until);
            }
            (Event::Succeeded, Some(_)) => _ = proxy.negative_cache.succeeded(scope),
        }
    }

    pub(super) fn aged(self, by: Duration) -> Self {
        Self { lasts: self.lasts.saturating_sub(by), ..self }
    }

    pub(super) fn reply_bytes(&self) -> usize {
        let Event::Refused(Refused { reply: Some(reply), .. }) = &self.event else { return 0 };
        let headers = reply.head.headers.iter();
        reply.body.len() + headers.map(|(name, it)| name.as_str().len() + it.len()).sum::<usize>()
    }
}

impl Reply {
    pub fn new(Canned { status, headers, body }: Canned) -> Box<Self> {
        let head = store::StoredResponse { status, headers, whole: true, body: Bytes::new() };
        Box::new(Self { head, body: BASE64_STANDARD.encode(body) })
    }

    fn into_canned(self) -> Option<Canned> {
        let body = BASE64_STANDARD.decode(self.body).ok()?.into();
        Some(Canned { status: self.head.status, headers: self.head.headers, body })
    }
}
