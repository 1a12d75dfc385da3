//! Failed calls that are kept for a person to look at, replay or delete.

mod batch;
mod redact;
mod view;

use std::{sync::Arc, time::Duration};

pub use batch::{Batch, Continuation, MAX_BATCH, Replay, Selection};
pub(super) use redact::Redactor;
pub use view::{Letter, Summary};

use super::{
    Durable,
    queue::{self, RoundResult},
};
use crate::{
    policy::Class,
    proxy::{Call, Outcome, Source},
    store::Key,
};

/// An ordinary call's answer waits no longer than this for a slow store.
const MAX_DELAY: Duration = Duration::from_millis(500);

impl Durable {
    /// Keeps what a person may need of an ordinary call: a dead letter, or that its outcome is unknown.
    pub(super) async fn record_end(
        self: &Arc<Self>,
        call: &Arc<Call>,
        key: Option<Key>,
        outcome: Outcome,
    ) -> Outcome {
        let is_served = outcome.class == Class::Success || outcome.source == Some(Source::Stale);
        if is_served || !call.route.policy.dead_letter {
            self.note_end(call, key, &outcome);
            return outcome;
        }
        let result = RoundResult::of(call, &outcome, self.now());
        let listed = outcome.unknown.then(|| self.list_in_memory(call, key, result.clone()));
        let (this, call, open) = (Arc::clone(self), Arc::clone(call), self.proxy.workload.begin());
        let recording = tokio::spawn(async move {
            let recording = this.store_letter(&call, key, result);
            let recorded = match listed {
                Some(id) => this.unknown.hand_over(id, recording).await,
                None => recording.await,
            };
            if let Err(cause) = recorded {
                tracing::warn!(
                    message = "dead letter not recorded",
                    upstream = &*call.route.upstream.name,
                    route = &*call.route.policy.name,
                    correlation_id = call.id.to_str().ok(),
                    %cause,
                );
            }
            drop(open);
        });
        let _ = tokio::time::timeout(MAX_DELAY, recording).await;
        outcome
    }

    async fn store_letter(
        &self,
        call: &Call,
        key: Option<Key>,
        result: RoundResult,
    ) -> anyhow::Result<()> {
        let job = self.job_of(self.store.get().await?, call, key);
        let mut job =
            job.map_err(|_| anyhow::anyhow!("its body was not held; see limits.replay"))?;
        job.head.id = call.record_id();
        queue::schedule::failed(&mut job, result, self.now());
        self.add_job(job, None).await?;
        Ok(())
    }
}
