//! A job whose reply was lost is neither done nor dead while its write is looked for.
//!
//! It stays its worker's meanwhile, but takes none of the places for sending. What the looks need is
//! stored with it, so that after a stop or a crash the next process goes on with them.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{
    RoundResult,
    schedule::{self, QueueTerms},
};
use crate::{
    durable::Durable,
    proxy::Inquiry,
    store::{Job, Resolution, Store},
    telemetry::recent::Stage,
};

/// After this, a later twin's record cannot be dated in the same second as the lost write's, though
/// the provider's clock is known only to the second.
const DISTINCT_AFTER: Duration = Duration::from_millis(2100);

impl Durable {
    /// Leaves the job done, dead, or due again for the next process.
    pub(super) async fn await_record(
        &self,
        store: &Arc<Store>,
        job: &mut Job,
        inquiry: Inquiry,
        terms: &QueueTerms,
    ) {
        let note_if_alone = |job: &mut Job| {
            if let Some(lost) = job.progress.lost_send.as_mut().filter(|_| inquiry.is_alone()) {
                lost.alone_until = Some(self.now());
            }
        };
        let looking = async {
            // If a write fails, the stored job still says that its outcome is unknown.
            _ = store.update(job, job.ticket).await;
            if timeout(DISTINCT_AFTER, inquiry.ended()).await.is_err() {
                note_if_alone(job);
                _ = store.update(job, job.ticket).await;
            }
            inquiry.ended().await
        };
        match self.queue.stop.run_until_cancelled(looking).await {
            Some(Some(record)) => {
                let result = RoundResult::settled(record, self.now());
                schedule::after_round(job, result, terms, self.now(), 0.0);
                job.progress.resolution = Some(Resolution { at: self.now(), stage: Stage::Found });
            }
            Some(None) => _ = schedule::before_round(job, terms, false, self.now()),
            None => {
                note_if_alone(job);
                schedule::make_way(job, self.now());
            }
        }
    }
}
