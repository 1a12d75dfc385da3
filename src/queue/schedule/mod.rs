//! What becomes of a job. No clock and no I/O.

use std::time::Duration;

use super::Routed;
use crate::{
    guard::backoff,
    policy::{self, Class, Effect, Handler, Retry, Route},
    store::{
        Death, DeathReason, FencingToken, Hash, Job, JobHead, JobId, JobProgress, JobState, Round,
        StoredRequest, StoredResponse, Time,
    },
};

const HOUR: Duration = Duration::from_secs(3600);
const KEEP_DONE: Duration = Duration::from_secs(24 * 3600);
const KEEP_DEAD: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_HISTORY: usize = 50;

/// For a replayed dead letter whose route has no `queue` block, or no longer exists.
const UNCONFIGURED: policy::Queue = policy::Queue {
    expires_after: HOUR,
    rounds: 20,
    base_delay: Duration::from_secs(5),
    max_delay: Duration::from_secs(300),
};

/// How one round ended.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub round: Round,
    /// The failure may pass. Says nothing of whether sending again is safe.
    pub may_pass: bool,
    /// The provider's or seawall's word on when to come back.
    pub wait: Option<Duration>,
    pub answer: Option<StoredResponse>,
}

impl Delivery {
    /// A round that ended in one of seawall's own errors before anything was sent.
    pub fn turned_back(error: &str, now: Time) -> Self {
        let round = own_round(error, 0, false, now);
        Self { round, may_pass: true, wait: None, answer: None }
    }
}

/// What the policy says about one job.
pub struct Terms {
    queue: policy::Queue,
    has_effect: bool,
    /// For how long a send that may have had an effect can be repeated.
    repeatable_for: Duration,
    keep_done: Duration,
}

impl Terms {
    pub fn of(routed: Option<Routed>) -> Self {
        let Some(Routed { route, method, .. }) = routed else {
            return Self {
                queue: UNCONFIGURED,
                has_effect: true,
                repeatable_for: Duration::ZERO,
                keep_done: KEEP_DONE,
            };
        };
        // A repeat of the enqueue leads to this job, so the job must outlast the key.
        let keyed = route.idempotency.as_ref().map_or(KEEP_DONE, |it| it.ttl.max(HOUR));
        let repeatable_for = match &route.idempotency {
            _ if route.effect_of(&method) != Effect::Write => Duration::MAX,
            _ if route.retry.risk_duplicates => Duration::MAX,
            // Only for as long as the provider remembers the key.
            Some(keys) if keys.handled_by == Handler::Upstream => keys.ttl,
            _ => Duration::ZERO,
        };
        Self {
            queue: route.queue.as_deref().cloned().unwrap_or(UNCONFIGURED),
            has_effect: route.effect_of(&method) != Effect::None,
            repeatable_for,
            keep_done: route.dedupe.as_ref().map_or(keyed, |it| it.window.max(keyed)),
        }
    }

    fn risks_duplicate(&self, job: &Job, now: Time) -> bool {
        job.progress.unknown && now.since(job.head.queued_at) >= self.repeatable_for
    }
}

/// A job that is due at once.
pub fn accepted(
    upstream: &str,
    route: &Route,
    request: StoredRequest,
    caller: Hash,
    correlation_id: String,
    now: Time,
) -> Job {
    let lifetime = route.queue.as_deref().unwrap_or(&UNCONFIGURED).expires_after;
    let head = JobHead {
        id: JobId::new(now),
        upstream: upstream.to_owned(),
        route: route.name.to_string(),
        state: JobState::Queued,
        queued_at: now,
        at: now,
        keep_until: None,
        death: None,
    };
    let progress = JobProgress {
        caller,
        correlation_id,
        address: None,
        expires: now.plus(lifetime),
        rounds: 0,
        unknown: false,
        sending: false,
        key: None,
        holds_key: None,
        history: Vec::new(),
        answer: None,
    };
    Job { head, ticket: FencingToken::random(), progress, request: Some(request) }
}

/// Makes a dead letter of an ordinary call, whose one round has failed.
pub fn failed(job: &mut Job, delivery: Delivery, now: Time) {
    let reason = if delivery.may_pass { DeathReason::Exhausted } else { DeathReason::Refused };
    note(&mut job.progress, delivery.round, delivery.answer);
    die(job, reason, now);
}

/// Whether a job that was just taken may be sent. If not, it is now dead.
pub fn before_round(job: &mut Job, terms: &Terms, now: Time) -> bool {
    if job.progress.sending {
        note(&mut job.progress, own_round("interrupted", 1, terms.has_effect, now), None);
    }
    if terms.risks_duplicate(job, now) {
        die(job, DeathReason::OutcomeUnknown, now);
    } else if now >= job.progress.expires {
        die(job, DeathReason::Expired, now);
    } else if job.progress.rounds >= terms.queue.rounds {
        die(job, DeathReason::Exhausted, now);
    }
    job.head.state != JobState::Dead
}

/// `chance` is uniform in `0..1`.
pub fn after_round(job: &mut Job, delivery: Delivery, terms: &Terms, now: Time, chance: f64) {
    let Delivery { round, may_pass, wait, answer } = delivery;
    let (class, sent) = (round.class, round.attempts > 0);
    note(&mut job.progress, round, answer);
    if class == Class::Success {
        end(&mut job.head, JobState::Done, terms.keep_done, now);
    } else if !may_pass || terms.risks_duplicate(job, now) {
        die(job, DeathReason::Refused, now);
    } else if job.progress.rounds >= terms.queue.rounds {
        die(job, DeathReason::Exhausted, now);
    } else {
        // A round that never reached the provider is no reason to wait longer.
        let step = if sent { job.progress.rounds } else { 1 };
        let delay = backoff(&doubling(&terms.queue), step, chance).max(wait.unwrap_or_default());
        job.head.state = JobState::Queued;
        job.head.at = now.plus(delay).min(job.progress.expires);
    }
}

/// Queues a dead letter afresh, for as long as it first had. Its history stays.
pub fn revive(job: &mut Job, due: Time) {
    let Job { head, progress, .. } = job;
    progress.expires = due.plus(progress.expires.since(head.queued_at));
    (progress.rounds, progress.unknown, progress.answer) = (0, false, None);
    (head.state, head.queued_at, head.at) = (JobState::Queued, due, due);
    (head.keep_until, head.death) = (None, None);
}

pub fn damaged(head: &mut JobHead, now: Time) {
    head.death =
        Some(Death { reason: DeathReason::OutcomeUnknown, class: Class::Critical, rule: None });
    end(head, JobState::Dead, KEEP_DEAD, now);
}

fn own_round(error: &str, attempts: u32, unknown: bool, at: Time) -> Round {
    let (class, error) = (Class::Transient, Some(error.to_owned()));
    Round { at, attempts, class, rule: None, status: None, error, unknown }
}

fn note(progress: &mut JobProgress, round: Round, answer: Option<StoredResponse>) {
    let definite = matches!(round.class, Class::Success | Class::Business);
    progress.unknown = round.unknown || (progress.unknown && !definite);
    progress.rounds = progress.rounds.saturating_add((round.attempts > 0).into());
    progress.sending = false;
    progress.answer = answer.or(progress.answer.take());

    let history = &mut progress.history;
    history.pop_if(|last| round.attempts == 0 && *last == Round { at: last.at, ..round.clone() });
    if history.len() >= MAX_HISTORY {
        history.remove(1);
    }
    history.push(round);
}

fn die(job: &mut Job, reason: DeathReason, now: Time) {
    let JobProgress { history, unknown, .. } = &job.progress;
    // What the provider said explains more than seawall's later refusals to ask again.
    let told = history.iter().rfind(|round| round.attempts > 0 || round.status.is_some());
    let last =
        if reason == DeathReason::Refused { history.last() } else { told.or(history.last()) };
    job.head.death = Some(Death {
        reason: if *unknown { DeathReason::OutcomeUnknown } else { reason },
        class: last.map_or(Class::Transient, |round| round.class),
        rule: last.and_then(|round| round.rule.clone()),
    });
    end(&mut job.head, JobState::Dead, KEEP_DEAD, now);
}

fn end(head: &mut JobHead, state: JobState, keep: Duration, now: Time) {
    (head.state, head.at, head.keep_until) = (state, now, Some(now.plus(keep)));
}

fn doubling(queue: &policy::Queue) -> Retry {
    Retry {
        attempts: queue.rounds,
        base_delay: queue.base_delay,
        multiplier: 2.0,
        max_delay: queue.max_delay,
        jitter: 0.25,
        budget: None,
        risk_duplicates: false,
    }
}

#[cfg(test)]
mod tests;
