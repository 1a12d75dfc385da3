//! One round of delivery: a stored job becomes a call again, and goes through the pipeline behind
//! live calls.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use http::{Method, uri::PathAndQuery};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::RoundResult;
use crate::{
    classify::{self, ResponseView},
    durable::{Durable, capture},
    policy::{Class, Fallback, Route, Upstream},
    proxy::{
        Call, Code, Inquiry, Outcome, Priority, ReplayBody, SendHook, Source, Stop, pipeline,
        remembered, report,
    },
    resend::{SendHistory, SendResult},
    store::{Job, LostSend, Round, Store, StoredRequest, Time},
    telemetry::{Rescue, SWITCHED_OFF},
};

/// A stored request under today's policy, which may differ from the one that accepted it.
pub struct Routed {
    pub route: Arc<Route>,
    pub method: Method,
    pub target: PathAndQuery,
}

/// Keeps the stored job marked as being sent for just as long as a send may be on the wire, so
/// that a crash makes no unknown outcomes of calls that were only waiting.
struct SendingMark {
    durable: Arc<Durable>,
    store: Arc<Store>,
    job: Job,
    give_up: CancellationToken,
    lost_send: Mutex<Option<LostSend>>,
}

impl Routed {
    pub fn of(upstream: &Upstream, request: &StoredRequest) -> Option<Self> {
        let target = format!("{}{}", if request.is_bare() { "/" } else { "" }, request.target);
        let (method, target): (Method, PathAndQuery) =
            (request.method.parse().ok()?, target.parse().ok()?);
        let route = upstream.routes.get(upstream.route_index(&method, target.path()))?.clone();
        Some(Self { route, method, target })
    }
}

impl Durable {
    /// `None` if today's policy does not serve the call's upstream or host.
    pub(super) fn restore(&self, job: &Job, request: StoredRequest) -> Option<Call> {
        let snapshot = self.proxy.snapshot();
        let upstream = snapshot.upstream(&job.head.upstream)?;
        // A new address from a reload is meant for the call, and so is one that it was replayed to.
        let addresses = job.progress.address.as_deref().zip(self.address_of(&upstream.policy));
        if job.head.queued_at < self.queue.started && addresses.is_some_and(|(was, is)| was != is) {
            return None;
        }
        let Routed { method, target, .. } = Routed::of(&upstream.policy, &request)?;
        let is_bare = request.is_bare();
        let host = match request.host {
            Some(host) if !upstream.policy.allows_host(&host) => return None,
            host => host.map(|host| host.parse()).transpose().ok()?,
        };
        let route = self.proxy.route(upstream, &method, target.path());
        let body = ReplayBody::new(request.body, Some(request.trailers.into()));
        let mut call = Call::new(&self.proxy, route, host, method, target, request.headers, body);
        (call.is_bare, call.priority, call.is_queued) = (is_bare, Priority::Low, true);
        call.record = job.head.id.into();
        Some(call)
    }

    /// Whether any upstream may still be sent the job, which has given `call` its history.
    pub(super) fn may_send(&self, call: &Call, job: &Job) -> bool {
        pipeline::may_send(&self.proxy, call, self.age_of(job))
    }

    /// Starts no send after the job has expired or the queue has stopped. With the result comes the
    /// search for a write whose reply was lost.
    pub(super) async fn round(
        self: &Arc<Self>,
        store: &Arc<Store>,
        job: &mut Job,
        mut call: Call,
    ) -> (RoundResult, Option<Inquiry>) {
        let give_up = self.queue.stop.child_token();
        let (durable, store) = (Arc::clone(self), Arc::clone(store));
        let lost_send = Mutex::new(job.progress.lost_send.clone());
        let mark =
            SendingMark { durable, store, job: job.clone(), give_up: give_up.clone(), lost_send };
        let mark = Arc::new(mark);
        call.abandoned = Some(give_up.clone());
        call.send_hook = Some(mark.clone());

        let call = Arc::new(call);
        let result = {
            let mut delivery = std::pin::pin!(self.deliver(job, &call));
            tokio::select! {
                biased;
                result = &mut delivery => result,
                () = sleep(job.progress.expires.since(self.now())) => {
                    give_up.cancel();
                    delivery.await
                }
            }
        };
        job.progress.lost_send = mark.lost_send.lock().take();
        let inquiry = call.inquiry().filter(|_| result.round.unknown);
        (result, inquiry)
    }

    async fn deliver(self: &Arc<Self>, job: &Job, call: &Arc<Call>) -> RoundResult {
        // A person has asked for a replayed letter, so the provider is asked too.
        if job.progress.history.last().is_some_and(|round| round.at < job.head.queued_at) {
            remembered::forget(&self.proxy, call);
        }
        let mut outcome = match job.progress.key.filter(|_| job.progress.holds_key.is_none()) {
            // As release 0.1.0 stored it, it would not find the app's later repeat.
            Some(old) if old.former.is_none() => {
                let key = self.key_of(call).await.ok().flatten();
                self.send_once(call, key.unwrap_or(old)).await
            }
            Some(key) => self.send_once(call, key).await,
            None => pipeline::run(&self.proxy, call).await,
        };
        // Nobody is there to follow the redirect, so the call has not been delivered.
        if outcome.is_sent_elsewhere() {
            outcome.class = Class::Permanent;
        }

        report::concluded(call, &outcome);
        if job.progress.history.last().is_some_and(|round| round.at >= job.head.queued_at) {
            outcome.rescued_by.get_or_insert(Rescue::Retry);
        }
        report::rescued(call, &mut outcome);
        let mut result = RoundResult::of(call, &outcome, self.now());
        if let (Ok(response), Class::Success) = (outcome.result, outcome.class) {
            let (answer, broke_off) = capture::read(response, &self.answer_room, call).await;
            result.answer = Some(answer);
            // A write has happened all the same; anything else is better done again.
            if broke_off && call.repeat_is_harmless() && self.may_send(call, job) {
                (result.round.class, result.may_pass) = (Class::Transient, true);
                result.round.error = Some(<&str>::from(Code::UpstreamFailed).into());
                result.sends = call.history();
            }
        }
        result.may_resend = self.may_send(call, job) && result.sends == call.history();
        result
    }

    fn age_of(&self, job: &Job) -> Duration {
        self.now().since(job.head.queued_at)
    }
}

/// Gives the call what the job knows of its earlier sends.
pub(super) fn resume(call: &mut Call, job: &mut Job) {
    let is_spare = |fallback: &Fallback| matches!(fallback, Fallback::Upstream(_));
    // The first release stored no place with an unknown send.
    if call.made_key.is_none() && !call.route.policy.fallbacks.iter().any(is_spare) {
        job.progress.sends.assume_sent_to(&call.destination());
    }
    call.resume(job.progress.sends.clone());
}

#[async_trait]
impl SendHook for SendingMark {
    async fn before_send(&self, call: &Call) -> bool {
        let (mut sends, to) = (call.history(), call.destination());
        let is_allowed = sends.allows(&to, self.durable.age_of(&self.job));
        sends.record(&to, SendResult::MaybeProcessed);
        // Writing fails if the store does, or if another replica has taken this one for dead.
        let is_marked = is_allowed && self.write(call, sends, true).await;
        if !is_marked {
            self.give_up.cancel();
        }
        is_marked
    }

    async fn after_send(&self, call: &Call) {
        // If this fails the mark stays, which is safe.
        self.write(call, call.history(), false).await;
    }
}

impl SendingMark {
    async fn write(&self, call: &Call, sends: SendHistory, sending: bool) -> bool {
        let mut job = self.job.clone();
        job.progress.lost_send = call.lost_send(self.durable.now()).filter(|_| sends.is_unknown());
        self.lost_send.lock().clone_from(&job.progress.lost_send);
        (job.progress.sends, job.progress.sending) = (sends, sending);
        self.store.update(&job, job.ticket).await == Ok(true)
    }
}

impl RoundResult {
    pub fn of(call: &Call, outcome: &Outcome, now: Time) -> Self {
        let is_stand_in = matches!(outcome.source, Some(Source::Stale | Source::Default));
        let answer = outcome.result.as_ref().ok().filter(|_| !is_stand_in).map(capture::in_hand);
        let error = outcome.result.as_ref().err();
        let hint = answer.as_ref().filter(|_| outcome.class != Class::Success).and_then(|kept| {
            let answer =
                ResponseView { status: kept.status, headers: &kept.headers, body: &kept.body };
            classify::classify(&call.route.policy, &answer, SystemTime::now).wait
        });
        let (rule, is_switched_off) =
            (outcome.rule.as_deref(), report::is_switched_off(call, outcome));
        let request_id = answer.as_ref().and_then(|it| report::request_id_in(call, &it.headers));
        let sends = match call.history() {
            _ if !outcome.unknown => SendHistory::default(),
            sends if sends.is_unknown() => sends,
            // It is another call under the same key that may have happened.
            _ => SendHistory::UNKNOWN,
        };
        Self {
            round: Round {
                at: now,
                attempts: outcome.attempts,
                class: outcome.class,
                rule: rule.map(|rule| rule.name.to_string()),
                status: answer.as_ref().map(|answer| answer.status.as_u16()),
                error: error.map(|error| {
                    if is_switched_off { SWITCHED_OFF } else { error.code.into() }.into()
                }),
                unknown: outcome.unknown,
                request_id: request_id.map(str::to_owned),
            },
            may_pass: matches!(outcome.class, Class::Transient | Class::Throttled)
                && outcome.stop != Some(Stop::NotRetryable),
            may_resend: false,
            sends,
            wait: hint.or(rule.and_then(|it| it.wait)).or(error.and_then(|it| it.retry_after)),
            answer,
        }
    }
}
