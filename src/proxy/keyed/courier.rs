//! Sends queued calls through the pipeline, behind live ones.

use std::{sync::Arc, time::SystemTime};

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::{copy, key, once};
use crate::{
    classify,
    policy::Class,
    proxy::{Call, Code, Outcome, Priority, Proxy, Source, Stop, pipeline, report},
    queue::{Clearance, Courier, Delivery, Routed},
    store::{Job, Round, StoredRequest, Time},
};

#[async_trait]
impl Courier for Arc<Proxy> {
    fn route(&self, upstream: &str, request: &StoredRequest) -> Option<Routed> {
        Routed::find(&self.snapshot().policy, upstream, request)
    }

    async fn deliver(
        &self,
        job: &Job,
        request: StoredRequest,
        clearance: Arc<Clearance>,
        give_up: CancellationToken,
    ) -> Delivery {
        let Some(call) = restore(self, job, request) else {
            // A reload, or a replica with a newer policy, may yet know it.
            return Delivery::turned_back(Code::UnknownUpstream.into(), Time::now());
        };
        let (abandoned, clearance) = (Some(give_up), Some(clearance));
        let call = Arc::new(Call { priority: Priority::Low, abandoned, clearance, ..call });
        let mut outcome = match job.progress.key.filter(|_| job.progress.holds_key.is_none()) {
            Some(key) => once::send(self, &call, key, false).await,
            None => pipeline::run(self, &call).await,
        };
        // Nobody is there to follow the redirect, so the call has not been delivered.
        if outcome.is_sent_elsewhere() {
            outcome.class = Class::Permanent;
        }

        report::concluded(&call, &outcome);
        let mut delivery = describe(&call, &outcome);
        if let (Ok(response), Class::Success) = (outcome.result, outcome.class) {
            let (answer, broke_off) = copy::read(response).await;
            delivery.answer = Some(answer);
            // A write has happened all the same; anything else is better done again.
            if broke_off && call.repeat_is_harmless() {
                (delivery.round.class, delivery.may_pass) = (Class::Transient, true);
                delivery.round.error = Some(<&str>::from(Code::UpstreamFailed).into());
            }
        }
        delivery
    }
}

/// `None` if today's policy does not serve the call's upstream or host.
fn restore(proxy: &Proxy, job: &Job, request: StoredRequest) -> Option<Call> {
    let snapshot = proxy.snapshot();
    let upstream = snapshot.upstream(&job.head.upstream)?;
    // A new address from a reload is meant for the call, and so is one that it was replayed to.
    let addresses = job.progress.address.as_deref().zip(key::address(proxy, &upstream.policy));
    if job.head.queued_at < proxy.queue.started && addresses.is_some_and(|(was, is)| was != is) {
        return None;
    }
    let Routed { method, target, .. } = Routed::of(&upstream.policy, &request)?;
    let is_bare = request.is_bare();
    let host = match request.host {
        Some(host) if !upstream.policy.allows_host(&host) => return None,
        host => host.map(|host| host.parse()).transpose().ok()?,
    };
    let route = proxy.route(upstream, &method, target.path());
    let call = Call::new(proxy, route, host, method, target, request.headers, request.body.into());
    let is_replay = job.progress.history.first().is_some_and(|first| first.at < job.head.queued_at);
    Some(Call { is_bare, is_replay, ..call })
}

/// An outcome in the queue's terms.
pub fn describe(call: &Call, outcome: &Outcome) -> Delivery {
    let is_stand_in = matches!(outcome.source, Some(Source::Stale | Source::Default));
    let answer = outcome.result.as_ref().ok().filter(|_| !is_stand_in).map(copy::in_hand);
    let refusal = outcome.result.as_ref().err();
    let hint = answer.as_ref().filter(|_| outcome.class != Class::Success).and_then(|kept| {
        let answer = classify::ResponseView {
            status: kept.status,
            headers: &kept.headers,
            body: &kept.body,
        };
        classify::classify(&call.route.policy, &answer, SystemTime::now).wait
    });
    let rule = outcome.rule.as_deref();
    Delivery {
        round: Round {
            at: Time::now(),
            attempts: outcome.attempts,
            class: outcome.class,
            rule: rule.map(|rule| rule.name.to_string()),
            status: answer.as_ref().map(|answer| answer.status.as_u16()),
            error: refusal.map(|refusal| <&str>::from(refusal.code).into()),
            unknown: outcome.unknown,
        },
        may_pass: matches!(outcome.class, Class::Transient | Class::Throttled)
            && outcome.stop != Some(Stop::NotRetryable),
        wait: hint.or(rule.and_then(|it| it.wait)).or(refusal.and_then(|it| it.retry_after)),
        answer,
    }
}
