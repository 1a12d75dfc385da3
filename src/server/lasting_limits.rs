//! Carries the buckets of limits of an hour or more over a restart. No call waits for the disk.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::{
    policy::{StoreSettings, Timeout},
    proxy::LimitLedger,
    store::{LimitFile, Time},
};

/// Saves follow changes at once, until they are a second ahead of this pace.
const SAVE_EVERY: Duration = Duration::from_millis(50);
const BURST: Duration = Duration::from_secs(1);
/// A large file is saved less often, so that saving takes no more than one part in this many.
const REST_PER_WORK: u32 = 20;

pub struct LastingLimits {
    ledger: Arc<LimitLedger>,
    file: LimitFile,
    /// Whether the last save failed. It is locked during a save.
    is_failing: Mutex<bool>,
}

impl LastingLimits {
    /// Restores the buckets, and keeps saving them. `None` for a store with no folder.
    pub fn start(ledger: &Arc<LimitLedger>, settings: &StoreSettings) -> Option<Arc<Self>> {
        let file = LimitFile::of(settings)?;
        let (now, time) = (Instant::now(), Time::now());
        let instant = |at: Time| now + at.since(time).min(Timeout::NEVER);
        match file.read() {
            Ok(buckets) => ledger.restore(buckets.into_iter().map(|(it, at)| (it, instant(at)))),
            Err(cause) if file.exists() => {
                tracing::warn!(message = "rate limits start full", %cause)
            }
            Err(_) => {}
        }
        let limits = Arc::new(Self { ledger: Arc::clone(ledger), file, is_failing: false.into() });
        tokio::spawn(Arc::clone(&limits).keep_saving());
        Some(limits)
    }

    async fn keep_saving(self: Arc<Self>) {
        let mut paced_until = Instant::now();
        loop {
            self.ledger.changed().await;
            let began = Instant::now();
            Arc::clone(&self).save().await;
            paced_until = paced_until.max(began) + SAVE_EVERY.max(began.elapsed() * REST_PER_WORK);
            let next = paced_until.checked_sub(BURST).unwrap_or(began).min(Instant::now() + BURST);
            paced_until = paced_until.min(next + BURST);
            if next > Instant::now() {
                sleep_until(next).await;
            }
        }
    }

    pub async fn save(self: Arc<Self>) {
        let _ = tokio::task::spawn_blocking(move || self.write()).await;
    }

    fn write(&self) {
        let mut is_failing = self.is_failing.lock();
        let (now, time) = (Instant::now(), Time::now());
        let noted = self.ledger.noted(now);
        if noted.is_empty() {
            return;
        }
        let own = noted.into_iter().map(|(scope, at)| (scope, time.plus(at - now))).collect();
        let saved = self.file.merge(own, LimitLedger::MAX_SCOPES, time);
        if let (Err(cause), false) = (&saved, std::mem::replace(&mut *is_failing, saved.is_err())) {
            tracing::warn!(message = "rate limits cannot be saved, so a restart refills them", %cause);
        }
    }
}
