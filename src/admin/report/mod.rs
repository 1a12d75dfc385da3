//! `/api/report`: what seawall has done since it started or, when observing, would have.

mod model;
mod suggestions;
mod words;

use std::sync::Arc;

use axum::{extract::State, response::Response};
use indexmap::IndexMap;
use jiff::Timestamp;
pub use model::*;

use super::{ApiError, json_off_thread};
use crate::{
    policy::UpstreamMode,
    proxy::{Code, LiveUpstream, Source, Stop, findings::RouteFindings},
    server::Server,
    telemetry::{Counter, Rescue},
};

pub(super) async fn show(State(server): State<Arc<Server>>) -> Result<Response, ApiError> {
    json_off_thread(move || gather(&server)).await
}

pub fn gather(server: &Server) -> Report {
    Report {
        started_at: server.started.try_into().unwrap_or_default(),
        taken_at: Timestamp::now(),
        upstreams: server.proxy.snapshot().upstreams().map(of_upstream).collect(),
    }
}

fn of_upstream(upstream: &LiveUpstream) -> UpstreamReport {
    let LiveUpstream { policy, state, .. } = upstream;
    let (counters, routes) = (state.metrics.snapshot(), state.findings.by_route());
    let sum = |counter: fn(String) -> Counter, labels: &[&str]| -> u64 {
        labels.iter().filter_map(|&label| counters.get(&counter(label.into()))).sum()
    };
    let shielded = |labels: &[&str]| sum(Counter::Shielded, labels);
    let is_call = |counter: &Counter| matches!(counter, Counter::Calls(_) | Counter::Cancelled);
    let rescued = IndexMap::from_iter(state.savings.rescued());
    let unsafe_to_resend = sum(Counter::Stops, &[Stop::UnsafeToResend.into()]);
    let figures = Figures {
        calls: counters.iter().filter(|(it, _)| is_call(it)).map(|(_, count)| count).sum(),
        did: Did {
            hopeless_spared: shielded(&[Source::Memory.into()]),
            kept_from_failing: shielded(&[Code::CircuitOpen.into()]),
            duplicates_stopped: shielded(&[Source::Replay.into(), Code::OutcomeUnknown.into()]),
            not_resent: unsafe_to_resend.saturating_sub(rescued[&Rescue::Settling]),
            stand_ins: sum(Counter::Fallbacks, &[Source::Stale.into(), Source::Default.into()]),
            refused: shielded(&[Code::RateLimited.into(), Code::Overloaded.into()]),
            rescued,
        },
        would: state.savings.observed().collect(),
        client_retries: state.savings.client_retries(),
        limits: routes.iter().filter_map(|(route, found)| limit(route, found)).collect(),
    };
    let has_only_enforced = figures.calls > 0 && figures.would.values().all(|it| it.calls == 0);
    let mode = match policy.mode() {
        UpstreamMode::Mixed if has_only_enforced => UpstreamMode::Enforce,
        mode => mode,
    };
    UpstreamReport {
        name: policy.name.to_string(),
        mode,
        sections: words::sections(&figures),
        suggestions: suggestions::of(upstream, &routes),
        figures,
    }
}

fn limit(route: &str, found: &RouteFindings) -> Option<Limit> {
    let stated = found.stated_limits.iter().map(|&(limit, unit)| StatedLimit { limit, unit });
    (found.throttled.throttles > 0).then(|| Limit {
        route: route.into(),
        throttles: found.throttled.throttles,
        accepted_per_second: found.throttled.per_second(),
        stated: stated.collect(),
    })
}
