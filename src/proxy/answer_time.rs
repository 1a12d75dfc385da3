//! How long a route's answers take, so that no call waits until it is too late for one.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// The time to the head of the last success. It is noted only while some call is waiting.
#[derive(Default)]
pub struct AnswerTime {
    micros: AtomicU64,
}

impl AnswerTime {
    pub fn note(&self, took: Duration) {
        self.micros.store(took.as_micros().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub fn with_margin(&self) -> Duration {
        Duration::from_micros(self.micros.load(Relaxed)) * 5 / 4
    }
}
