//! `dead_letter: true`: keeps a failed ordinary call, for a person to look at or replay.

use std::{sync::Arc, time::Duration};

use super::{courier, later};
use crate::{
    policy::Class,
    proxy::{Call, Outcome, Proxy, Source},
    queue,
    store::{Key, Time},
};

/// An ordinary call's answer waits no longer than this for a slow store.
const MAX_DELAY: Duration = Duration::from_millis(500);

pub async fn record_failure(
    proxy: &Arc<Proxy>,
    call: &Arc<Call>,
    key: Option<Key>,
    outcome: Outcome,
) -> Outcome {
    if outcome.class == Class::Success || outcome.source == Some(Source::Stale) {
        return outcome;
    }
    let delivery = courier::describe(call, &outcome);
    let (proxy, call, open) = (Arc::clone(proxy), Arc::clone(call), proxy.workload.begin());
    let recording = tokio::spawn(async move {
        if let Err(cause) = record(&proxy, &call, key, delivery).await {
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
    proxy: &Proxy,
    call: &Call,
    key: Option<Key>,
    delivery: queue::Delivery,
) -> anyhow::Result<()> {
    let job = later::job(proxy, proxy.queue.store().get().await?, call, key);
    let mut job = job.map_err(|_| anyhow::anyhow!("its body was not held; see limits.replay"))?;
    queue::failed(&mut job, delivery, Time::now());
    proxy.queue.add(job, None).await?;
    Ok(())
}
