//! What becomes of a job. No clock and no I/O.

use std::time::Duration;

use super::account_holds::AccountHold;
use crate::{
    guard::backoff,
    policy::{self, Canned, Class, Retry, RetryBudget, Route},
    resend::SendHistory,
    store::{
        Death, DeathReason, FencingToken, Hash, Job, JobHead, JobId, JobProgress, JobState,
        Resolution, Round, StoredRequest, StoredResponse, Time,
    },
    telemetry::recent::Stage,
};

const HOUR: Duration = Duration::from_secs(3600);
const KEEP_DONE: Duration = Duration::from_secs(24 * 3600);
const KEEP_DEAD: Duration = Duration::from_secs(30 * 24 * 3600);
const KEEP_UNCONFIRMED: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_HISTORY: usize = 50;
/// The bounds of the wait between two tries of an account that the provider refuses.
const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(30);

/// For a replayed dead letter whose route has no `queue` block, or no longer exists.
const UNCONFIGURED: policy::QueuePolicy = policy::QueuePolicy {
    expires_after: HOUR,
    rounds: 20,
    base_delay: Duration::from_secs(5),
    max_delay: Duration::from_secs(300),
};

/// How one round ended.
#[derive(Clone, Debug)]
pub struct RoundResult {
    pub round: Round,
    /// The failure may pass.
    pub may_pass: bool,
    /// What all the job's sends so far may have done, and whether that allows another.
    pub sends: SendHistory,
    pub may_resend: bool,
    /// The provider's or seawall's word on when to come back.
    pub wait: Option<Duration>,
    pub answer: Option<StoredResponse>,
}

impl RoundResult {
    /// For a job that has never had an effect, and ended in one of seawall's own errors unsent.
    pub fn turned_back(error: &str, now: Time) -> Self {
        let (round, sends) = (own_round(error, 0, false, now), SendHistory::default());
        Self { round, may_pass: true, sends, may_resend: true, wait: None, answer: None }
    }

    /// For a call that came to no result of its own, after a send that may have had an effect.
    pub fn cut_off(sends: SendHistory, error: &str, now: Time) -> Self {
        let sends = if sends.is_unknown() { sends } else { SendHistory::UNKNOWN };
        Self { round: own_round(error, 1, true, now), sends, ..Self::turned_back(error, now) }
    }

    /// For a job that was not sent, since the provider has been refusing its account.
    pub fn held(job: &Job, AccountHold { rule, wait }: AccountHold, now: Time) -> Self {
        let round = Round { class: Class::Critical, rule, ..own_round("held", 0, false, now) };
        let sends = job.progress.sends.clone();
        Self { round, may_pass: false, sends, may_resend: true, wait: Some(wait), answer: None }
    }

    /// For a job whose write was found at the provider.
    pub fn settled(record: Canned, now: Time) -> Self {
        let (class, unsent) = (Class::Success, Self::turned_back("", now));
        let round =
            Round { class, status: Some(record.status.as_u16()), error: None, ..unsent.round };
        Self { round, answer: Some(record.into()), ..unsent }
    }

    /// For a round that seawall broke off. It counts, so that such a job dies in the end.
    pub fn broken_off(job: &Job, error: &str, now: Time) -> Self {
        let sends = job.progress.sends.clone();
        let round = own_round(error, 1, sends.is_unknown(), now);
        Self { round, sends, ..Self::turned_back(error, now) }
    }
}

/// What the policy says about one job.
pub struct QueueTerms {
    queue: policy::QueuePolicy,
    keep_done: Duration,
}

impl QueueTerms {
    pub fn of(route: Option<&Route>) -> Self {
        let Some(route) = route else { return Self { queue: UNCONFIGURED, keep_done: KEEP_DONE } };
        // A repeat of the enqueue leads to this job, so the job must outlast the key.
        let keyed = route.idempotency.as_ref().map_or(KEEP_DONE, |it| it.ttl.max(HOUR));
        Self {
            queue: route.queue.as_deref().cloned().unwrap_or(UNCONFIGURED),
            keep_done: route.dedupe.as_ref().map_or(keyed, |it| it.window.max(keyed)),
        }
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
        doubtful_headers: Vec::new(),
        correlation_id,
        address: None,
        expires: now.plus(lifetime),
        rounds: 0,
        sends: SendHistory::default(),
        sending: false,
        lost_send: None,
        key: None,
        holds_key: None,
        history: Vec::new(),
        answer: None,
        was_live: false,
        key_text: None,
        hold: None,
        resolution: None,
    };
    Job { head, ticket: FencingToken::random(), progress, request: Some(request) }
}

/// Makes a dead letter of an ordinary call, whose one round has failed.
pub fn failed(job: &mut Job, result: RoundResult, now: Time) {
    let reason = if result.may_pass { DeathReason::Exhausted } else { DeathReason::Refused };
    (job.progress.sends, job.progress.was_live) = (result.sends, true);
    note(&mut job.progress, result.round, result.answer);
    die(job, reason, now);
}

/// Makes a record of a call that may have happened, and of which no dead letter is kept.
pub fn unconfirmed(job: &mut Job, result: RoundResult, now: Time) {
    failed(job, result, now);
    job.head.death.iter_mut().for_each(|death| death.reason = DeathReason::Unconfirmed);
    end(&mut job.head, JobState::Dead, KEEP_UNCONFIRMED, now);
}

/// For a job whose outcome was unknown. A dead letter that did not happen may yet be replayed.
pub fn resolved(job: &mut Job, stage: Stage, terms: &QueueTerms, now: Time) {
    job.progress.resolution = Some(Resolution { at: now, stage });
    if stage == Stage::DidNotHappen && job.head.is_dead_letter() {
        job.head.death.iter_mut().for_each(|death| death.reason = DeathReason::DidNotHappen);
    } else {
        (job.head.death, job.progress.answer) = (None, None);
        end(&mut job.head, JobState::Done, terms.keep_done, now);
    }
}

/// For a job that was just taken. If it is still marked, the process that was sending it died.
pub fn note_interruption(job: &mut Job, has_effect: bool, now: Time) {
    let progress = &mut job.progress;
    if progress.sending {
        // The first release marked a job without counting the send.
        if has_effect && !progress.sends.is_unknown() {
            progress.sends = SendHistory::UNKNOWN;
        }
        note(progress, own_round("interrupted", 1, has_effect, now), None);
    }
}

/// Whether the job gets a round. If not, it is now dead.
pub fn before_round(job: &mut Job, terms: &QueueTerms, may_send: bool, now: Time) -> bool {
    if !may_send {
        die(job, DeathReason::OutcomeUnknown, now);
    } else if now >= job.progress.expires {
        die(job, DeathReason::Expired, now);
    } else if job.progress.rounds >= terms.queue.rounds {
        die(job, DeathReason::Exhausted, now);
    }
    job.head.state != JobState::Dead
}

/// For a round whose write is now being looked for.
pub fn lose_reply(job: &mut Job, result: RoundResult) {
    job.progress.sends = result.sends;
    note(&mut job.progress, result.round, result.answer);
}

/// `chance` is uniform in `0..1`.
pub fn after_round(job: &mut Job, result: RoundResult, terms: &QueueTerms, now: Time, chance: f64) {
    let RoundResult { round, may_pass, sends, may_resend, wait, answer } = result;
    job.progress.sends = sends;
    let (class, sent) = (round.class, round.attempts > 0);
    note(&mut job.progress, round, answer);
    if class == Class::Success {
        end(&mut job.head, JobState::Done, terms.keep_done, now);
    } else if class == Class::Critical && may_resend {
        // Someone may mend the account, and nothing is wrong with the call.
        let since = account_faults(job).last().map_or(now, |round| round.at);
        let delay = pause_after(now.since(since)).max(wait.unwrap_or_default());
        requeue(job, delay.mul_f64(1.0 + chance / 4.0), now);
    } else if !may_pass || !may_resend {
        die(job, DeathReason::Refused, now);
    } else if job.progress.rounds >= terms.queue.rounds {
        die(job, DeathReason::Exhausted, now);
    } else {
        // A round that never reached the provider is no reason to wait longer.
        let step = if sent { job.progress.rounds } else { 1 };
        let delay = backoff(&doubling(&terms.queue), step, chance).max(wait.unwrap_or_default());
        requeue(job, delay, now);
    }
}

/// How long to leave an account that has been refused for `lasted`. A short fault is soon seen to
/// be over, and a long one costs few sends.
pub fn pause_after(lasted: Duration) -> Duration {
    (lasted / 4).clamp(MIN_PAUSE, MAX_PAUSE)
}

/// Whether the job's last send met a fault of the account.
pub fn was_refused(job: &Job) -> bool {
    account_faults(job).any(|round| round.attempts > 0)
}

/// The latest rounds, newest first, for as long as they are critical and follow any replay.
fn account_faults(job: &Job) -> impl Iterator<Item = &Round> {
    let rounds = job.progress.history.iter().rev();
    rounds.take_while(|round| round.class == Class::Critical && round.at >= job.head.queued_at)
}

/// For a job that gets no round just now: its account has its share of the places, or seawall stops.
pub fn make_way(job: &mut Job, now: Time) {
    requeue(job, Duration::from_secs(1), now);
}

fn requeue(job: &mut Job, delay: Duration, now: Time) {
    job.head.state = JobState::Queued;
    job.head.at = now.plus(delay).min(job.progress.expires);
}

/// Queues a dead letter afresh, for as long as it first had. Its history stays.
pub fn revive(job: &mut Job, due: Time) {
    let Job { head, progress, .. } = job;
    progress.expires = due.plus(progress.expires.since(head.queued_at));
    (progress.rounds, progress.sends, progress.answer) = (0, SendHistory::default(), None);
    progress.lost_send = None;
    (head.state, head.queued_at, head.at) = (JobState::Queued, due, due);
    (head.keep_until, head.death) = (None, None);
    (progress.was_live, progress.resolution) = (false, None);
}

pub fn damaged(head: &mut JobHead, now: Time) {
    head.death =
        Some(Death { reason: DeathReason::OutcomeUnknown, class: Class::Critical, rule: None });
    end(head, JobState::Dead, KEEP_DEAD, now);
}

fn own_round(error: &str, attempts: u32, unknown: bool, at: Time) -> Round {
    let (class, error) = (Class::Transient, Some(error.to_owned()));
    Round { at, attempts, class, rule: None, status: None, error, unknown, request_id: None }
}

fn note(progress: &mut JobProgress, round: Round, answer: Option<StoredResponse>) {
    let counts = round.attempts > 0 && round.class != Class::Critical;
    progress.rounds = progress.rounds.saturating_add(counts.into());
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
    let JobProgress { history, sends, .. } = &job.progress;
    // What the provider said explains more than seawall's later refusals to ask again.
    let told = history.iter().rfind(|round| {
        round.attempts > 0 || round.status.is_some() || round.class == Class::Critical
    });
    let last =
        if reason == DeathReason::Refused { history.last() } else { told.or(history.last()) };
    job.head.death = Some(Death {
        reason: if sends.is_unknown() { DeathReason::OutcomeUnknown } else { reason },
        class: last.map_or(Class::Transient, |round| round.class),
        rule: last.and_then(|round| round.rule.clone()),
    });
    end(&mut job.head, JobState::Dead, KEEP_DEAD, now);
}

fn end(head: &mut JobHead, state: JobState, keep: Duration, now: Time) {
    (head.state, head.at, head.keep_until) = (state, now, Some(now.plus(keep)));
}

fn doubling(queue: &policy::QueuePolicy) -> Retry {
    Retry {
        attempts: queue.rounds,
        base_delay: queue.base_delay,
        multiplier: 2.0,
        max_delay: queue.max_delay,
        jitter: 0.25,
        budget: RetryBudget::Off,
        risk_duplicates: false,
    }
}

#[cfg(test)]
mod tests;
