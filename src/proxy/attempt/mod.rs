//! The attempt loop.

pub(super) mod exchange;
mod first_content;
mod hedge;
mod log;
mod send;

use std::pin::pin;

pub(super) use exchange::{Attempt, SMALL_BODY, broken_body};
pub(super) use hedge::{Raced, race};
use http::StatusCode;
pub(super) use log::AttemptLog;
use log::Next;
pub(super) use send::pending;
use tokio::time::{Instant, sleep_until};

use super::{
    Body, Call, Outcome, Proxy, Stop,
    admission::{Admission, Denied, Permit},
    latency::SendTimer,
    report,
    streaming_body::OpenAttempt,
    usage::PendingUsage,
};
use crate::{policy::Class, resend::SendResult, telemetry::Rescue};

/// A success and its permit, or why there was no further attempt after a failure that may pass.
pub type Ending = Result<(Attempt, Permit), Option<Stop>>;

/// One call's attempts at one upstream.
pub struct Attempts {
    admission: Admission,
    log: AttemptLog,
    /// The end of the wait before the next.
    resumes_at: Option<Instant>,
}

/// Sends the call until it succeeds or another attempt would be useless, unsafe or late.
pub async fn until_settled(proxy: &Proxy, call: &Call) -> Outcome {
    let mut attempts = Attempts::new(call);
    let timer = SendTimer::of(call, || attempts.admission.breaker.traits());
    let timer = timer.as_deref();
    let raced = {
        let sending = pin!(async {
            loop {
                let permit = attempts.admitted(call).await?;
                if let Some(ending) = attempts.send(call, permit, timer).await {
                    return ending;
                }
            }
        });
        race(proxy, call, timer, sending, |ending| matches!(ending, Err(Some(_)))).await
    };
    match raced {
        Raced::Attempts { ending, hedges } => {
            let outcome = attempts.into_outcome(call, ending);
            Outcome { attempts: outcome.attempts + hedges, ..outcome }
        }
        Raced::Hedge(outcome) => {
            attempts.lose();
            attempts.log.sends += 1 + u32::from(timer.and_then(SendTimer::sent_at).is_some());
            attempts.log.conclude(*outcome)
        }
    }
}

impl Attempts {
    pub fn new(call: &Call) -> Self {
        Self { admission: Admission::new(call), log: AttemptLog::default(), resumes_at: None }
    }

    /// Waits until the next attempt may be sent. If this is cancelled, [`Self::withdraw`] must follow
    /// before it is asked again.
    pub async fn admitted(&mut self, call: &Call) -> Result<Permit, Option<Stop>> {
        loop {
            if let Some(at) = self.resumes_at.filter(|&at| at > Instant::now()) {
                Box::pin(call.wait_for(sleep_until(at))).await;
            }
            match self.admission.admit(call).await {
                Ok(permit) => return Ok(permit),
                Err(denied) => {
                    self.resumes_at = Some(self.log.denied(call, denied, &mut self.admission)?)
                }
            }
        }
    }

    /// `None` if the call is to go again.
    pub async fn send(
        &mut self,
        call: &Call,
        mut permit: Permit,
        timer: Option<&SendTimer<'_>>,
    ) -> Option<Ending> {
        let Self { admission, log, .. } = self;
        report::sending(call, log.sends);
        let is_paused = || admission.is_paused(call, Instant::now());
        let retrying = log.count_retry_in_flight(call);
        let on_overdue = || admission.breaker.mark_overdue();
        timer.iter().for_each(|timer| permit.enter_race(&timer.is_decided));
        timer.inspect(|timer| timer.start(call));
        let usage = PendingUsage::begin(call, admission);
        let mut sent = exchange::run(call, log.freshness(), is_paused, on_overdue).await;
        usage.end(sent.as_mut());
        drop(retrying);
        let is_good = |it: &Attempt| it.verdict.class == Class::Success && !it.injected;
        timer.inspect(|timer| timer.stop(sent.as_ref().is_some_and(is_good)));
        let is_lost = |it: &Attempt| it.result.is_err() && it.verdict.processed;
        call.set_unanswered(sent.as_ref().is_some_and(is_lost));
        if !sent.as_ref().is_some_and(|it| it.verdict.processed || is_good(it)) {
            call.watched.iter().for_each(|write| write.note_no_effect());
        }
        let Some(attempt) = sent else {
            drop(permit);
            admission.refund();
            after_send(call).await;
            return None;
        };
        call.end_write(&attempt);
        let now = Instant::now();
        log.count_send(call, admission.breaker.traits(), &attempt, now);
        admission.learn(call, &mut permit, &attempt, now);
        if attempt.verdict.class == Class::Success {
            if log.sends > 1 {
                call.route.slow_reads.lock().retry_answered(call.began);
            }
            return Some(Ok((attempt, permit)));
        }
        drop(permit);
        admission.keep_charges();
        let next = log.failed(call, attempt, admission, now);
        after_send(call).await;
        self.resumes_at = match next {
            Next::Stop(stop) => return Some(Err(stop)),
            // Waiting in the line keeps the call's place in it.
            Next::RetryAt(at) if self.admission.pauses_end(call, Instant::now()) >= Some(at) => {
                None
            }
            Next::RetryAt(at) => Some(at),
        };
        None
    }

    /// For a call that a pool has admitted, and that its members will send.
    pub fn charge_pool(&self, call: &Call) {
        if let Some(charge) = self.admission.charge() {
            call.pool_charge.get_or_init(|| charge);
        }
    }

    /// Gives back what a wait for admission had taken: tokens, and a probe's place.
    pub fn withdraw(&mut self) {
        self.admission.refund();
        self.admission.breaker.withdraw();
    }

    /// The hedge has won, which says nothing against the provider.
    pub fn lose(&mut self) {
        self.admission.breaker.excuse();
    }

    pub fn into_outcome(self, call: &Call, ending: Ending) -> Outcome {
        match ending {
            Ok((mut attempt, permit)) => {
                let rescued_by = match self.last_failure().filter(|it| !it.injected) {
                    Some(last) if last.verdict.class == Class::Throttled => Some(Rescue::Wait),
                    Some(_) => Some(Rescue::Retry),
                    None => permit.was_delayed.then_some(Rescue::Wait),
                };
                succeed(call, &mut attempt, self.log.sends, self.admission, permit);
                self.log.conclude(Outcome { rescued_by, ..AttemptLog::outcome_of(call, attempt) })
            }
            Err(stop) => {
                call.begin_inquiry();
                self.log.stopped(call, stop)
            }
        }
    }

    pub fn sends(&self) -> u32 {
        self.log.sends
    }

    pub fn resumes_at(&self) -> Option<Instant> {
        self.resumes_at
    }

    pub fn last_failure(&self) -> Option<&Attempt> {
        self.log.last.as_deref()
    }

    pub fn denial(&self) -> Option<Denied> {
        self.log.denied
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
