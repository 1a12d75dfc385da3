//! Calls that involve the store: keyed and deduplicated writes, queued calls, and calls whose
//! failure is recorded. No other call comes here.
//!
//! ```text
//! key → ┬ Prefer: respond-async → store the job with its key → 202
//!       └ claim → pipeline → settle → answer
//! ```

mod copy;
mod courier;
mod key;
mod later;
mod letter;
mod once;

use std::sync::Arc;

pub use later::{OwnLocation, is_own_path, status};
pub use once::Flights;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Call, Code, Outcome, Proxy, ProxyError, Stop, pipeline, report};
use crate::store::{self, StoredRequest};

pub fn concerns(call: &Call) -> bool {
    call.upgrade.is_none()
        && (key::is_wanted(call) || later::is_asked(call) || call.route.policy.dead_letter)
}

/// Readies a call to outlive its caller.
pub fn share(call: Call) -> Arc<Call> {
    Arc::new(Call { abandoned: Some(CancellationToken::new()), ..call })
}

pub async fn run(proxy: &Arc<Proxy>, call: &Arc<Call>) -> Outcome {
    let _caller_waits = call.abandoned.clone().map(CancellationToken::drop_guard);
    let key = match key::of(proxy, call).await {
        Ok(key) => key,
        Err(refusal) => return report::refused(call, refusal),
    };
    match key {
        _ if later::is_asked(call) => later::enqueue(proxy, call, key).await,
        Some(key) => once::send(proxy, call, key, call.route.policy.dead_letter).await,
        None => letter::record_failure(proxy, call, None, pipeline::run(proxy, call).await).await,
    }
}

/// Runs work that must end whether or not anyone waits for its outcome. Shutdown does wait.
async fn detached<F>(proxy: &Proxy, work: impl FnOnce(oneshot::Sender<Outcome>) -> F) -> Outcome
where
    F: Future<Output = ()> + Send + 'static,
{
    let (reply, outcome) = oneshot::channel();
    let (open, work) = (proxy.workload.begin(), work(reply));
    tokio::spawn(async move {
        work.await;
        drop(open);
    });
    outcome.await.unwrap_or_else(|_| {
        let lost = Code::InternalError.because("seawall lost track of the call.");
        Outcome { unknown: true, ..lost.into() }
    })
}

/// The call as it is stored.
fn stored(call: &Call) -> Result<StoredRequest, ProxyError> {
    Ok(StoredRequest {
        method: call.method.to_string(),
        host: call.host.as_ref().map(ToString::to_string),
        target: call.rest().to_owned(),
        headers: call.headers.clone(),
        body: whole_body(call)?.clone(),
    })
}

fn whole_body(call: &Call) -> Result<&bytes::Bytes, ProxyError> {
    call.payload.bytes().ok_or_else(|| match call.payload.why_streamed() {
        Some(Stop::BodyTooLarge) => Code::PayloadTooLarge
            .because("A keyed or queued call must fit in limits.replay. This one was not sent."),
        _ => Code::Overloaded
            .because("seawall has no room to hold this call, so it was not sent. Try again later."),
    })
}

impl From<store::Error> for ProxyError {
    fn from(_: store::Error) -> Self {
        let message = "seawall's store is full or failing, so the call was not sent. \
                       Try again later; seawall's log has the cause.";
        Code::StoreUnavailable.because(message)
    }
}
