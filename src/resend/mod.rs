//! The one place that decides whether a call may be sent again, and where to. No clock, no I/O.
//!
//! A send that may have had an effect, and whose result never came, makes the call's outcome
//! *unknown*. From then on the call goes only to the upstream that got that send, and only if a
//! repeat there is harmless. The attempt loop, failover, the queue and `explain` all ask here.

mod explain;
mod patience;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use explain::{Explanation, explain};
use http::{HeaderMap, HeaderValue};
pub use patience::PendingSend;
use serde::{Deserialize, Serialize};

use crate::{
    classify::Verdict,
    policy::{Class, Effect, Handler, Idempotency, Pause, Route},
};

/// A caller would rather hear of a longer wait than sit through it.
const MAX_HINT: Duration = Duration::from_secs(300);
const FIRST_POLL: Duration = Duration::from_millis(250);
const MAX_POLL: Duration = Duration::from_secs(2);

/// Where a send goes, and what it does there.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub upstream: &'a str,
    /// The host and port.
    pub address: &'a str,
    pub route: &'a Route,
    pub effect: Effect,
    pub headers: &'a HeaderMap,
}

/// What one send did at the provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendResult {
    /// It never arrived, or was turned away before it was looked at.
    NotProcessed,
    /// The provider looked at the request and refused it.
    Rejected,
    MaybeProcessed,
}

/// What a call's earlier sends may have done. Jobs store it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SendHistory {
    unknown: bool,
    /// Absent when all that is known is that some copy of the call may have had an effect.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unknown_at: Option<Box<UnknownSend>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct UnknownSend {
    upstream: String,
    address: String,
    /// The key that the provider honours, if every such send carried it.
    key: Option<String>,
}

/// How far a live call has come.
#[derive(Clone, Copy, Debug)]
pub struct CallClock {
    /// Those that count against `retry.attempts`.
    pub sends: u32,
    pub age: Duration,
    /// Until the last moment at which a send may start.
    pub time_left: Duration,
    /// Calls are getting through at a pace, which the next send will keep to.
    pub is_paced: bool,
    /// Calls are accepted while the limit is reported spent, so its reset says nothing.
    pub has_soft_limit: bool,
}

/// Why a failed send is not followed by another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The answer is final: a success, or a failure that would only come again.
    Final,
    /// The failure may pass, but the provider or a rule says not to try again.
    NotRetryable,
    Unsafe,
    Attempts,
    /// The wait is too long for a live call.
    Wait,
}

impl SendResult {
    pub fn of(verdict: &Verdict, is_answer: bool) -> Self {
        match verdict.class {
            _ if verdict.processed => Self::MaybeProcessed,
            Class::Permanent | Class::Business if is_answer => Self::Rejected,
            _ => Self::NotProcessed,
        }
    }
}

impl SendHistory {
    /// Some copy of the call may have had an effect, and nothing says where.
    pub const UNKNOWN: Self = Self { unknown: true, unknown_at: None };

    pub fn is_unknown(&self) -> bool {
        self.unknown
    }

    pub fn record(&mut self, to: &Destination, result: SendResult) {
        match result {
            SendResult::MaybeProcessed if to.effect != Effect::None => {
                let key = to.key().filter(|_| !self.unknown || self.has_same_key(to));
                let (upstream, address) = (to.upstream.to_owned(), to.address.to_owned());
                let send = UnknownSend { upstream, address, key: key.map(str::to_owned) };
                *self = Self { unknown: true, unknown_at: Some(Box::new(send)) };
            }
            // Had an earlier send under this key succeeded, the provider would replay its answer.
            SendResult::Rejected if self.has_same_key(to) => *self = Self::default(),
            _ => {}
        }
    }

    /// Whether a send to `to` risks no duplicate. `age` counts from when the call was first made.
    pub fn allows(&self, to: &Destination, age: Duration) -> bool {
        let key_is_remembered = || provider_keys(to.route).is_some_and(|keys| age < keys.ttl);
        !self.unknown
            || !self.keeps_off(to.upstream)
                && (to.effect != Effect::Write
                    || to.route.retry.risk_duplicates
                    || self.has_same_key(to) && key_is_remembered())
    }

    /// True when an unknown send binds the call to another upstream.
    pub fn keeps_off(&self, upstream: &str) -> bool {
        self.unknown_at.as_ref().is_some_and(|send| send.upstream != upstream)
    }

    /// The upstream that got the send of unknown outcome, if that was recorded.
    pub fn unknown_at(&self) -> Option<&str> {
        self.unknown_at.as_ref().map(|send| &*send.upstream)
    }

    /// The key that a repeat at `upstream` must carry.
    pub fn key_at(&self, upstream: &str) -> Option<HeaderValue> {
        let send = self.unknown_at.as_ref().filter(|send| send.upstream == upstream)?;
        send.key.as_ref()?.parse().ok()
    }

    /// For an unknown send whose place was not recorded, when it can only have been `to`.
    pub fn assume_sent_to(&mut self, to: &Destination) {
        if *self == Self::UNKNOWN {
            *self = Self::default();
            self.record(to, SendResult::MaybeProcessed);
        }
    }

    /// Whether the unknown send is known to have gone to this upstream and address.
    pub fn is_unknown_at(&self, to: &Destination) -> bool {
        let place = self.unknown_at.as_ref().map(|send| (&*send.upstream, &*send.address));
        place == Some((to.upstream, to.address))
    }

    fn has_same_key(&self, to: &Destination) -> bool {
        let key = self.unknown_at.as_ref().and_then(|send| send.key.as_deref());
        self.is_unknown_at(to) && key.is_some() && key == to.key()
    }
}

impl Destination<'_> {
    /// The key under which the provider carries out this write only once.
    fn key(&self) -> Option<&str> {
        let keys = provider_keys(self.route).filter(|_| self.effect == Effect::Write)?;
        let key = str::from_utf8(self.headers.get(&keys.header)?.as_bytes()).ok();
        key.filter(|key| !key.is_empty())
    }
}

/// Whether a live call goes again after the send that got `verdict`, and after what wait.
pub fn retry(
    history: &SendHistory,
    to: &Destination,
    verdict: &Verdict,
    backoff: Duration,
    clock: CallClock,
) -> Result<Duration, Obstacle> {
    if !verdict.retryable {
        let may_pass = matches!(verdict.class, Class::Transient | Class::Throttled);
        return Err(if may_pass { Obstacle::NotRetryable } else { Obstacle::Final });
    }
    let mut history = history.clone();
    history.record(to, SendResult::of(verdict, true));
    let is_throttle = verdict.class == Class::Throttled;
    let max_hint = if is_throttle { to.route.throttle.max_wait } else { MAX_HINT };
    let fits = |wait| wait <= max_hint && wait < clock.time_left;
    // A limit's reset may be when it is full again, long after it has room for one call. So it is
    // waited for only if it fits, unless a rule says that the provider wants a pause. Under a pace,
    // or after a failure that is no throttle, only the last attempt waits for it.
    let is_certain = verdict.rule.as_ref().is_some_and(|rule| matches!(rule.pause, Pause::By(_)));
    let is_last = clock.sends + 1 >= to.route.retry.attempts;
    let is_optional = verdict.wait_is_refill && !is_certain;
    let needs_reset = (is_last || is_throttle && !clock.is_paced) && !clock.has_soft_limit;
    let is_worth = |wait| wait < backoff || needs_reset && fits(wait);
    let hint = verdict.wait.filter(|&wait| !is_optional || is_worth(wait));
    let wait = hint.unwrap_or(backoff);
    if !history.allows(to, clock.age) {
        Err(Obstacle::Unsafe)
    } else if clock.sends >= to.route.retry.attempts && !is_poll(to, verdict) {
        Err(Obstacle::Attempts)
    } else if hint > Some(max_hint) || wait >= clock.time_left {
        Err(Obstacle::Wait)
    } else {
        Ok(wait)
    }
}

/// Whether the send only found that the provider is still at work under the call's key. Asking
/// again is how its result is learned, so it uses up neither attempts nor the retry budget.
pub fn is_poll(to: &Destination, verdict: &Verdict) -> bool {
    verdict.rule.as_ref().is_some_and(|rule| rule.in_flight)
        && to.key().is_some()
        && to.route.retry.attempts > 1
}

/// The wait after poll number `polls`, counted from 1.
pub fn poll_delay(polls: u32) -> Duration {
    FIRST_POLL.saturating_mul(2u32.saturating_pow(polls.saturating_sub(1))).min(MAX_POLL)
}

/// Whether the call does the same when it arrives twice as when it arrives once.
pub fn repeat_is_harmless(route: &Route, effect: Effect) -> bool {
    effect != Effect::Write || provider_keys(route).is_some()
}

/// Whether a caller's repeat is sent although the first call under its key has an unknown outcome.
/// Whoever sends a key wants no duplicate, so `risk_duplicates` has no say here.
pub fn may_follow_unknown_key(effect: Effect) -> bool {
    effect != Effect::Write
}

/// The part of a call's time in which a send may start. An unsafe write that starts late would
/// outlast its caller, who then cannot know its fate.
pub fn time_to_start(route: &Route, effect: Effect, allowed: Duration) -> Duration {
    if repeat_is_harmless(route, effect) { allowed } else { allowed - allowed / 3 }
}

/// The route's `idempotency`, if it is the provider that honours keys.
pub fn provider_keys(route: &Route) -> Option<&Idempotency> {
    route.idempotency.as_deref().filter(|keys| keys.handled_by == Handler::Upstream)
}
