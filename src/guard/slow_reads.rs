//! Tells a read that hangs from a route that is slow, where no timeout is written.
//!
//! Cutting a read helps only if its retry is quick. So one read is cut as a trial, and the others
//! are spared until that retry's answer shows which it was.

use std::time::Duration;

use tokio::time::Instant;

/// Reads are spared for this long after one was answered late.
const SLOW_LASTS: Duration = Duration::from_mins(10);

#[derive(Debug, Default)]
pub struct SlowReads {
    spared_until: Option<Instant>,
    /// When the call that was cut began.
    trial: Option<Instant>,
}

impl SlowReads {
    /// For a read that is overdue. Its call lasts until `deadline`.
    pub fn cuts(&mut self, now: Instant, call_began: Instant, deadline: Instant) -> bool {
        let is_cut = self.spared_until < Some(now);
        if is_cut {
            *self = Self { spared_until: Some(deadline), trial: Some(call_began) };
        }
        is_cut
    }

    pub fn answered_late(&mut self, now: Instant) {
        *self = Self { spared_until: Some(now + SLOW_LASTS), trial: None };
    }

    /// Follows [`Self::answered_late`], if both apply.
    pub fn retry_answered(&mut self, call_began: Instant) {
        if self.trial == Some(call_began) {
            *self = Self::default();
        }
    }
}
