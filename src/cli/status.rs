//! `seawall status`

use serde_json::Value;

use super::client::{AdminArgs, keep_upstream, plain_lines, section, table};
use crate::{
    admin::status::{Facts, Health, Status, Throttle, TopError, UpstreamStatus},
    policy::UpstreamMode,
    proxy::Switch,
    util::words::{counted, grouped, latency, percent, span},
};

#[derive(clap::Args)]
pub(super) struct StatusArgs {
    /// Show this one in full, even if it is well
    upstream: Option<String>,
    #[command(flatten)]
    admin: AdminArgs,
}

pub(super) fn run(args: &StatusArgs) -> anyhow::Result<()> {
    let mut status: Value = args.admin.connect()?.get("/api/status")?;
    keep_upstream(&mut status, args.upstream.as_deref())?;
    args.admin.print(status, |status| describe(&status, args.upstream.is_some()))
}

fn describe(status: &Status, in_full: bool) -> String {
    let mut lines = warnings(status);
    let header = ["UPSTREAM", "HEALTH", "BREAKER", "CALLS/MIN", "FAILED", "P99", "WAITING", "DEAD"];
    lines.extend(table(header, status.upstreams.iter().map(row)).lines().map(String::from));
    for upstream in &status.upstreams {
        if in_full || upstream.health < Health::Healthy {
            lines.extend(details(upstream));
        }
    }
    plain_lines(&lines)
}

fn warnings(status: &Status) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(problems) = &status.policy.problems {
        lines.push("The edited policy was refused, and the old one still serves:".into());
        lines.extend(problems.lines().map(|line| format!("  {line}")));
    }
    if let keys @ [_, ..] = &status.policy.needs_restart[..] {
        lines.push(format!("These changes wait for a restart: {}.", keys.join(", ")));
    }
    if status.store_up == Some(false) {
        lines.push("The store is down or full, so keyed and queued calls are refused.".into());
    }
    if let unknown @ 1.. = status.upstreams.iter().map(|it| it.facts.unknown_outcomes).sum() {
        let writes = counted(unknown, "write");
        lines.push(format!("{writes} may or may not have happened: see `seawall unknown list`."));
    }
    if status.draining {
        lines.push("seawall is shutting down.".into());
    }
    if !lines.is_empty() {
        lines.push(String::new());
    }
    lines
}

/// To follow an upstream's name or state.
pub(super) fn mode_note(mode: UpstreamMode) -> &'static str {
    match mode {
        UpstreamMode::Enforce => "",
        UpstreamMode::Observe => " (observed)",
        UpstreamMode::Mixed => " (partly observed)",
    }
}

fn row(UpstreamStatus { name, health, facts, .. }: &UpstreamStatus) -> [String; 8] {
    let traffic = &facts.traffic;
    let by_hand = if facts.switch == Switch::Auto { "" } else { " (by hand)" };
    let none = || "-".to_owned();
    [
        name.clone(),
        format!("{health}{}", mode_note(facts.mode)),
        format!("{}{by_hand}", <&str>::from(facts.breaker)),
        grouped(if traffic.minutes_ago == 0 { traffic.calls } else { 0 }),
        if traffic.calls > 0 { percent(traffic.failed_share()) } else { none() },
        traffic.p99_ms.map_or_else(none, latency),
        grouped(facts.waiting + facts.queued),
        grouped(facts.dead_letters),
    ]
}

fn details(upstream: &UpstreamStatus) -> Vec<String> {
    let Facts { tripped, throttles, errors, remembered, .. } = &upstream.facts;
    let mut lines = vec![String::new(), format!("{} is {}", upstream.name, upstream.health)];
    let mut section = |title, entries| lines.extend(section(title, entries));
    section("why", upstream.why.clone());
    section("seawall", upstream.doing.clone());
    section("advice", upstream.advice.clone());
    // A single breaker is already described under "seawall".
    let breakers = tripped.first.iter().filter(|_| tripped.total > 1).map(|breaker| {
        format!("{} {}: {}", <&str>::from(breaker.state), breaker.label, breaker.reason)
    });
    section("breakers", breakers.collect());
    section("limits", throttles.first.iter().map(limits).collect());
    let errors = errors.first.iter().take(5).map(|error| {
        let TopError { rule, class, route, models, .. } = error;
        let models = models.first.iter().map(|model| format!(", {model}")).collect::<String>();
        format!("{} × {rule} ({class}) on {route}{models}", grouped(error.count))
    });
    section("errors", errors.collect());
    let memory = (*remembered > 0).then(|| counted(*remembered, "remembered refusal"));
    section("memory", memory.into_iter().collect());
    lines
}

fn limits(throttle: &Throttle) -> String {
    let parts = [
        throttle.paused_for_ms.map(|ms| format!("paused for {}", span(ms as f64))),
        throttle.requests_per_second.map(|rate| format!("{rate:.1} requests/s")),
        throttle.tokens_per_second.map(|rate| format!("{rate:.0} tokens/s")),
        throttle.concurrency.map(|calls| format!("{calls} at once")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}
