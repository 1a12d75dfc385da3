//! Holds back an account's jobs while the provider refuses the account. No clock and no I/O.
//!
//! This is a circuit breaker for each account. Critical refusals of a few different jobs open it, a
//! probe passes now and then, and any other result closes it. Jobs that have themselves been refused
//! have a breaker apart, so that those which always will be do not hold up new ones.

use std::time::Duration;

use foldhash::HashMap;

use super::schedule::pause_after;
use crate::{
    policy::Class,
    store::{JobId, Round, Time},
    util::Digest,
};

/// Different jobs, refused with no other result between, after which their caller's are held.
const RUN_OF_JOBS: usize = 3;
/// A doubtful header may tell tenants apart, or be new on each call. Once this many values of it
/// have been refused, the fault is taken for the credential's.
const RUN_OF_CALLERS: usize = 16;
/// Past this, an account's jobs are each sent and refused, and wait on their own.
const MAX_RUNS: usize = 16_384;
/// A run that no job has come to probe for this many of its pauses is forgotten.
const LAPSES_AFTER: u32 = 8;

/// By scope, and by whether the jobs had been refused before.
#[derive(Default)]
pub struct AccountHolds(HashMap<(Digest, bool), Refusals>);

/// What a hold goes by.
#[derive(Clone, Copy, Debug)]
pub struct JobOrigin {
    pub job: JobId,
    /// Of the address, the credential and any account.
    pub account: Digest,
    /// Of the doubtful headers.
    pub doubts: Digest,
    /// The job's own last send met a fault of the account.
    pub was_refused: bool,
}

/// Why a job is not sent, and for how long.
#[derive(Debug, PartialEq)]
pub struct AccountHold {
    pub rule: Option<String>,
    pub wait: Duration,
}

struct Refusals {
    /// The different jobs or callers, up to as many as make a run.
    members: Vec<Digest>,
    rule: Option<String>,
    since: Time,
    /// When a job was last let through or refused.
    latest: Time,
}

impl JobOrigin {
    /// Each scope, the narrower first, with what the job counts as there and the length of a run.
    fn scopes(&self) -> [(Digest, Digest, usize); 2] {
        let (caller, job) =
            (self.account.mix(self.doubts), Digest(u128::from_le_bytes(self.job.0)));
        [(caller, job, RUN_OF_JOBS), (self.account, caller, RUN_OF_CALLERS)]
    }
}

impl AccountHolds {
    /// `None` if the job may be sent, perhaps as the probe.
    pub fn hold(&mut self, origin: JobOrigin, now: Time) -> Option<AccountHold> {
        origin.scopes().into_iter().find_map(|(scope, _, length)| {
            let run = self.0.get_mut(&(scope, origin.was_refused))?;
            if run.members.len() < length || run.has_lapsed(now) {
                return None;
            }
            let wait = run.pause();
            if now.since(run.latest) >= wait {
                run.latest = now;
                return None;
            }
            Some(AccountHold { rule: run.rule.clone(), wait })
        })
    }

    pub fn learn(&mut self, origin: JobOrigin, round: &Round) {
        for (scope, member, length) in origin.scopes().into_iter().filter(|_| round.attempts > 0) {
            if round.class == Class::Critical {
                self.count((scope, origin.was_refused), member, length, round);
            } else {
                self.0.remove(&(scope, false));
                self.0.remove(&(scope, true));
            }
        }
    }

    fn count(&mut self, key: (Digest, bool), member: Digest, length: usize, round: &Round) {
        let now = round.at;
        let earlier = self.0.remove(&key).filter(|run| !run.has_lapsed(now));
        let (mut members, since) = earlier.map_or((Vec::new(), now), |it| (it.members, it.since));
        if members.len() < length && !members.contains(&member) {
            members.push(member);
        }
        if self.0.len() >= MAX_RUNS {
            self.0.retain(|_, run| !run.has_lapsed(now));
        }
        if self.0.len() < MAX_RUNS {
            self.0.insert(key, Refusals { members, rule: round.rule.clone(), since, latest: now });
        }
    }
}

impl Refusals {
    fn pause(&self) -> Duration {
        pause_after(self.latest.since(self.since))
    }

    fn has_lapsed(&self, now: Time) -> bool {
        now.since(self.latest) > self.pause() * LAPSES_AFTER
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW: JobOrigin = JobOrigin {
        job: JobId([0; 16]),
        account: Digest(1 << 64),
        doubts: Digest(99),
        was_refused: false,
    };
    const REFUSED: JobOrigin = JobOrigin { was_refused: true, ..NEW };

    fn send(holds: &mut AccountHolds, origin: JobOrigin, job: u8, class: Class, at: Time) {
        let (rule, status, error) = (None, None, None);
        let round =
            Round { at, attempts: 1, class, rule, status, error, unknown: false, request_id: None };
        holds.learn(JobOrigin { job: JobId([job; 16]), ..origin }, &round);
    }

    fn after_a_run(origin: JobOrigin) -> AccountHolds {
        let mut holds = AccountHolds::default();
        (0..3).for_each(|job| send(&mut holds, origin, job, Class::Critical, Time(0)));
        holds
    }

    #[test]
    fn a_doubtful_header_parts_tenants_until_many_are_refused() {
        let mut holds = after_a_run(NEW);
        let tenant = |n: u8| JobOrigin { doubts: Digest(n.into()), ..NEW };
        for n in 1..16 {
            assert_eq!(holds.hold(tenant(n), Time(1)), None);
            send(&mut holds, tenant(n), n, Class::Critical, Time(1));
        }
        assert!(holds.hold(tenant(16), Time(1)).is_some());
    }

    #[test]
    fn one_probe_passes_in_each_pause_and_its_success_ends_the_hold() {
        let mut holds = after_a_run(NEW);
        assert!(holds.hold(NEW, Time(249)).is_some());
        assert_eq!(holds.hold(JobOrigin { account: Digest(2), ..NEW }, Time(249)), None);
        assert_eq!(holds.hold(NEW, Time(250)), None);
        assert!(holds.hold(NEW, Time(251)).is_some());
        send(&mut holds, REFUSED, 0, Class::Success, Time(252));
        assert_eq!(holds.hold(NEW, Time(252)), None);
    }

    #[test]
    fn an_hour_of_refusals_takes_few_probes() {
        let (mut holds, mut probes) = (after_a_run(NEW), 0);
        for now in (0..3_600_000).step_by(100).map(Time) {
            if holds.hold(NEW, now).is_none() {
                send(&mut holds, NEW, 9, Class::Critical, now);
                probes += 1;
            }
        }
        assert!((120..150).contains(&probes), "{probes}");
    }

    #[test]
    fn jobs_that_are_always_refused_hold_up_no_others() {
        let mut holds = AccountHolds::default();
        (0..9).for_each(|_| send(&mut holds, REFUSED, 1, Class::Critical, Time(0)));
        assert_eq!(holds.hold(REFUSED, Time(1)), None);
        assert_eq!(after_a_run(REFUSED).hold(NEW, Time(1)), None);

        let mut holds = after_a_run(NEW);
        assert!((0..9).all(|_| holds.hold(NEW, Time(2001)).is_none()), "the run has lapsed");
    }
}
