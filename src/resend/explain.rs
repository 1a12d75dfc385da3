//! What the proxy would do after one exchange, for `seawall check` and `seawall explain`.

use std::{sync::Arc, time::Duration};

use http::HeaderValue;

use super::{CallClock, Destination, Obstacle, SendHistory, provider_keys, retry, time_to_start};
use crate::{
    classify::{self, Judgement, RequestView},
    policy::{Canned, Class, Effect, ExampleRequest, Route, Rule, Upstream},
};

#[derive(Clone, Debug)]
pub struct Explanation {
    pub route: Arc<Route>,
    pub effect: Effect,
    pub class: Class,
    pub rule: Option<Arc<Rule>>,
    /// Whether a live call that got this answer at once, to its first send, would go again.
    pub resend: Result<(), Obstacle>,
    /// The wait that the answer itself asks for.
    pub wait: Option<Duration>,
    /// The provider may have acted.
    pub processed: bool,
}

impl Explanation {
    /// Whether an example's `resend` holds. When only time or the count of attempts is in the way,
    /// both values do: a live call is not sent again, and a queued one is.
    pub fn agrees_with(&self, resend: bool) -> bool {
        matches!(self.resend, Err(Obstacle::Attempts | Obstacle::Wait))
            || self.resend.is_ok() == resend
    }
}

pub fn explain(upstream: &Upstream, request: &ExampleRequest, response: &Canned) -> Explanation {
    let ExampleRequest { method, path, headers, body } = request;
    let route = &upstream.routes[upstream.route_index(method, path.path())];
    let Judgement { verdict, hint } = classify::judge_whole(route, response);
    let effect = RequestView::new(route, method, path, headers, Some(body)).effect();

    let mut headers = headers.clone();
    if let Some(keys) = provider_keys(route) {
        headers.insert(&keys.header, HeaderValue::from_static("as the proxy adds one"));
    }
    let address = route.target.authority.as_str();
    let to = Destination { upstream: &upstream.name, address, route, effect, headers: &headers };
    let time_left = time_to_start(route, effect, route.timeout.total);
    let clock = CallClock {
        sends: 1,
        age: Duration::ZERO,
        time_left,
        is_paced: false,
        has_soft_limit: false,
    };
    let backoff = route.retry.base_delay.min(route.retry.max_delay);
    Explanation {
        route: Arc::clone(route),
        effect,
        resend: retry(&SendHistory::default(), &to, &verdict, backoff, clock).map(drop),
        class: verdict.class,
        rule: verdict.rule,
        wait: hint,
        processed: verdict.processed,
    }
}
