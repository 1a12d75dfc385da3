//! The circuit breaker.
//!
//! A call counts once, however many attempts it makes, so one poison request cannot open it. But
//! waiting for calls to run out of attempts would let seconds of traffic hit a dead upstream, and
//! opening on first attempts would fail every caller in a blip. So between closed and open it is
//! *suspect*: enough calls in a row are failing, and some are still retrying. While it is suspect,
//! a few probes go and other calls keep to their backoff schedule. One success closes it; it opens
//! when those calls have failed for good.

mod ledger;
#[cfg(test)]
mod tests;
mod window;

use std::{fmt, time::Duration};

pub use ledger::BreakerOutcome;
use ledger::{Ledger, Run};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use window::Window;

use crate::policy::{self, Failures};

const AUTO_FAILURES: std::ops::RangeInclusive<u32> = 5..=20;
/// Replaces `AUTO_FAILURES` for a while after another replica's breaker has opened.
const WARNED_FAILURES: u32 = 2;
const WARNING_LASTS: Duration = Duration::from_secs(30);
const FIRST_AUTO_OPEN: Duration = Duration::from_secs(5);
const MAX_AUTO_OPEN: Duration = Duration::from_secs(60);
/// While open, one call in this many goes as an early probe.
const EARLY_PROBE_EVERY: u32 = 40;
/// The least time between probes while suspect, and between early probes.
const PROBE_GAP: Duration = Duration::from_millis(250);
/// A probe with no result for this long, or for `open_for` if less, is joined by another.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BreakerState {
    Closed,
    HalfOpen,
    Open,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admit {
    Go,
    /// The upstream is suspect: ask again after a backoff.
    Hold,
    Refuse {
        until: Instant,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    Opened(TripReason),
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TripReason {
    InARow(u32),
    Rate { failed: u64, of: u64 },
    ProbeFailed,
}

/// One call's state in a breaker, kept across its attempts.
#[derive(Debug, Default)]
pub struct BreakerTicket {
    generation: u64,
    /// Its place in the ledger.
    call: Option<u64>,
    failing: bool,
    /// Which probe its current attempt is, if it is one.
    probe: Option<ProbeKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ProbeKind {
    Suspect,
    Early,
    HalfOpen,
}

#[derive(Debug)]
enum BreakerPhase {
    Closed,
    Suspect { run: Run, threshold: u32, next_probe: Instant, prober: Option<u64> },
    Open(OpenPhase),
}

#[derive(Debug)]
struct OpenPhase {
    reason: TripReason,
    length: Duration,
    until: Instant,
    next_probe: Instant,
    next_early_probe: Instant,
    refused: u32,
}

#[derive(Debug)]
pub struct Breaker {
    phase: BreakerPhase,
    /// Rises on opening and closing: a slow result from before either says nothing of now.
    generation: u64,
    ledger: Ledger,
    window: Window,
    /// Calls between a failed attempt and their end.
    failing: u32,
    /// With no call until this time, it closes and forgets its run.
    forget_at: Instant,
    warned_until: Option<Instant>,
}

impl Breaker {
    pub fn new(now: Instant) -> Self {
        Self {
            phase: BreakerPhase::Closed,
            generation: 1,
            ledger: Ledger::default(),
            window: Window::new(now),
            failing: 0,
            forget_at: now,
            warned_until: None,
        }
    }

    pub fn admit(
        &mut self,
        now: Instant,
        policy: &policy::BreakerPolicy,
        ticket: &mut BreakerTicket,
    ) -> Admit {
        if self.is_forgotten(now) {
            match self.phase {
                BreakerPhase::Closed => self.ledger.forget_run(),
                _ => self.enter(BreakerPhase::Closed, now),
            }
        }
        self.touch(now, policy);
        if ticket.generation != self.generation {
            *ticket = BreakerTicket { generation: self.generation, ..BreakerTicket::default() };
        }
        ticket.probe = None;
        match &mut self.phase {
            BreakerPhase::Closed => {}
            BreakerPhase::Suspect { next_probe, prober, .. } => {
                // A lone caller keeps all its attempts, however short its backoff.
                if now < *next_probe && (prober.is_none() || *prober != ticket.call) {
                    return Admit::Hold;
                }
                *next_probe = now + PROBE_GAP;
                *prober = Some(*ticket.call.get_or_insert_with(|| self.ledger.begin()));
                ticket.probe = Some(ProbeKind::Suspect);
            }
            BreakerPhase::Open(open) => {
                ticket.probe = open.next_probe(now, policy);
                let refusal = Admit::Refuse { until: open.next_probe };
                return ticket.probe.map_or(refusal, |_| Admit::Go);
            }
        }
        ticket.call.get_or_insert_with(|| self.ledger.begin());
        Admit::Go
    }

    /// Another replica's breaker has opened. The fault may be in that replica's network, so this
    /// only lowers the failure threshold here, and one success restores it.
    pub fn warn(&mut self, now: Instant) {
        self.warned_until = Some(now + WARNING_LASTS);
    }

    /// Whether an admission still stands, for a call that has waited in line since.
    pub fn still_admits(&self, ticket: &BreakerTicket) -> bool {
        ticket.generation == self.generation
            && (ticket.probe.is_some() || matches!(self.phase, BreakerPhase::Closed))
    }

    /// Every outcome but [`BreakerOutcome::Failing`] ends the ticket.
    pub fn record(
        &mut self,
        now: Instant,
        policy: &policy::BreakerPolicy,
        ticket: &mut BreakerTicket,
        outcome: BreakerOutcome,
    ) -> Option<Transition> {
        let BreakerTicket { generation, call, failing: was_failing, probe } =
            std::mem::take(ticket);
        if generation != self.generation {
            return None;
        }
        self.touch(now, policy);
        let Some(call) = call else { return self.record_probe(now, policy, probe?, outcome) };

        self.warned_until.take_if(|until| outcome == BreakerOutcome::Success || now >= *until);
        let failing = outcome == BreakerOutcome::Failing;
        self.failing = self.failing + u32::from(failing) - u32::from(was_failing);
        if failing {
            *ticket = BreakerTicket { generation, call: Some(call), failing, probe: None };
        }
        let run = self.ledger.mark(call, outcome);
        let bucket = self.window.advance(now, policy.window);
        bucket.succeeded += u64::from(outcome == BreakerOutcome::Success);
        bucket.failed += u64::from(outcome == BreakerOutcome::Failed);

        let reason = match &mut self.phase {
            BreakerPhase::Suspect { run, threshold, .. } => {
                run.failed += u32::from(outcome == BreakerOutcome::Failed);
                let reason = (run.failed >= *threshold).then_some(TripReason::InARow(run.failed));
                let recovered =
                    outcome == BreakerOutcome::Success && (probe.is_some() || call >= run.first);
                if recovered || self.failing == 0 {
                    self.phase = BreakerPhase::Closed;
                }
                reason
            }
            _ => self.judge_run(now, policy, call, run),
        };
        let by_rate =
            || (outcome == BreakerOutcome::Failed).then(|| self.judge_rate(policy)).flatten();
        let reason = reason.or_else(by_rate)?;
        Some(self.open(now, policy, reason, FIRST_AUTO_OPEN))
    }

    pub fn position(&self, now: Instant) -> BreakerState {
        match &self.phase {
            BreakerPhase::Open(open) if now < open.until => BreakerState::Open,
            BreakerPhase::Open(_) if !self.is_forgotten(now) => BreakerState::HalfOpen,
            _ => BreakerState::Closed,
        }
    }

    /// Why it is not closed, and when a probe is next due.
    pub fn trouble(&self, now: Instant) -> Option<(TripReason, Instant)> {
        match &self.phase {
            BreakerPhase::Open(open) if !self.is_forgotten(now) => {
                Some((open.reason, open.next_probe))
            }
            _ => None,
        }
    }

    /// True when it is closed with no failure to remember.
    pub fn is_at_rest(&self, now: Instant) -> bool {
        self.is_forgotten(now)
            || (matches!(self.phase, BreakerPhase::Closed) && self.window.total().failed == 0)
    }

    fn is_forgotten(&self, now: Instant) -> bool {
        self.ledger.open_calls == 0 && now >= self.forget_at
    }

    fn touch(&mut self, now: Instant, policy: &policy::BreakerPolicy) {
        let quiet_from = match &self.phase {
            BreakerPhase::Open(open) => now.max(open.until),
            _ => now,
        };
        self.forget_at = quiet_from + policy.window;
    }

    fn judge_run(
        &mut self,
        now: Instant,
        policy: &policy::BreakerPolicy,
        call: u64,
        run: Run,
    ) -> Option<TripReason> {
        if run == Run::default() {
            return None;
        }
        let threshold = self.threshold(policy)?;
        if run.failed >= threshold {
            return Some(TripReason::InARow(run.failed));
        }
        if run.failed + run.failing >= threshold {
            let (next_probe, prober) = (now + PROBE_GAP, Some(call));
            self.phase = BreakerPhase::Suspect { run, threshold, next_probe, prober };
        }
        None
    }

    /// The failures in a row that open it. On a busy upstream five can be chance, so the automatic
    /// threshold rises with each doubling of traffic.
    fn threshold(&self, policy: &policy::BreakerPolicy) -> Option<u32> {
        match policy.failures {
            Failures::Off => None,
            Failures::Exactly(count) => Some(count),
            Failures::Auto if self.warned_until.is_some() => Some(WARNED_FAILURES),
            Failures::Auto => {
                let pending = u64::from(self.ledger.open_calls - self.failing);
                let busy = self.window.fresh_successes() + pending;
                let doublings = (busy / 16).checked_ilog2().unwrap_or(0);
                Some((AUTO_FAILURES.start() + 3 * doublings).min(*AUTO_FAILURES.end()))
            }
        }
    }

    fn judge_rate(&self, policy: &policy::BreakerPolicy) -> Option<TripReason> {
        let total = self.window.total();
        let ended = total.succeeded + total.failed;
        let of = ended + u64::from(self.ledger.open_calls);
        let too_high = total.failed as f64 > policy.failure_rate? * of as f64;
        (too_high && ended >= policy.min_calls.into())
            .then_some(TripReason::Rate { failed: total.failed, of })
    }

    fn record_probe(
        &mut self,
        now: Instant,
        policy: &policy::BreakerPolicy,
        probe: ProbeKind,
        outcome: BreakerOutcome,
    ) -> Option<Transition> {
        let BreakerPhase::Open(open) = &mut self.phase else { return None };
        match (outcome, probe) {
            (BreakerOutcome::Success, _) => {
                self.enter(BreakerPhase::Closed, now);
                Some(Transition::Closed)
            }
            (BreakerOutcome::Neutral, ProbeKind::HalfOpen) => {
                open.next_probe = now;
                None
            }
            (_, ProbeKind::HalfOpen) => {
                let doubled = (2 * open.length).min(MAX_AUTO_OPEN);
                Some(self.open(now, policy, TripReason::ProbeFailed, doubled))
            }
            _ => None,
        }
    }

    fn open(
        &mut self,
        now: Instant,
        policy: &policy::BreakerPolicy,
        reason: TripReason,
        auto_length: Duration,
    ) -> Transition {
        let length = policy.open_for.unwrap_or(auto_length);
        let until = now + length;
        let open = OpenPhase {
            reason,
            length,
            until,
            next_probe: until,
            next_early_probe: now,
            refused: 0,
        };
        self.enter(BreakerPhase::Open(open), now);
        self.touch(now, policy);
        Transition::Opened(reason)
    }

    fn enter(&mut self, phase: BreakerPhase, now: Instant) {
        *self = Self { phase, generation: self.generation + 1, ..Self::new(now) };
    }
}

impl OpenPhase {
    fn next_probe(&mut self, now: Instant, policy: &policy::BreakerPolicy) -> Option<ProbeKind> {
        if now >= self.next_probe {
            self.next_probe = now + self.length.min(PROBE_TIMEOUT);
            return Some(ProbeKind::HalfOpen);
        }
        self.refused = self.refused.saturating_add(1);
        let due = self.refused >= EARLY_PROBE_EVERY && now >= self.next_early_probe;
        (due && policy.open_for.is_none()).then(|| {
            self.refused = 0;
            self.next_early_probe = now + PROBE_GAP;
            ProbeKind::Early
        })
    }
}

impl BreakerTicket {
    pub fn is_probe(&self) -> bool {
        self.probe.is_some()
    }

    /// What to record for a call that ends with no further result, unless there is nothing.
    pub fn parting_outcome(&self) -> Option<BreakerOutcome> {
        let outcome = if self.failing { BreakerOutcome::Failed } else { BreakerOutcome::Neutral };
        (self.call.is_some() || self.is_probe()).then_some(outcome)
    }
}

impl fmt::Display for TripReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InARow(count) => write!(f, "{count} calls in a row failed"),
            Self::Rate { failed, of } => write!(f, "{failed} of {of} recent calls failed"),
            Self::ProbeFailed => f.write_str("the probe failed"),
        }
    }
}
