//! The attempt loop.

mod exchange;
mod progress;
mod send;

pub(super) use exchange::Attempt;
use http::StatusCode;
use progress::{Next, Progress};
use tokio::time::{Instant, sleep_until};

use super::{
    Body, Call, Outcome,
    admission::{Admission, Permit},
    report,
    streaming_body::OpenAttempt,
};
use crate::policy::Class;

/// Sends the call until it succeeds or another attempt would be useless, unsafe or late.
pub async fn until_settled(call: &Call) -> Outcome {
    let mut admission = Admission::new(call);
    let mut progress = Progress::default();
    loop {
        let next = match admission.admit(call).await {
            Err(denied) => progress.denied(call, denied),
            Ok(lease) => {
                report::sending(call, progress.sends);
                let is_paused = || admission.is_paused(call, Instant::now());
                let sent = exchange::run(call, progress.freshness(call), is_paused).await;
                let Some(mut attempt) = sent else { continue };
                let now = Instant::now();
                progress.count_send(call, now);
                admission.learn(call, &lease, &attempt, now);
                if attempt.verdict.class == Class::Success {
                    succeed(call, &mut attempt, progress.sends, admission, lease);
                    return progress.succeeded(attempt);
                }
                drop(lease);
                progress.failed(call, attempt, &mut admission, now)
            }
        };
        match next {
            Next::Stop(stop) => return progress.stopped(call, stop),
            // Waiting in the line keeps the call's place in it.
            Next::RetryAt(at) if admission.is_paused_until(at) => {}
            Next::RetryAt(at) if at <= Instant::now() => {}
            Next::RetryAt(at) => _ = Box::pin(call.wait_for(sleep_until(at))).await,
        }
    }
}

/// A good head may have a bad body, so one that is still arriving carries the attempt with it.
fn succeed(call: &Call, attempt: &mut Attempt, number: u32, admission: Admission, lease: Permit) {
    let mut standing = admission.into_standing();
    if let Ok(Body::Streaming(flow)) = attempt.result.as_mut().map(|response| response.body_mut()) {
        standing.close_if_probing();
        flow.watch(OpenAttempt { number, standing, _lease: lease });
        report::head_arrived(call, attempt);
        return;
    }
    standing.record(Class::Success, None, false);
    report::attempted(call, number, attempt, None);
    if let (Some(upgrade), Ok(response)) = (&call.upgrade, &mut attempt.result)
        && response.status() == StatusCode::SWITCHING_PROTOCOLS
    {
        upgrade.open(response, lease, call.route.policy.timeout.response);
    }
}
