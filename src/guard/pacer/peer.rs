//! Learning from a throttle that another replica got.
//!
//! It shows that the provider's bucket was empty, as a local one would. Each replica thus learns
//! its own rate from the same throttles, and the rates add up to the limit.

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Pacer, sends::ThrottleEvent};
use crate::guard::{Allowance, Cost};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThrottleReport {
    pub tokens: u32,
    pub allowances: Vec<Allowance>,
    /// The provider named no wait, so the next throttle should double this one.
    pub is_guess: bool,
}

impl Pacer {
    /// Call this before [`Self::pause`]: a report that comes during a pause is ignored as a
    /// duplicate.
    pub fn overhear(&mut self, now: Instant, until: Instant, report: &ThrottleReport) {
        if self.paused_until(now).is_some() {
            return;
        }
        // As if the next call had been sent, and throttled at once.
        let sent = self.sends.send(now, Cost::of_call(report.tokens));
        self.sends.refund(sent);
        self.sends.finish();
        let throttle = self.throttle(now);
        throttle.pause.overheard(report.is_guess.then(|| until.duration_since(now)));
        throttle.event.get_or_insert_with(|| ThrottleEvent::new(now, sent));
        self.blame_spent(now, sent, sent.serial, &report.allowances);
    }
}
