//! The attempt loop.

mod exchange;
mod log;
mod send;

pub(super) use exchange::Attempt;
use http::StatusCode;
use log::{AttemptLog, Next};
use tokio::time::{Instant, sleep_until};

use super::{
    Body, Call, Outcome,
    admission::{Admission, Permit},
    report,
    streaming_body::OpenAttempt,
};
use crate::{policy::Class, resend::SendResult};

/// Sends the call until it succeeds or another attempt would be useless, unsafe or late.
pub async fn until_settled(call: &Call) -> Outcome {
    let mut admission = Admission::new(call);
    let mut log = AttemptLog::default();
    loop {
        let next = match admission.admit(call).await {
            Err(denied) => log.denied(call, denied),
            Ok(permit) => {
                report::sending(call, log.sends);
                let is_paused = || admission.is_paused(call, Instant::now());
                let retrying = log.count_retry_in_flight(call);
                let on_overdue = || admission.breaker.mark_overdue();
                let sent = exchange::run(call, log.freshness(), is_paused, on_overdue).await;
                drop(retrying);
                let is_lost = |it: &Attempt| it.result.is_err() && it.verdict.processed;
                call.set_unanswered(sent.as_ref().is_some_and(is_lost));
                let Some(mut attempt) = sent else {
                    drop(permit);
                    admission.refund();
                    after_send(call).await;
                    continue;
                };
                let now = Instant::now();
                log.count_send(call, &attempt, now);
                admission.learn(call, &permit, &attempt, now);
                if attempt.verdict.class == Class::Success {
                    succeed(call, &mut attempt, log.sends, admission, permit);
                    return log.succeeded(attempt);
                }
                drop(permit);
                let next = log.failed(call, attempt, &mut admission, now);
                after_send(call).await;
                next
            }
        };
        match next {
            Next::Stop(stop) => return log.stopped(call, stop),
            // Waiting in the line keeps the call's place in it.
            Next::RetryAt(at) if admission.pauses_end(call, Instant::now()) >= Some(at) => {}
            Next::RetryAt(at) if at <= Instant::now() => {}
            Next::RetryAt(at) => _ = Box::pin(call.wait_for(sleep_until(at))).await,
        }
    }
}

async fn after_send(call: &Call) {
    if let Some(hook) = &call.send_hook {
        hook.after_send(call).await;
    }
}

/// A good head may have a bad body, so one that is still arriving carries the attempt with it.
fn succeed(call: &Call, attempt: &mut Attempt, number: u32, admission: Admission, permit: Permit) {
    let mut breaker = admission.into_breaker();
    if let Ok(Body::Streaming(flow)) = attempt.result.as_mut().map(|response| response.body_mut()) {
        // Only a call that outlives its caller can go again after a good head.
        if call.abandoned.is_some() {
            call.record_send(SendResult::MaybeProcessed);
        }
        breaker.close_if_probing();
        flow.watch(OpenAttempt { number, breaker, watched: call.watched.clone(), _permit: permit });
        report::head_arrived(call, attempt);
        return;
    }
    breaker.record(Class::Success, None, false);
    report::attempted(call, number, attempt, None);
    if let (Some(upgrade), Ok(response)) = (&call.upgrade, &mut attempt.result)
        && response.status() == StatusCode::SWITCHING_PROTOCOLS
    {
        upgrade.open(response, permit, call.route.policy.timeout.response);
    }
}
