//! A sum that forgets: under a steady flow it settles at `memory` seconds' worth.

use crate::guard::seconds_between;
use tokio::time::Instant;

#[derive(Debug)]
pub struct DecayingSum {
    memory: f64,
    sum: f64,
    at: Instant,
}

impl DecayingSum {
    pub fn new(memory: f64, now: Instant) -> Self {
        Self { memory, sum: 0.0, at: now }
    }

    pub fn get(&self, now: Instant) -> f64 {
        self.sum * (-seconds_between(self.at, now) / self.memory).exp()
    }

    pub fn add(&mut self, now: Instant, amount: f64) {
        (self.sum, self.at) = ((self.get(now) + amount).max(0.0), now.max(self.at));
    }
}
