//! The attempt loop.

mod exchange;
mod hedge;
mod log;
mod send;

use std::pin::pin;

pub(super) use exchange::Attempt;
use hedge::{Hedge, Raced};
use http::StatusCode;
use log::{AttemptLog, Next};
use tokio::time::{Instant, sleep_until};

use super::{
    Body, Call, Outcome, Proxy, Stop,
    admission::{Admission, Permit},
    latency::SendTimer,
    report,
    streaming_body::OpenAttempt,
};
use crate::{policy::Class, resend::SendResult};

/// A success and its permit, or why there was no further attempt after a failure that may pass.
type Ending = Result<(Attempt, Permit), Option<Stop>>;

pub async fn until_settled(proxy: &Proxy, call: &Call) -> Outcome {
    let mut admission = Admission::new(call);
    let mut log = AttemptLog::default();
    let timer = SendTimer::of(call, || admission.breaker.traits());
    let timer = timer.as_deref();
    let raced = {
        let attempts = pin!(attempts(call, &mut admission, &mut log, timer));
        match call.route.policy.hedge.zip(timer) {
            None => Raced::Attempts { ending: attempts.await, hedges: 0 },
            Some((policy, timer)) => {
                Box::pin(Hedge { proxy, call, policy, timer }.race(attempts)).await
            }
        }
    };
    match raced {
        Raced::Attempts { ending: Ok((mut attempt, permit)), hedges } => {
            succeed(call, &mut attempt, log.sends, admission, permit);
            log.sends += hedges;
            log.conclude(AttemptLog::outcome_of(call, attempt))
        }
        Raced::Attempts { ending: Err(stop), hedges } => {
            log.sends += hedges;
            log.stopped(call, stop)
        }
        Raced::Hedge(outcome) => {
            admission.breaker.excuse();
            report::hedge_won(call);
            log.sends += 1 + u32::from(timer.and_then(SendTimer::sent_at).is_some());
            log.conclude(*outcome)
        }
    }
}

/// Sends the call until it succeeds or another attempt would be useless, unsafe or late.
async fn attempts(
    call: &Call,
    admission: &mut Admission,
    log: &mut AttemptLog,
    timer: Option<&SendTimer<'_>>,
) -> Ending {
    loop {
        let next = match admission.admit(call).await {
            Err(denied) => log.denied(call, denied),
            Ok(permit) => {
                report::sending(call, log.sends);
                let is_paused = || admission.is_paused(call, Instant::now());
                let retrying = log.count_retry_in_flight(call);
                let on_overdue = || admission.breaker.mark_overdue();
                timer.inspect(|timer| timer.start());
                let sent = exchange::run(call, log.freshness(), is_paused, on_overdue).await;
                drop(retrying);
                let is_good = |it: &Attempt| it.verdict.class == Class::Success && !it.injected;
                timer.inspect(|timer| timer.stop(sent.as_ref().is_some_and(is_good)));
                let is_lost = |it: &Attempt| it.result.is_err() && it.verdict.processed;
                call.set_unanswered(sent.as_ref().is_some_and(is_lost));
                let Some(attempt) = sent else {
                    drop(permit);
                    admission.refund();
                    after_send(call).await;
                    continue;
                };
                let now = Instant::now();
                log.count_send(call, &attempt, now);
                admission.learn(call, &permit, &attempt, now);
                if attempt.verdict.class == Class::Success {
                    return Ok((attempt, permit));
                }
                drop(permit);
                let next = log.failed(call, attempt, admission, now);
                after_send(call).await;
                next
            }
        };
        match next {
            Next::Stop(stop) => return Err(stop),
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
