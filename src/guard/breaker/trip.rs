//! A belief that some of an upstream's calls cannot succeed, and the probes that test it.

use std::time::Duration;

use tokio::time::Instant;

use super::{Admit, BreakerState, BreakerTicket, TripReason};
use crate::guard::{Footprint, Traits};

/// With `open_for: auto`, calls are refused for this long after one that failed was sent. Thin
/// traffic is thus never refused, and a recovery is missed for no longer than this.
const EVIDENCE_LASTS: Duration = Duration::from_secs(1);
/// Short enough that a probe's failure renews the evidence before it lapses.
const PROBE_GAP: Duration = Duration::from_millis(700);
/// In heavy traffic one call in this many is a probe, but they stay `BUSY_PROBE_GAP` apart.
const PROBE_EVERY: u32 = 40;
const BUSY_PROBE_GAP: Duration = Duration::from_millis(250);
/// Most trouble is brief, so the gap starts at this and doubles (exponential backoff).
const FIRST_PROBE_GAP: Duration = Duration::from_millis(80);
/// Where sends fail anyway, probes go in batches so large that all of one fail by no more than
/// this chance.
const BATCH_FAILS: f64 = 0.005;
const MAX_BATCH: f64 = 32.0;
/// If failures come within this, calls wait for a probe in flight before they are refused.
const QUICK_FAILURE: Duration = Duration::from_millis(250);
/// With `open_for: auto`, it is reported as half open this long after the last failure.
const REPORTED_OPEN: Duration = Duration::from_secs(5);
/// With `open_for` written, a probe with no result for this long is joined by another.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Trip {
    pub id: u64,
    pub footprint: Footprint,
    /// The result of an earlier call says nothing of now.
    pub first_call: u64,
    pub phase: Phase,
    /// Calls to the same endpoint succeed, so it is no news of the upstream's health.
    pub is_minor: bool,
    began: Instant,
    last_failure: Instant,
    /// How long the last failure took to come.
    failure_took: Duration,
    /// The calls of the latest failures, the newest first.
    last_failed: [Traits; 4],
    /// What those have in common, which may be their cause.
    shared: Traits,
    refuse_until: Instant,
    last_probe: Instant,
    /// The call that made the last probe.
    prober: Option<u64>,
    /// The oldest probes with no result yet, and when they were sent, unless they wait in a line.
    pending: Vec<(u64, Option<Instant>)>,
    /// The probes in each batch, and those of the last that are yet to go.
    batch: usize,
    probes_left: usize,
    /// Calls turned away since the last probe.
    refused: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Phase {
    /// The calls that would open it are still retrying. So many have failed for good.
    Suspect {
        failed: u32,
    },
    Open(TripReason),
    /// Open for as long as the policy says.
    Timed {
        reason: TripReason,
        until: Instant,
        next_probe: Instant,
    },
}

impl Trip {
    pub fn new(id: u64, footprint: Footprint, first_call: u64, prober: u64, now: Instant) -> Self {
        Self {
            id,
            footprint,
            first_call,
            phase: Phase::Suspect { failed: 0 },
            is_minor: false,
            began: now,
            last_failure: now,
            failure_took: Duration::ZERO,
            last_failed: Default::default(),
            shared: Traits::default(),
            refuse_until: now,
            last_probe: now,
            prober: Some(prober),
            pending: Vec::new(),
            batch: 1,
            probes_left: 0,
            refused: 0,
        }
    }

    /// `share` of the sends that it covers failed before the trouble began.
    pub fn allow_for_noise(&mut self, share: f64) {
        self.batch = BATCH_FAILS.log(share).ceil().clamp(1.0, MAX_BATCH) as usize;
        self.probes_left = self.batch.saturating_sub(1);
    }

    /// `Go` makes the call a probe. A success that takes over `overdue` is unusual.
    pub fn admit(
        &mut self,
        now: Instant,
        ticket: &mut BreakerTicket,
        overdue: Duration,
        open_for: Option<Duration>,
    ) -> Admit {
        let BreakerTicket { call, traits, was_stopped, .. } = *ticket;
        if let Phase::Timed { next_probe, .. } = &mut self.phase {
            if now < *next_probe {
                return Admit::Refuse { until: *next_probe };
            }
            *next_probe = now + open_for.unwrap_or_default().min(PROBE_TIMEOUT);
            return Admit::Go;
        }
        if let Some(&(_, sent)) = self.pending.first() {
            let outlived = sent.map(|sent| sent + 3 * self.failure_took + self.probe_gap() / 4);
            if self.failure_took <= overdue && outlived.is_some_and(|at| now > at) {
                // Failures come at once and successes do not, so this looks like one.
                return Admit::Go;
            }
            if self.failure_took > overdue && now >= self.last_probe + overdue {
                // An upstream that hangs takes too long to fail, so an overdue probe counts as failed.
                self.renew(self.last_probe);
            }
        }
        if call.is_some() && call == self.prober && self.refused == 0 {
            // A lone caller keeps all its attempts, however short its backoff.
            return Admit::Go;
        }
        let is_busy = self.refused + 1 >= PROBE_EVERY;
        let gap = self.probe_gap().min(if is_busy { BUSY_PROBE_GAP } else { PROBE_GAP });
        // A call that differs from the latest failures is the better probe.
        let gap = if traits.fit(&self.shared) { gap } else { gap / 4 };
        if now >= self.last_probe + gap {
            (self.last_probe, self.probes_left, self.refused) = (now, self.batch, 0);
        }
        if self.probes_left > 0 {
            self.probes_left -= 1;
            return Admit::Go;
        }
        if now >= self.refuse_until {
            return Admit::Go;
        }
        self.refused = self.refused.saturating_add(u32::from(!was_stopped));
        let until = self.next_probe();
        match (self.phase, self.pending.first()) {
            (Phase::Suspect { .. }, _) => Admit::Hold,
            (_, Some(&(probe, Some(_))))
                if self.failure_took <= overdue.min(QUICK_FAILURE)
                    && *ticket.awaited.get_or_insert(probe) == probe =>
            {
                Admit::Await { until }
            }
            _ => Admit::Refuse { until },
        }
    }

    /// `None` if it is open for a time that the user wrote, whatever the evidence.
    pub fn failing_as_of(&self) -> Option<Instant> {
        let is_timed = matches!(self.phase, Phase::Timed { .. });
        self.refuse_until.checked_sub(EVIDENCE_LASTS).filter(|_| !is_timed)
    }

    fn probe_gap(&self) -> Duration {
        (self.last_probe - self.began).clamp(FIRST_PROBE_GAP, PROBE_GAP)
    }

    fn next_probe(&self) -> Instant {
        self.last_probe + self.probe_gap()
    }

    pub fn probed_by(&mut self, call: u64) {
        self.prober = Some(call);
        if self.pending.len() < self.batch {
            self.pending.push((call, None));
        }
    }

    pub fn probe_sent(&mut self, call: Option<u64>, now: Instant) {
        if let Some((_, sent)) = self.pending.iter_mut().find(|(probe, _)| Some(*probe) == call) {
            *sent = Some(now);
        }
    }

    pub fn answered(&mut self, call: u64) {
        self.pending.retain(|(probe, _)| *probe != call);
    }

    /// A send that it covers has failed.
    pub fn confirm(&mut self, call: Traits, sent: Instant, now: Instant) {
        self.last_failed.rotate_right(1);
        (self.last_failure, self.failure_took, self.last_failed[0]) = (now, now - sent, call);
        self.shared = self.last_failed.iter().fold(call, Traits::shared_with);
        self.renew(sent);
    }

    /// Refuses calls as if a send had failed that was made at `sent`.
    pub fn renew(&mut self, sent: Instant) {
        self.refuse_until = self.refuse_until.max(sent + EVIDENCE_LASTS);
    }

    /// A probe has ended without showing anything, so the next call takes its place.
    pub fn probe_said_nothing(&mut self, now: Instant) {
        match &mut self.phase {
            Phase::Timed { next_probe, .. } => *next_probe = now,
            _ => self.refuse_until = now,
        }
    }

    pub fn open(&mut self, reason: TripReason, now: Instant, open_for: Option<Duration>) {
        self.phase = match open_for.map(|length| now + length) {
            Some(until) => Phase::Timed { reason, until, next_probe: until },
            None => Phase::Open(reason),
        };
    }

    pub fn state(&self, now: Instant) -> BreakerState {
        match self.phase {
            _ if self.is_minor => BreakerState::Closed,
            Phase::Suspect { .. } => BreakerState::Closed,
            Phase::Open(_) if now < self.last_failure + REPORTED_OPEN => BreakerState::Open,
            Phase::Timed { until, .. } if now < until => BreakerState::Open,
            _ => BreakerState::HalfOpen,
        }
    }

    /// Why it is open, and when a probe is next due.
    pub fn trouble(&self) -> Option<(TripReason, Instant)> {
        match self.phase {
            _ if self.is_minor => None,
            Phase::Suspect { .. } => None,
            Phase::Open(reason) => Some((reason, self.next_probe())),
            Phase::Timed { reason, next_probe, .. } => Some((reason, next_probe)),
        }
    }

    /// True once nothing has tested it for a whole `window`.
    pub fn is_forgotten(&self, now: Instant, window: Duration) -> bool {
        let last_tested = match self.phase {
            Phase::Timed { next_probe, .. } => next_probe,
            _ => self.last_probe,
        };
        now >= last_tested.max(self.last_failure) + window
    }
}
