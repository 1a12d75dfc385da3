//! Failed calls that are kept for a person to look at, replay or delete.

mod batch;
mod redact;
mod view;

use std::{sync::Arc, time::Duration};

pub use batch::{Batch, Continuation, MAX_BATCH, Replay, Selection};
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
    /// For an ordinary call under `dead_letter: true`.
    pub(super) async fn record_failure(
        self: &Arc<Self>,
        call: &Arc<Call>,
        key: Option<Key>,
        outcome: Outcome,
    ) -> Outcome {
        if outcome.class == Class::Success || outcome.source == Some(Source::Stale) {
            return outcome;
        }
        let result = RoundResult::of(call, &outcome, self.now());
        let (this, call, open) = (Arc::clone(self), Arc::clone(call), self.proxy.workload.begin());
        let recording = tokio::spawn(async move {
            if let Err(cause) = this.record(&call, key, result).await {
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

    async fn record(
        &self,
        call: &Call,
        key: Option<Key>,
        result: RoundResult,
    ) -> anyhow::Result<()> {
        let job = self.job_of(self.store.get().await?, call, key);
        let mut job =
            job.map_err(|_| anyhow::anyhow!("its body was not held; see limits.replay"))?;
        queue::schedule::failed(&mut job, result, self.now());
        self.add_job(job, None).await?;
        Ok(())
    }
}
