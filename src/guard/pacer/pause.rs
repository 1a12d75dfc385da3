//! The pause that a whole scope shares after a throttle, and the gradual release that ends it.
//!
//! It lasts as long as the provider asks. With no hint, it is an exponential backoff. The first
//! call after it is the *canary*, whose result shows whether the pause was long enough.

use std::time::Duration;

use tokio::time::Instant;

use super::Sent;
use crate::guard::Blocked;

/// With no hint a pause starts short, as most limits free up within moments, and doubles for as
/// long as the first call after it is throttled.
const MIN_GUESS: Duration = Duration::from_millis(50);
const MAX_GUESS: Duration = Duration::from_secs(4);

/// A token bucket has room long before it is full, so a refill longer than this is first tried
/// after `FIRST_LOOK`.
const LONG_REFILL: Duration = Duration::from_secs(5);
const FIRST_LOOK: Duration = Duration::from_secs(2);

/// The gap after the first call that is released. Each next one is a fifth shorter.
const FIRST_GAP: Duration = Duration::from_millis(20);
const LAST_GAP: Duration = Duration::from_millis(1);

/// What a throttle says about how long to wait, best first.
#[derive(Clone, Copy)]
pub(super) struct WaitHints {
    pub asked: Option<Duration>,
    /// The time until a spent limit is full again.
    pub refill: Option<Duration>,
    /// Whether that limit seems to have room again long before it is full.
    pub trickles: bool,
    /// The time between calls at the present pace.
    pub gap: Duration,
}

#[derive(Debug)]
pub(super) struct SharedPause {
    until: Instant,
    guess: Duration,
    next_release: Instant,
    gap: Duration,
    /// The serial of the first call sent since the last throttle that was not a straggler's.
    canary: Option<u64>,
    /// The last canary was throttled.
    is_exhausted: bool,
}

impl SharedPause {
    pub fn new(now: Instant) -> Self {
        Self {
            until: now,
            guess: MIN_GUESS,
            next_release: now,
            gap: FIRST_GAP,
            canary: None,
            is_exhausted: false,
        }
    }

    pub fn until(&self) -> Instant {
        self.until
    }

    /// Returns false for a straggler: a call that was sent before a pause which is already over.
    pub fn refused(
        &mut self,
        now: Instant,
        sent: Sent,
        hints: WaitHints,
        max_wait: Duration,
    ) -> bool {
        let is_straggler = self.canary.is_some_and(|canary| sent.serial < canary);
        if is_straggler && hints.asked.is_none() {
            return false;
        }
        if let Some(canary) = self.canary.take_if(|_| !is_straggler) {
            self.is_exhausted = sent.serial == canary;
            self.guess =
                if self.is_exhausted { self.guess * 2 } else { hints.gap.max(self.guess / 2) };
            self.guess = self.guess.clamp(MIN_GUESS, MAX_GUESS);
        }
        let look_early = |refill| {
            if refill > LONG_REFILL && hints.trickles && !self.is_exhausted {
                FIRST_LOOK
            } else {
                refill
            }
        };
        let wait = hints.asked.or(hints.refill.map(look_early)).unwrap_or(self.guess).min(max_wait);
        self.extend(now + super::seconds(wait.as_secs_f64()));
        !is_straggler
    }

    /// Another replica was throttled. If it had to guess the wait, the backoff continues from its
    /// guess.
    pub fn overheard(&mut self, guess: Option<Duration>) {
        self.canary = None;
        self.guess = guess.unwrap_or(self.guess).clamp(MIN_GUESS, MAX_GUESS);
    }

    pub fn extend(&mut self, until: Instant) {
        self.until = self.until.max(until);
        self.next_release = self.until;
        self.gap = FIRST_GAP;
    }

    pub fn check(&self, now: Instant) -> Result<(), Blocked> {
        if now < self.next_release { Err(Blocked::Until(self.next_release)) } else { Ok(()) }
    }

    pub fn release(&mut self, sent: Sent) {
        self.canary.get_or_insert(sent.serial);
        if self.gap >= LAST_GAP {
            self.next_release = sent.at + self.gap;
            self.gap = self.gap * 4 / 5;
        }
    }
}
