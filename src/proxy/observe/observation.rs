//! The books of one observed call: it is counted, logged and traced as an enforced call is.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, StatusCode};

use super::{KeyFinder, shadow::Shadow};
use crate::{
    classify::{EventScanner, UsageReader},
    policy::Class,
    proxy::{
        Call, LiveRoute, Outcome, Proxy,
        admission::Permit,
        attempt::{Attempt, AttemptLog},
        findings, replay_body,
        report::{self, HungUp},
        usage::{PendingUsage, StreamedUsage},
    },
    resend::SendResult,
    telemetry::trace::Trace,
    upstream::SendError,
};

/// A call up to its verdict. If it is dropped before that, its caller has left.
pub struct Observation {
    pub call: Box<Call>,
    /// The call as it came to a pool, if `call` is its part at a member.
    pool: Option<Box<Call>>,
    proxy: Arc<Proxy>,
    /// `None` once the call has its verdict.
    shadow: Option<Shadow>,
    time_to_head: Option<Duration>,
}

/// What is left of a success while the rest of its body passes. It does not keep the request.
pub struct OpenAnswer {
    route: Arc<LiveRoute>,
    pool: Option<Arc<LiveRoute>>,
    id: HeaderValue,
    trace: Option<Arc<Trace>>,
    pub usage: Option<StreamedUsage>,
    _shadow_permit: Option<Permit>,
}

impl Observation {
    pub fn begin(
        proxy: &Arc<Proxy>,
        call: Box<Call>,
        pool: Option<Box<Call>>,
        find_key: KeyFinder,
    ) -> Self {
        call.route.state.in_flight.raise();
        let shadow = Shadow::ask(proxy, &call, find_key);
        Self { call, pool, proxy: Arc::clone(proxy), shadow, time_to_head: None }
    }

    pub fn head_arrived(&mut self, status: StatusCode) {
        self.time_to_head = Some(self.call.began.elapsed());
        if status.is_success() {
            self.call.payload.answer_began();
        }
    }

    pub fn fail(mut self, mut attempt: Attempt) -> Outcome {
        self.usage().end(Some(&mut attempt));
        self.call.record_send(SendResult::of(&attempt.verdict, attempt.result.is_ok()));
        report::attempted(&self.call, 1, &attempt, None);
        let (outcome, _) = self.conclude(attempt);
        self.calls().for_each(|call| call.route.metrics.count_call(outcome.class));
        // A caller that is still uploading may not read its answer before it is done.
        if let Some(unread) = self.call.payload.take_unread() {
            tokio::spawn(replay_body::drain(unread));
        }
        outcome
    }

    /// `attempt` has the start of the body, or else `events` has read it.
    pub fn succeed(mut self, attempt: Attempt, events: Option<&EventScanner>) -> OpenAnswer {
        let reader = attempt.result.as_ref().map(|answer| {
            let mut reader = UsageReader::for_body(answer.headers());
            reader.push_body(answer.body().in_hand());
            reader
        });
        let has_input = events.is_some_and(EventScanner::has_reported_input);
        let usage = self.usage().into_streamed(reader.unwrap_or_default(), has_input);
        report::head_arrived(&self.call, &attempt);
        let (_, _shadow_permit) = self.conclude(attempt);
        let Call { route, id, trace, .. } = &*self.call;
        route.state.in_flight.raise();
        OpenAnswer {
            route: Arc::clone(route),
            pool: self.pool.as_ref().map(|call| Arc::clone(&call.route)),
            id: id.clone(),
            trace: trace.clone(),
            usage,
            _shadow_permit,
        }
    }

    fn conclude(&mut self, attempt: Attempt) -> (Outcome, Option<Permit>) {
        let mut shadow = self.shadow.take();
        let waited = self.time_to_head.unwrap_or_else(|| self.call.began.elapsed());
        shadow.iter_mut().for_each(|shadow| shadow.sent(&self.call, Some(&attempt), waited));
        let failure =
            (attempt.verdict.class != Class::Success).then(|| attempt.failure(&self.call));
        let mut outcome = AttemptLog::outcome_of(&self.call, attempt);
        outcome.failed_attempts.extend(failure);
        outcome.unknown = self.call.history().is_unknown();
        for call in self.calls() {
            report::concluded(call, &outcome);
            call.route.metrics.time_call(call.began.elapsed());
        }
        findings::ended(&self.call, &outcome);
        let permit = shadow.and_then(|shadow| self.count(shadow, Some(&outcome)));
        (outcome, permit)
    }

    fn count(&self, shadow: Shadow, outcome: Option<&Outcome>) -> Option<Permit> {
        let (would, permit) = shadow.conclude(&self.proxy, &self.call, outcome);
        let has_succeeded = outcome.is_some_and(|it| it.class == Class::Success);
        self.calls().for_each(|call| call.route.state.savings.count_observed(would, has_succeeded));
        permit
    }

    fn usage(&self) -> PendingUsage<'_> {
        PendingUsage::charged(&self.call, self.shadow.as_ref().and_then(Shadow::charge))
    }

    fn calls(&self) -> impl Iterator<Item = &Call> {
        [&*self.call].into_iter().chain(self.pool.as_deref())
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        self.call.route.state.in_flight.lower();
        if self.shadow.is_some() {
            drop(self.usage());
        }
        if let Some(mut shadow) = self.shadow.take() {
            self.calls().for_each(|call| drop(HungUp::unless_answered(call)));
            shadow.sent(&self.call, None, self.call.began.elapsed());
            self.count(shadow, None);
        }
    }
}

impl OpenAnswer {
    /// A caller that left early leaves the success standing. `times` are by the key of `timeout`
    /// that would have bounded them.
    pub fn end(
        self,
        mut events: Option<&mut EventScanner>,
        cut: Option<&SendError>,
        times: [(&'static str, Duration); 2],
    ) {
        let Self { route, pool, id, trace, usage, .. } = self;
        route.state.in_flight.lower();
        if let Some(usage) = usage {
            usage.finish(events.as_deref_mut().map(EventScanner::take_usage));
        }
        let failure = events.as_deref().and_then(EventScanner::failure);
        let class = report::body_ended(&route, &id, trace.as_deref(), 1, failure, cut);
        if class == Class::Success {
            times.into_iter().for_each(|(key, took)| findings::time_success(&route, key, took));
        }
        pool.iter().chain([&route]).for_each(|route| route.metrics.count_call(class));
    }
}
