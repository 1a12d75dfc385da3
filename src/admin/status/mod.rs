//! `/api/status`: how each upstream is, read from the live state.

pub(super) mod advice;
mod diagnosis;
mod model;

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use axum::{Extension, extract::State, response::Response};
pub use model::*;
use parking_lot::Mutex;
use strum::VariantArray;
use tokio::time::Instant;

use super::{
    ApiError,
    history::{self, History, Tally},
    json_off_thread,
};
use crate::{
    guard::Learned,
    policy::{Class, Mode},
    proxy::{LiveUpstream, UpstreamState},
    server::{BoundAddresses, Server},
    store::Backlog,
    telemetry::recent::{AttemptFailure, Failure, RECENT},
};

const STEPS_IN_A_MINUTE: u64 = 60 / history::STEP.as_secs();

/// By upstream, route and rule: the latest such error, and how often each model met it about then.
type LastSeen<'f> = HashMap<[&'f str; 3], (&'f AttemptFailure, HashMap<&'f str, u64>)>;

/// What is read once for all upstreams.
struct Sources<'a> {
    now: Instant,
    history: &'a History,
    last_seen: LastSeen<'a>,
    remembered: HashMap<Arc<str>, usize>,
    backlogs: HashMap<String, Backlog>,
    unknown: HashMap<String, u64>,
    addresses: &'a BoundAddresses,
}

pub async fn show(
    State(server): State<Arc<Server>>,
    Extension(history): Extension<Arc<Mutex<History>>>,
) -> Result<Response, ApiError> {
    json_off_thread(move || gather(&server, &mut history.lock())).await
}

fn gather(server: &Server, history: &mut History) -> Status {
    let (proxy, now, failures) = (&server.proxy, Instant::now(), RECENT.newest_first());
    let snapshot = proxy.snapshot();
    history.catch_up(&snapshot);
    let backlogs = server.durable.queue.stats().backlog.into_iter();
    let sources = Sources {
        now,
        history,
        last_seen: last_seen(&failures),
        remembered: proxy.negative_cache.counts(now),
        backlogs: backlogs.map(|backlog| (backlog.upstream.clone(), backlog)).collect(),
        unknown: server.durable.count_unknown(),
        addresses: &server.addresses,
    };
    let mut upstreams = Vec::from_iter(snapshot.upstreams().map(|it| sources.upstream(it)));
    // In whole tenths, so that upstreams in like trouble do not keep changing places.
    let tenths_failed = |it: &UpstreamStatus| (it.facts.traffic.failed_share() * 10.0) as u8;
    upstreams.sort_by_key(|it| (it.health, Reverse(tenths_failed(it))));

    let reload = server.reload.lock().clone();
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        started_at: server.started.try_into().unwrap_or_default(),
        draining: proxy.workload.is_draining(),
        policy: PolicyStatus {
            reloaded_at: reload.applied_at.and_then(|at| at.try_into().ok()),
            problems: reload.problems,
            needs_restart: reload.needs_restart.into_iter().map(Into::into).collect(),
        },
        store_up: server.durable.store.is_up(),
        upstreams,
    }
}

fn last_seen(newest_first: &[Arc<Failure>]) -> LastSeen<'_> {
    let mut seen = LastSeen::new();
    for failure in newest_first {
        for attempt in failure.failed_attempts.iter().rev() {
            let kind = [&*failure.upstream, &failure.route, &attempt.rule];
            let (latest, models) = seen.entry(kind).or_insert_with(|| (attempt, HashMap::new()));
            if let Some(model) = &failure.model
                && latest.at.duration_since(attempt.at).as_secs() < 60
            {
                *models.entry(model).or_default() += 1;
            }
        }
    }
    seen
}

impl Sources<'_> {
    fn upstream(&self, LiveUpstream { policy, state, .. }: &LiveUpstream) -> UpstreamStatus {
        let name = &*policy.name;
        let whole = self.history.tally(name, 0..=history::STEPS);
        let age = self.history.quiet_for(name).filter(|&age| age > STEPS_IN_A_MINUTE).unwrap_or(0);
        let fresh = &self.history.tally(name, age..=age + STEPS_IN_A_MINUTE);
        let backlog = self.backlogs.get(name);
        let facts = Facts {
            mode: policy.mode(),
            switch: state.switch.get(),
            breaker: state.breaker_state(self.now),
            tripped: tripped(state, self.now).into(),
            paused_scopes: state.paused_scopes(self.now) as u64,
            throttles: throttles(state, self.now).into(),
            learned_concurrency: state.overload_limit(self.now),
            traffic: traffic(fresh, age / STEPS_IN_A_MINUTE),
            errors: self.errors(name, &whole, fresh).into(),
            tokens: tokens(state).into(),
            in_flight: state.in_flight.get() as u64,
            waiting: state.waiting.get() as u64,
            remembered: self.remembered.get(name).map_or(0, |&count| count as u64),
            queued: backlog.map_or(0, |backlog| backlog.depth),
            dead_letters: backlog.map_or(0, |backlog| backlog.dead),
            unknown_outcomes: self.unknown.get(name).copied().unwrap_or(0),
            slow_after_ms: policy.slow_after.map(|limit| limit.as_millis() as u64),
            injects_faults: policy
                .routes
                .iter()
                .any(|it| it.inject.is_some() && it.mode == Mode::Enforce),
        };
        let health = diagnosis::health(&facts);
        UpstreamStatus {
            name: name.into(),
            provider: policy.provider.clone(),
            base_url: self.addresses.base_url(policy),
            health,
            why: diagnosis::why(&facts, health),
            doing: diagnosis::doing(&facts),
            advice: Vec::from_iter(advice::hedging(policy, state, self.now)),
            facts,
        }
    }

    /// Critical errors and fresh failures come first, so that common refusals crowd none out.
    fn errors(&self, upstream: &str, whole: &Tally, fresh: &Tally) -> Vec<TopError> {
        let mut errors = Vec::from_iter(whole.errors.iter().map(|(kind, &count)| {
            let last = self.last_seen.get(&[upstream, &kind.route, &kind.rule]);
            let mut models = Vec::from_iter(last.iter().flat_map(|(_, models)| models));
            models.sort_by_key(|&(model, count)| (Reverse(count), model));
            let last = last.map(|(attempt, _)| attempt);
            TopError {
                route: kind.route.clone(),
                class: kind.class,
                rule: kind.rule.clone(),
                count,
                fresh: fresh.errors.get(kind).copied().unwrap_or(0),
                status: last.and_then(|attempt| attempt.status),
                cause: last.and_then(|attempt| attempt.cause.clone()),
                models: Vec::from_iter(models.iter().map(|(model, _)| model.to_string())).into(),
            }
        }));
        errors.sort_by_cached_key(|error| {
            let weight = [error.class == Class::Critical, error.class.is_failure()];
            let weight = weight.map(|counts| counts && error.fresh > 0);
            (Reverse((weight, error.count)), error.route.clone(), error.rule.clone())
        });
        errors
    }
}

fn tripped(state: &UpstreamState, now: Instant) -> Vec<Tripped> {
    let mut tripped = Vec::from_iter(state.breakers.iter().filter_map(|scope| {
        let breaker = scope.breaker.lock();
        let (reason, next_probe) = breaker.trouble(now)?;
        Some(Tripped {
            label: scope.label.clone(),
            state: breaker.state(now),
            reason: reason.to_string(),
            probe_in_ms: (next_probe - now).as_millis() as u64,
        })
    }));
    tripped.sort_by(|a, b| (b.state, &a.label).cmp(&(a.state, &b.label)));
    tripped
}

fn throttles(state: &UpstreamState, now: Instant) -> Vec<Throttle> {
    let pacers =
        state.pacers.iter().map(|gate| gate.read(|it| (it.paused_until(now), it.learned(now))));
    let pauses = state.narrow_pauses.ends(now).map(|until| (Some(until), Learned::default()));
    let held = pacers.chain(pauses).filter(|it| *it != (None, Learned::default()));
    let mut throttles = Vec::from_iter(held.map(|(until, learned)| Throttle {
        paused_for_ms: until.map(|until| (until - now).as_millis() as u64),
        requests_per_second: learned.requests_per_second,
        tokens_per_second: learned.tokens_per_second,
        concurrency: learned.concurrency,
    }));
    throttles.sort_by_key(|throttle| Reverse(throttle.paused_for_ms));
    throttles
}

fn tokens(state: &UpstreamState) -> Vec<ModelTokens> {
    let models = state.tokens.by_model().into_iter();
    let mut tokens = Vec::from_iter(models.map(|(model, by_kind)| ModelTokens { model, by_kind }));
    tokens.sort_by_key(|it| Reverse(it.by_kind.values().sum::<u64>()));
    tokens
}

fn traffic(tally: &Tally, minutes_ago: u64) -> Traffic {
    Traffic {
        minutes_ago,
        calls: tally.all_calls(),
        failed: tally.failed_calls(),
        died: tally.queue_dead,
        by_class: Class::VARIANTS.iter().map(|&class| (class, tally.calls(class))).collect(),
        attempts: tally.attempts,
        failed_attempts: tally.failed_attempts(),
        cancelled: tally.cancelled,
        hedges: tally.hedges,
        hedges_won: tally.hedges_won,
        shielded: tally.shielded.clone(),
        fallbacks: tally.fallbacks.clone(),
        retries_stopped: tally.stops.clone(),
        p50_ms: tally.latency_ms(0.5),
        p99_ms: tally.latency_ms(0.99),
        first_token_p50_ms: tally.first_token_ms(0.5),
        first_token_p99_ms: tally.first_token_ms(0.99),
    }
}
