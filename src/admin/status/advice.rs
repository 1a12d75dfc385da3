//! Changes of the policy that the traffic speaks for.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    guard::LatencyTail,
    policy::Upstream,
    proxy::UpstreamState,
    util::words::{percent, span},
};

/// Names the route with the most stragglers, of those that are not hedged.
pub fn hedging(policy: &Upstream, state: &UpstreamState, now: Instant) -> Option<String> {
    let is_unhedged =
        |name: &str| policy.routes.iter().any(|it| &*it.name == name && it.hedge.is_none());
    let tails = state.latency_tails(now).filter(|(route, _)| is_unhedged(route));
    let (route, LatencyTail { median, share, beyond }) =
        tails.max_by(|(_, a), (_, b)| a.share.total_cmp(&b.share))?;
    let [median, beyond] = [median, beyond].map(|it: Duration| span(it.as_secs_f64() * 1e3));
    let place = if &*route == "default" { String::new() } else { format!(" on {route}") };
    Some(format!(
        "About {} of some calls{place} take over {beyond}, where half take under {median}. \
         With \"hedge: on\", seawall would send those a second time and use the faster answer.",
        percent(share)
    ))
}
