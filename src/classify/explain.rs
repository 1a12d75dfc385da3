//! What would become of one exchange. `check`, `explain` and the tests all ask here, and this
//! asks what the proxy asks.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    EventScanner, RequestView, ResponseView, Verdict, is_event_stream, needs_body,
    verdict::{Judgement, judge_answer},
};
use crate::policy::{Canned, Class, Effect, ExampleRequest, Route, Rule, Upstream};

/// A longer wait goes back to the caller, whatever its deadline.
const MAX_WAIT: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug)]
pub struct Explanation {
    pub route: Arc<Route>,
    pub effect: Effect,
    pub class: Class,
    pub rule: Option<Arc<Rule>>,
    /// Whether another attempt is useful and safe, the caller's deadline aside.
    pub resend: bool,
    /// The wait that the answer itself asks for.
    pub wait: Option<Duration>,
    /// The provider may have acted.
    pub processed: bool,
}

pub fn explain(upstream: &Upstream, request: &ExampleRequest, response: &Canned) -> Explanation {
    let route = &upstream.routes[upstream.route_index(&request.method, request.path.path())];
    let Canned { status, headers, body } = response;
    let Judgement { verdict, hint } = if status.is_success() && is_event_stream(headers) {
        judge_stream(route, response)
    } else {
        let body: &[u8] = if needs_body(route, *status) { body } else { &[] };
        judge_answer(route, &ResponseView { status: *status, headers, body }, &SystemTime::now)
    };
    let ExampleRequest { method, path, headers, body } = request;
    let effect = RequestView::new(route, method, path, headers, Some(body)).effect();
    Explanation {
        route: Arc::clone(route),
        effect,
        resend: verdict.may_resend(route, effect)
            && verdict.wait.is_none_or(|wait| wait <= MAX_WAIT),
        class: verdict.class,
        rule: verdict.rule,
        wait: hint,
        processed: verdict.processed,
    }
}

fn judge_stream(route: &Arc<Route>, response: &Canned) -> Judgement {
    let mut scanner = EventScanner::new(Arc::clone(route), &response.headers);
    scanner.push(response.body.clone());
    let (complete, retryable) = (scanner.is_complete(), !scanner.has_event());
    scanner.take_rest();
    match scanner.into_failure() {
        Some(failure) => failure,
        None if complete => Judgement::SUCCESS,
        None => {
            let success = Judgement::SUCCESS.verdict;
            let verdict = Verdict { class: Class::Transient, retryable, ..success };
            Judgement { verdict, hint: None }
        }
    }
}
