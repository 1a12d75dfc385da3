//! What must be true of keyed and queued writes, judged by what the callers and providers saw.
//!
//! Each exception is a case that docs/redis.md says cannot be known.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    super::{
        caller::{Plan, Seen},
        promises::{describe_call, describe_sends, ensure},
        provider::Arrival,
    },
    Played,
    script::Event,
    settling,
};
use crate::{
    store::{DeathReason, Job, JobState},
    telemetry::recent::Stage,
};

pub const PATHS: &str = "accepted replayed store_unavailable answered_unknown job_done job_refused \
    job_exhausted job_expired job_outcome_unknown job_unconfirmed job_at_spare resent_under_its_key interrupted \
    taken_over stopped crashed lease_lost repaired done_again replayed_after_rollback doubted";

pub fn check(played: &Played) -> Result<(), String> {
    let arrivals = played.provider.arrivals();
    never_twice(played, &arrivals)?;
    if settling::is_excused(played, &arrivals) {
        return nothing_leaked(played);
    }
    settling::own_records(played, &arrivals)?;
    for (plan, seen, life) in &played.calls {
        (true_answer(played, &arrivals, plan, seen))
            .and_then(|()| not_lost(played, seen, *life))
            .and_then(|()| listed_if_unknown(played, plan, seen))
            .map_err(|broken| format!("copy {}: {broken}", plan.copy))?;
    }
    for job in &played.jobs {
        true_ending(played, &arrivals, job).map_err(|broken| format!("{job:?}: {broken}"))?;
    }
    nothing_leaked(played)
}

impl Played {
    fn has_event(&self, wanted: impl Fn(&Event) -> bool) -> bool {
        self.script.events.iter().any(|(_, event)| wanted(event))
    }

    fn was_cut_off(&self) -> bool {
        self.has_event(|it| matches!(it, Event::CutOff { .. }))
            || self.script.store_faults > Some(0.0)
    }

    /// Some process ended, or lost its lease, with work under way.
    fn had_casualty(&self) -> bool {
        self.lives.iter().any(|it| it.crashed || self.server.has_lapsed(&it.owner()))
    }

    /// The store rolled back, and not every journal was there and whole.
    fn may_have_forgotten(&self) -> bool {
        let is_any_gone = self.lives.iter().any(|it| it.is_stopping);
        !self.rollbacks.is_empty()
            && (is_any_gone || self.script.has_small_journal || self.was_cut_off())
    }

    /// The send came from a replica so new that no other had seen it, and which missed the repair.
    fn is_by_a_stranger(&self, send: &Arrival) -> bool {
        let life = &self.lives[send.life];
        let is_unseen = |(snapshot, rollback): &(Instant, Instant)| {
            let is_new = *rollback < life.began + Duration::from_millis(2200);
            (*snapshot..=*rollback).contains(&send.at)
                && *snapshot <= life.began + Duration::from_secs(self.was_cut_off().into()) * 30
                && (self.was_cut_off() || is_new && life.is_stopping)
        };
        send.life >= self.script.replicas
            && self.script.replicas > 1
            && self.rollbacks.iter().any(is_unseen)
    }

    pub(super) fn plan_of(&self, job: &Job) -> &Plan {
        &self.script.calls[job.progress.correlation_id.parse::<usize>().unwrap()].2
    }
}

fn never_twice(played: &Played, arrivals: &[Arrival]) -> Result<(), String> {
    let effects = Vec::from_iter(arrivals.iter().filter(|it| it.carried_out));
    for (index, first) in effects.iter().enumerate() {
        for second in effects[index + 1..].iter().filter(|it| it.call == first.call) {
            let is_key_forgotten = first.copy != second.copy && played.may_have_forgotten();
            let is_excused = is_key_forgotten || played.is_by_a_stranger(first);
            ensure!(is_excused, "write {} was carried out twice", first.call);
        }
    }
    Ok(())
}

fn true_answer(
    played: &Played,
    arrivals: &[Arrival],
    plan: &Plan,
    seen: &Seen,
) -> Result<(), String> {
    let own = || arrivals.iter().filter(|it| it.call == plan.number);
    let credential = |spare| if spare { "" } else { plan.credential.as_str() };
    ensure!(own().all(|it| it.credential == credential(it.spare)), "its credential went astray");
    let Some((_, status, _)) = seen.head else { return Ok(()) };
    let body = seen.body.as_deref().unwrap_or_default();
    if let Some((whose, _)) = body.split_once("for <").and_then(|(_, it)| it.split_once('>')) {
        ensure!(own().any(|it| it.credential == whose), "got another caller's answer");
    }

    if status == 202 {
        let job = played.jobs.iter().find(|it| is_receipt_for(seen, it));
        ensure!(job.is_none_or(|it| played.plan_of(it).number == plan.number), "got another's job");
    } else if seen.header("seawall-class") == "success" {
        ensure!(own().any(|it| it.carried_out), "was told of a success that did not happen");
    } else if seen.header("seawall-outcome") != "unknown" {
        let happened = own().any(|it| it.copy == plan.copy && it.carried_out);
        ensure!(!happened, "a write that happened looks as if it had not");
    } else if body.contains("outcome_unknown") {
        // A claim does not say whether its send has begun.
        let is_excused = played.had_casualty() || played.may_have_forgotten();
        ensure!(own().any(leaves_doubt) || is_excused, "is unknown without cause");
    }
    Ok(())
}

fn is_receipt_for(seen: &Seen, job: &Job) -> bool {
    seen.header("location").ends_with(&job.head.id.to_string())
}

fn leaves_doubt(send: &Arrival) -> bool {
    send.act.may_have_had_effect() || send.ended.is_none_or(|(_, was_answered)| !was_answered)
}

fn not_lost(played: &Played, seen: &Seen, life: usize) -> Result<(), String> {
    let is_accepted =
        seen.header("seawall-source") == "proxy" && !seen.header("location").is_empty();
    let is_kept = played.jobs.iter().any(|job| is_receipt_for(seen, job));
    let is_journal_gone = played.lives[life].is_stopping || played.script.has_small_journal;
    let is_excused = is_journal_gone && !played.rollbacks.is_empty();
    ensure!(!is_accepted || is_kept || is_excused, "was accepted and then lost");
    Ok(())
}

/// Where the store fails or the process ends, the entry may be only in memory.
fn listed_if_unknown(played: &Played, plan: &Plan, seen: &Seen) -> Result<(), String> {
    let is_lost =
        seen.header("seawall-outcome") == "unknown" && seen.header("seawall-attempts") != "0";
    let is_calm = played.script.events.is_empty() && !played.was_cut_off();
    let is_listed = played.jobs.iter().any(|job| played.plan_of(job).copy == plan.copy);
    ensure!(!is_lost || !is_calm || is_listed, "is unknown, and was not listed");
    Ok(())
}

fn true_ending(played: &Played, arrivals: &[Arrival], job: &Job) -> Result<(), String> {
    let copy = played.plan_of(job);
    let sends = || arrivals.iter().filter(|it| (it.call, it.copy) == (copy.number, copy.copy));
    match job.head.death.as_ref().map(|death| death.reason) {
        _ if job.progress.was_live && job.progress.history.iter().all(|round| round.unknown) => {
            // After a crash, it is a repeat that lists the write.
            let has_cause = arrivals.iter().any(|it| it.call == copy.number && leaves_doubt(it));
            let is_excused = played.had_casualty() || played.may_have_forgotten();
            ensure!(has_cause || is_excused, "is listed as unknown without cause");
            let is_found = job.progress.resolution.is_some_and(|it| it.stage == Stage::Found);
            let happened = arrivals.iter().any(|it| it.call == copy.number && it.carried_out);
            ensure!(happened || !is_found, "was found, but did not happen");
        }
        None => {
            ensure!(job.head.state == JobState::Done, "never ended");
            // A spare that honours keys may have answered from an earlier copy.
            let happened = arrivals.iter().any(|it| it.call == copy.number && it.carried_out);
            ensure!(happened, "is done, but did not happen");
        }
        Some(DeathReason::OutcomeUnknown) => {
            // Unless the store answers at once, a mark is there a little longer than its send.
            let is_prompt = played.script.store_faults.is_none() && !played.was_cut_off();
            let is_repairing = played.has_event(|it| matches!(it, Event::RestartFromLog));
            let was_marked = played.had_casualty() && (!is_prompt || is_repairing);
            let is_excused = was_marked || played.may_have_forgotten();
            ensure!(sends().any(leaves_doubt) || is_excused, "is unknown without cause");
        }
        Some(_) => {
            let happened = sends().any(|it| it.carried_out && !played.is_by_a_stranger(it));
            ensure!(!happened, "happened, but its dead letter says that it did not");
        }
    }
    Ok(())
}

fn nothing_leaked(played: &Played) -> Result<(), String> {
    for seen in &played.afterwards {
        ensure!(seen.header("seawall-class") == "success", "a new write still fails: {seen:?}");
    }
    let has_overflowed = played.script.has_small_journal && !played.rollbacks.is_empty();
    ensure!(played.server.pending_keys() == 0 || has_overflowed, "a key is pending for good");
    let mut running = played.lives.iter().filter(|it| !it.is_stopping).map(|it| &it.durable.proxy);
    running.try_for_each(|proxy| {
        ensure!(proxy.workload.open() == 0, "a call is still open");
        super::super::promises::holds_nothing(proxy)
    })
}

pub fn describe(played: &Played, start: Instant) -> String {
    let script = &played.script;
    let setting = format!(
        "{script:?}\nrollbacks {:?}",
        Vec::from_iter(played.rollbacks.iter().map(|(from, at)| (*from - start, *at - start)))
    );
    let lives = played.lives.iter().map(|it| {
        format!("life {} of replica {} began {:?}", it.number, it.replica, it.began - start)
    });
    let calls = played.calls.iter().map(|(plan, seen, _)| describe_call(plan, seen, start));
    let lines = [setting].into_iter().chain(lives).chain(calls);
    Vec::from_iter(lines.chain(describe_sends(&played.provider, start))).join("\n")
}

/// Those of [`PATHS`] that the schedule took, and the exceptions that it needed.
pub fn paths(played: &Played) -> Vec<String> {
    let arrivals = played.provider.arrivals();
    let pairs = || {
        let all = arrivals.iter().enumerate();
        all.flat_map(|(at, a)| arrivals[at + 1..].iter().map(move |b| (a, b)))
            .filter(|(a, b)| a.call == b.call)
    };
    let answered =
        |wanted: &dyn Fn(&Seen) -> bool| played.calls.iter().any(|(_, it, _)| wanted(it));
    let is_replay = |seen: &Seen| seen.header("seawall-source") == "replay";
    let is_queued = |send: &Arrival| {
        played
            .calls
            .iter()
            .any(|(it, ..)| (it.number, it.copy, true) == (send.call, send.copy, it.is_queued))
    };
    let was_undone = |send: &Arrival| {
        send.carried_out
            && played.rollbacks.iter().any(|(from, to)| (*from..*to).contains(&send.at))
    };
    let is_done = |send: &Arrival| {
        played
            .jobs
            .iter()
            .any(|it| it.head.state == JobState::Done && played.plan_of(it).copy == send.copy)
    };
    let is_replayed_later = |send: &Arrival| {
        let is_later = |seen: &Seen| {
            played.rollbacks.iter().any(|(_, at)| (send.at..=seen.began).contains(at))
        };
        played
            .calls
            .iter()
            .any(|(it, seen, _)| it.number == send.call && is_replay(seen) && is_later(seen))
    };
    let rounds = || played.jobs.iter().flat_map(|it| &it.progress.history);
    let taken = [
        ("accepted", answered(&|it| !it.header("location").is_empty())),
        ("replayed", answered(&is_replay)),
        (
            "store_unavailable",
            answered(&|it| it.body.iter().any(|it| it.contains("store_unavailable"))),
        ),
        ("answered_unknown", answered(&|it| it.header("seawall-outcome") == "unknown")),
        ("job_at_spare", arrivals.iter().any(|it| it.spare && is_queued(it))),
        (
            "resent_under_its_key",
            pairs().any(|(a, b)| a.carried_out && !b.key.is_empty() && is_queued(b)),
        ),
        ("interrupted", rounds().any(|it| it.error.as_deref() == Some("interrupted"))),
        (
            "taken_over",
            pairs()
                .any(|(a, b)| a.copy == b.copy && played.lives[a.life].crashed && a.life != b.life),
        ),
        ("stopped", played.lives.iter().any(|it| it.is_stopping && !it.crashed)),
        ("crashed", played.lives.iter().any(|it| it.crashed)),
        (
            "lease_lost",
            played.lives.iter().any(|it| !it.is_stopping && played.server.has_lapsed(&it.owner())),
        ),
        ("repaired", !played.rollbacks.is_empty() && !played.server.has_doubt()),
        ("done_again", arrivals.iter().any(|it| was_undone(it) && is_queued(it) && is_done(it))),
        (
            "replayed_after_rollback",
            arrivals.iter().any(|it| was_undone(it) && is_replayed_later(it)),
        ),
        ("doubted", played.server.has_doubt()),
        (
            "excused_forgotten_key",
            pairs().any(|(a, b)| a.carried_out && b.carried_out && a.copy != b.copy),
        ),
        (
            "excused_stranger",
            pairs().any(|(a, b)| a.carried_out && b.carried_out && a.copy == b.copy),
        ),
    ];
    let endings = played.jobs.iter().map(|job| {
        job.head.death.as_ref().map_or("job_done".into(), |death| format!("job_{}", death.reason))
    });
    let taken = taken.into_iter().filter(|(_, was)| *was).map(|(path, _)| path.into());
    taken.chain(endings).chain(settling::paths(played)).collect()
}
