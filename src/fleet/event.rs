//! What one replica tells the others, and what they do on hearing it.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{lease::LimitTerms, state::FleetState};
use crate::proxy::UpstreamState;

use crate::{
    classify::Likeness,
    guard::{ContentWrite, Footprint, RefusalRun, RepeatHold, TwinReport},
    policy::{Canned, Timeout},
    proxy::Proxy,
    store,
    util::Digest,
};

/// Between one replica's first call after a pause and the next one's.
const RELEASE_GAP: Duration = Duration::from_millis(10);
const MAX_RELEASE: Duration = Duration::from_secs(1);

/// Replicas of different releases exchange these: each passes over the kinds that it does not know,
/// so add a kind and change none.
#[derive(Debug, Serialize, Deserialize)]
pub struct PeerEvent {
    pub upstream: String,
    pub scope: Digest,
    /// A duration, since replicas' clocks may differ.
    pub lasts: Duration,
    #[serde(rename = "event")]
    pub kind: PeerEventKind,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerEventKind {
    /// Nothing gets through a pacer, of the calls that the footprint covers.
    Stalled(Footprint),
    NarrowPause,
    BreakerOpened,
    Refused(Refused),
    Succeeded,
    /// A write got no answer, or has been repeated since.
    RepeatsHeld {
        repeats: u32,
    },
    HoldLifted,
    /// A lost write, sent `age` ago, has a match by content. Every replica answers with `Twins`.
    TwinsWanted {
        likeness: Likeness,
        age: Duration,
    },
    Twins(Vec<TwinReport>),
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
    pub reply: Option<Box<EncodedReply>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EncodedReply {
    head: store::StoredResponse,
    /// In Base64.
    body: String,
}

impl PeerEvent {
    pub fn apply(self, proxy: &Proxy, fleet: &FleetState, now: Instant) {
        let Self { upstream, scope, lasts, kind } = self;
        let until = now + lasts.min(Timeout::NEVER);
        let snapshot = proxy.snapshot();
        let state: Option<&UpstreamState> = snapshot.upstream(&upstream).map(|it| &*it.state);
        // The sender goes first, so that one call finds out whether the provider is ready.
        let in_turn = || {
            let spread = (RELEASE_GAP * fleet.replicas()).min(lasts).min(MAX_RELEASE);
            until + spread.mul_f64(0.2 + 0.8 * fastrand::f64())
        };
        match (kind, state) {
            (PeerEventKind::LimitLow { terms, level }, _) => {
                fleet.lease(scope, terms, now).update(|leased| leased.lease.see(now, level));
            }
            (PeerEventKind::TwinsWanted { likeness, age }, state) => {
                let sent_at = now.checked_sub(age).unwrap_or(now);
                let write = ContentWrite { number: scope.0 as u64, likeness, sent_at };
                let twins = state.map(|state| state.settling.twins.lock().report(&write));
                let answer = PeerEventKind::Twins(twins.unwrap_or_default());
                fleet.post(&upstream, scope, lasts, answer);
            }
            (_, None) => {}
            (PeerEventKind::Twins(twins), Some(state)) => {
                state.settling.hear_of_twins(scope.0 as u64, twins);
            }
            (PeerEventKind::Stalled(footprint), Some(state)) => {
                let mut chain = state.pacers.chain(scope, now);
                let owner = chain.find(|it| it.read(|pacer| footprint.covers(&pacer.pins(now))));
                let Some(pacer) = owner else { return };
                pacer.update(|pacer| {
                    if pacer.paused_until(now) < Some(until) {
                        pacer.pause(now, in_turn(), footprint);
                    }
                });
                pacer.turn_away_hopeless(now);
            }
            (PeerEventKind::NarrowPause, Some(state)) => {
                state.narrow_pauses.pause(scope, now, in_turn())
            }
            (PeerEventKind::BreakerOpened, Some(state)) => {
                if let Some(scoped) = state.breakers.get(scope) {
                    scoped.breaker.lock().warn(now);
                }
            }
            (PeerEventKind::Refused(Refused { rule, count, reply }), Some(state)) => {
                let answer = reply.and_then(|reply| reply.into_canned());
                let run = RefusalRun { count, answer, lasts: until - now };
                state.note_rule_in_use(&rule.into(), run.counts_until(now));
                proxy.negative_cache.adopt(&state.name, scope, run, now);
            }
            (PeerEventKind::RepeatsHeld { repeats }, Some(state)) => {
                state.repeat_holds.insert(scope, RepeatHold { until, repeats, seen: now });
            }
            (PeerEventKind::HoldLifted, Some(state)) => state.repeat_holds.lift(scope),
            (PeerEventKind::Succeeded, Some(_)) => _ = proxy.negative_cache.succeeded(scope),
        }
    }

    pub(super) fn aged(self, by: Duration) -> Self {
        Self { lasts: self.lasts.saturating_sub(by), ..self }
    }

    pub(super) fn reply_bytes(&self) -> usize {
        let PeerEventKind::Refused(Refused { reply: Some(reply), .. }) = &self.kind else {
            return 0;
        };
        let headers = reply.head.headers.iter();
        reply.body.len() + headers.map(|(name, it)| name.as_str().len() + it.len()).sum::<usize>()
    }
}

impl EncodedReply {
    pub fn new(Canned { status, headers, body }: Canned) -> Box<Self> {
        let head = store::StoredResponse { status, headers, whole: true, body: Bytes::new() };
        Box::new(Self { head, body: BASE64_STANDARD.encode(body) })
    }

    fn into_canned(self) -> Option<Canned> {
        let body = BASE64_STANDARD.decode(self.body).ok()?.into();
        Some(Canned { status: self.head.status, headers: self.head.headers, body })
    }
}
