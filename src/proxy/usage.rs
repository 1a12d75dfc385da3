//! Counts the tokens that each send used, and corrects the limits that were charged its estimate.
//!
//! Only sends come here, so an answer that is replayed, stale or remembered spends nothing.

use std::{borrow::Cow, sync::Arc};

use http::Response;

use super::{
    Body, Call, LiveRoute,
    admission::{Admission, Charge},
    attempt::Attempt,
};
use crate::{
    classify::{RequestView, Usage, UsageReader},
    policy::{Class, UsagePolicy},
    telemetry::{TokenLabels, TokenSeries},
};

/// A send that has no result yet. If it is dropped, as when its caller leaves or its hedge wins,
/// the provider is taken to have read the prompt.
pub(super) struct PendingUsage<'c> {
    call: &'c Call,
    /// `None` once it is counted, or if the route spends no tokens.
    policy: Option<&'c Arc<UsagePolicy>>,
    known_series: Option<&'c Arc<TokenSeries>>,
    charges: Charges,
}

/// The usage of a body that is still arriving.
pub(super) struct StreamedUsage {
    /// Unused for a stream of events, whose scanner has its own.
    pub reader: UsageReader,
    policy: Arc<UsagePolicy>,
    /// Estimated early, since the request is gone by the end.
    prompt: u32,
    series: Arc<TokenSeries>,
    charges: Charges,
}

/// At the call's own upstream, and at the pool that it came through.
#[derive(Default)]
struct Charges([Option<Arc<Charge>>; 2]);

impl<'c> PendingUsage<'c> {
    pub fn begin(call: &'c Call, admission: &'c Admission) -> Self {
        let mut usage = Self::charged(call, admission.charge());
        usage.known_series = admission.token_series.as_ref();
        usage
    }

    pub fn charged(call: &'c Call, charge: Option<Arc<Charge>>) -> Self {
        let charges = Charges([charge, call.pool_charge.get().cloned()]);
        Self { call, policy: call.route.policy.spends_tokens(), known_series: None, charges }
    }

    /// `None` if nothing was sent after all.
    pub fn end(mut self, attempt: Option<&mut Attempt>) {
        let (Some(policy), Some(attempt)) = (self.policy.take(), attempt) else { return };
        let (call, has_succeeded) = (self.call, attempt.verdict.class == Class::Success);
        let prompt = || call.view().prompt_tokens();
        let decoded = attempt.decoded.take();
        let of_whole = |response: &Response<Body>, prompt: &dyn Fn() -> u32| match &decoded {
            Some(plain) => Usage::of_body(policy, &plain.headers, &plain.body, prompt),
            None => Usage::of_body(policy, response.headers(), response.body().in_hand(), prompt),
        };
        let usage = match &mut attempt.result {
            _ if attempt.injected => Usage::NONE,
            Err(_) if attempt.verdict.processed => return self.count_unanswered(policy),
            Ok(response) if has_succeeded => {
                if let Body::Streaming(_) = response.body() {
                    let reader = UsageReader::for_body(response.headers());
                    return self.leave_to(response.body_mut(), reader, policy);
                }
                of_whole(response, &prompt)
            }
            // A refusal inside a 2xx may be billed, and then says so.
            Ok(response) if response.status().is_success() => {
                let usage = of_whole(response, &|| 0);
                if usage.is_exact { usage } else { Usage::NONE }
            }
            _ => Usage::NONE,
        };
        self.count(policy, &usage, has_succeeded);
    }

    fn leave_to(&mut self, body: &mut Body, mut reader: UsageReader, policy: &Arc<UsagePolicy>) {
        let Body::Streaming(flow) = body else { return };
        if flow.events().is_none() {
            reader.push_body(flow.held());
        }
        let has_input = flow.events().is_some_and(|events| events.has_reported_input());
        flow.count_usage(self.streamed(reader, has_input, policy));
    }

    /// For a success whose body someone else reads. `None` if the route spends no tokens.
    pub fn into_streamed(mut self, reader: UsageReader, has_input: bool) -> Option<StreamedUsage> {
        self.policy.take().map(|policy| self.streamed(reader, has_input, policy))
    }

    fn streamed(
        &mut self,
        reader: UsageReader,
        has_input: bool,
        policy: &Arc<UsagePolicy>,
    ) -> StreamedUsage {
        StreamedUsage {
            reader,
            policy: Arc::clone(policy),
            prompt: if has_input { 0 } else { self.call.view().prompt_tokens() },
            series: self.series(policy, true).into_owned(),
            charges: std::mem::take(&mut self.charges),
        }
    }

    fn count_unanswered(&self, policy: &UsagePolicy) {
        let usage = UsageReader::default().finish(policy, || self.call.view().prompt_tokens());
        self.count(policy, &usage, false);
    }

    fn count(&self, policy: &UsagePolicy, usage: &Usage, has_succeeded: bool) {
        if usage.total() > 0 {
            self.series(policy, has_succeeded).add(usage);
        }
        self.charges.correct(usage);
    }

    fn series(&self, policy: &UsagePolicy, has_succeeded: bool) -> Cow<'c, Arc<TokenSeries>> {
        let tokens = &self.call.route.state.tokens;
        let make = || Cow::Owned(tokens.series(&labels(policy, &self.call.view()), has_succeeded));
        self.known_series.map_or_else(make, Cow::Borrowed)
    }
}

/// Asked on admission, when `view` has already found the model.
pub(super) fn known_series(route: &LiveRoute, view: &RequestView) -> Option<Arc<TokenSeries>> {
    route.state.tokens.known(&labels(route.policy.spends_tokens()?, view))
}

fn labels<'l, 'v: 'l>(policy: &'l UsagePolicy, view: &RequestView<'v>) -> TokenLabels<'l> {
    let mut labels = TokenLabels::new();
    labels.push(("model", view.billed_model()));
    policy.by.iter().for_each(|(name, part)| labels.push((name, view.get(part))));
    labels
}

impl Drop for PendingUsage<'_> {
    fn drop(&mut self) {
        if let Some(policy) = self.policy {
            self.count_unanswered(policy);
        }
    }
}

impl StreamedUsage {
    pub fn finish(self, of_events: Option<UsageReader>) {
        let usage = of_events.unwrap_or(self.reader).finish(&self.policy, || self.prompt);
        self.series.add(&usage);
        self.charges.correct(&usage);
    }
}

impl Charges {
    fn correct(&self, usage: &Usage) {
        self.0.iter().flatten().for_each(|charge| charge.correct(usage));
    }
}
