//! `/metrics`: the counters, and gauges read from the live state.

use std::{collections::BTreeSet, sync::Arc, time::UNIX_EPOCH};

use axum::{extract::State, response::IntoResponse};
use http::header::CONTENT_TYPE;
use strum::VariantArray;
use tokio::time::Instant;

use super::{ApiError, off_thread};
use crate::{
    guard::BreakerState, policy::UpstreamMode, proxy::LiveUpstream, server::Server,
    telemetry::Scrape, util::memory,
};

pub async fn scrape(State(server): State<Arc<Server>>) -> Result<impl IntoResponse, ApiError> {
    let text = off_thread(move || gather(&server).into_text()).await?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text.map_err(|_| ApiError::internal())?))
}

fn gather(server: &Server) -> Scrape {
    let mut scrape = Scrape::default();
    let started = server.started.duration_since(UNIX_EPOCH).unwrap_or_default();
    let reload_ok = server.reload.lock().problems.is_none();
    for (name, help, value) in [
        ("process_start_time_seconds", "When seawall started.", started.as_secs_f64()),
        ("seawall_policy_reload_ok", "0 while the policy's files are refused.", reload_ok.into()),
        ("seawall_connections", "Callers' open connections.", server.connections() as f64),
        (
            "seawall_buffered_bytes",
            "Requests kept for resending.",
            server.proxy.buffered_bytes() as f64,
        ),
    ] {
        scrape.gauge(name, help, &[], value);
    }
    let limit = server.proxy.snapshot().policy.limits.memory;
    for (name, help, bytes) in [
        ("process_resident_memory_bytes", "Resident memory.", memory::resident()),
        ("seawall_memory_limit_bytes", "The setting limits.memory, unless it is off.", limit),
    ] {
        bytes.into_iter().for_each(|bytes| scrape.gauge(name, help, &[], bytes as f64));
    }
    if let Some(fleet) = &server.fleet {
        let help = "1 while limits and news are being shared through Redis.";
        scrape.gauge("seawall_fleet_up", help, &[], fleet.is_up().into());
        let help = "Replicas that share this Redis, as last counted.";
        scrape.gauge("seawall_fleet_replicas", help, &[], fleet.replicas().into());
    }
    crate::telemetry::unrouted::add_to(&mut scrape);
    super::dlq::add_gauges(&mut scrape, server);
    super::unknown::add_gauges(&mut scrape, server);
    server.proxy.snapshot().upstreams().for_each(|upstream| add_upstream(&mut scrape, upstream));
    scrape
}

fn add_upstream(scrape: &mut Scrape, LiveUpstream { policy, state, .. }: &LiveUpstream) {
    state.metrics.collect().for_each(|family| scrape.add(family));
    state.tokens.add_to(scrape, &policy.name);
    state.savings.add_to(scrape, &policy.name, policy.mode() != UpstreamMode::Enforce);
    let (now, upstream) = (Instant::now(), ("upstream", &*policy.name));

    let current = state.breaker_state(now);
    for &position in BreakerState::VARIANTS {
        let (help, labels) =
            ("1 for the state of the worst breaker.", [upstream, ("state", position.into())]);
        scrape.gauge("seawall_breaker_state", help, &labels, (position == current).into());
    }
    for (name, help, value) in [
        ("seawall_paused", "Scopes that a throttle has paused.", state.paused_scopes(now)),
        ("seawall_waiting", "Calls waiting in line or for a retry.", state.waiting.get()),
        ("seawall_in_flight", "Calls at the provider.", state.in_flight.get()),
        (
            "seawall_learned_concurrency",
            "Calls that may go at once while the provider is overloaded, and else 0.",
            state.overload_limit(now).unwrap_or(0) as usize,
        ),
    ] {
        scrape.gauge(name, help, &[upstream], value as f64);
    }
    for (rule, count) in state.critical_errors.sweep(now) {
        let (help, labels) =
            ("Critical errors that no success has followed.", [upstream, ("rule", &rule)]);
        scrape.gauge("seawall_critical_errors", help, &labels, count as f64);
    }

    let provider = ("provider", policy.provider.as_deref().unwrap_or_default());
    let page = ("page", if policy.page { "true" } else { "false" });
    scrape.gauge(
        "seawall_upstream_info",
        "An upstream's settings.",
        &[upstream, provider, page],
        1.0,
    );
    let members = policy.routes.iter().flat_map(|route| &route.pool).flat_map(|it| &it.members);
    for member in BTreeSet::from_iter(members.map(|it| &*it.relay.upstream)) {
        let labels = [("upstream", member), ("pool", &policy.name)];
        scrape.gauge("seawall_pool_member_info", "A pool's members.", &labels, 1.0);
    }
    if let Some(slow) = policy.slow_after {
        let help = "The p99 latency above which someone is paged.";
        scrape.gauge("seawall_slow_after_seconds", help, &[upstream], slow.as_secs_f64());
    }
}
