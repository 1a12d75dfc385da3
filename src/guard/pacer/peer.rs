//! A refusal that another replica got.
//!
//! It shows that the provider's bucket was empty, as one of our own would. So each replica learns
//! the rate that it was getting from the same refusals, and their rates add up to the limit.

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Pacer, sends::ThrottleEvent};
use crate::guard::{Allowance, Cost};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThrottleReport {
    pub tokens: u32,
    pub allowances: Vec<Allowance>,
    /// The provider named no wait, so the next refusal should double this one.
    pub is_guess: bool,
}

impl Pacer {
    /// To be called before [`Self::pause`]: refusals during one pause are one piece of news.
    pub fn overhear(&mut self, now: Instant, until: Instant, report: &ThrottleReport) {
        if self.paused_until(now).is_some() {
            return;
        }
        // As if the next call had been sent, and refused at once.
        let sent = self.sends.send(now, Cost::of_call(report.tokens));
        self.sends.refund(sent);
        self.sends.finish();
        let throttle = self.throttle(now);
        throttle.pause.overheard(report.is_guess.then(|| until.duration_since(now)));
        throttle.event.get_or_insert_with(|| ThrottleEvent::new(now, sent));
        self.blame_spent(now, sent, sent.serial, &report.allowances);
    }
}
