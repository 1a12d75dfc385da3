//! Sends each attempt of a call to the member that can take it soonest.
//!
//! The call has a *leg* at each member that it has asked: a call of that member's, with attempts of
//! its own. If no leg is admitted at once, all wait in their members' lines, and the first to be
//! admitted is sent. So no waiting call is bound to a member.

use std::pin::pin;

use futures_util::{FutureExt, future::select_all};
use http::StatusCode;
use tokio::time::{Instant, sleep_until};

use super::{Results, members};
use crate::{
    policy::{Class, Effect, PoolPolicy},
    proxy::{
        Call, Outcome, Proxy, Stop,
        admission::{Denied, Permit, PoolLine},
        attempt::{Attempts, Ending, Raced, race},
        client_retries,
        latency::SendTimer,
        relay, remembered, report,
    },
    upstream::Fault,
};

pub struct Dispatch<'c> {
    proxy: &'c Proxy,
    call: &'c Call,
    pool: &'c PoolPolicy,
    /// The members that have no leg yet, the preferred last.
    unasked: Vec<usize>,
    /// Those that may still be sent, the preferred first.
    legs: Vec<Leg>,
    /// The index of the one that is being sent.
    in_flight: Option<usize>,
    /// The failures that count against the pool's `retry.attempts`.
    failures: u32,
    results: Results,
    /// Why a leg was last refused admission.
    turned_away: Option<Denied>,
    is_late: bool,
}

struct Leg {
    member: usize,
    call: Call,
    attempts: Attempts,
}

impl<'c> Dispatch<'c> {
    pub fn new(proxy: &'c Proxy, call: &'c Call, pool: &'c PoolPolicy) -> Self {
        let unasked = members::in_order_for(call).into_iter().rev().collect();
        let (legs, in_flight, failures, results, turned_away, is_late) = Default::default();
        Self {
            proxy,
            call,
            pool,
            unasked,
            legs,
            in_flight,
            failures,
            results,
            turned_away,
            is_late,
        }
    }

    pub async fn until_settled(mut self) -> Outcome {
        let (proxy, call) = (self.proxy, self.call);
        let timer = SendTimer::of(call, || PoolLine::traits(call));
        let timer = timer.as_deref();
        let raced = race(proxy, call, timer, pin!(self.attempts(timer)), Option::is_some).await;
        if let Some(index) = self.in_flight {
            self.legs[index].attempts.lose();
            self.results.attempts += 1;
        }
        while !self.legs.is_empty() {
            self.end_leg(0, Err(None));
        }
        let stop = match raced {
            Raced::Hedge(outcome) => {
                self.results.attempts += 1;
                return self.results.sum_up(*outcome);
            }
            Raced::Attempts { ending, hedges } => {
                self.results.attempts += hedges;
                ending
            }
        };
        let late_in_line = (self.is_late && self.results.attempts == 0).then_some(Denied::Slots);
        let mut outcome =
            match self.turned_away.or(late_in_line).filter(|_| self.results.say_little()) {
                Some(denied) => self.results.sum_up(report::denied(call, denied)),
                None => self.results.into_outcome(proxy, call),
            };
        if outcome.attempts > 0 && matches!(outcome.class, Class::Transient | Class::Throttled) {
            outcome.stop = outcome.stop.or(stop);
        }
        outcome
    }

    /// Gives the reason for stopping, unless the call has a final answer.
    async fn attempts(&mut self, timer: Option<&SendTimer<'_>>) -> Option<Stop> {
        let call = self.call;
        loop {
            let Some((index, permit)) = self.next_turn().await else {
                let stop = if self.is_late { Stop::Deadline } else { Stop::Attempts };
                return Some(self.turned_away.map_or(stop, Denied::stop));
            };
            let Leg { member, call: moved, attempts } = &mut self.legs[index];
            // What is a write at this member must not be hedged at another.
            let timer = timer.filter(|_| moved.effect() == Effect::None);
            let (sends, trial) = (attempts.sends(), call.route.members.trial(*member));
            self.in_flight = Some(index);
            let ending = attempts.send(moved, permit, timer).await;
            self.in_flight = None;

            let failure = attempts.last_failure().filter(|_| attempts.sends() > sends);
            let is_success = matches!(ending, Some(Ok(_)));
            trial.end(if is_success {
                Some(Class::Success)
            } else {
                failure.map(|it| it.verdict.class)
            });
            // A member that turns the call away unread has cost it no attempt, the first time.
            let counts = failure.is_some_and(|it| {
                let is_unsent = it.result.as_ref().is_err_and(|it| it.fault == Fault::Unreachable);
                it.verdict.class == Class::Transient && !is_unsent || sends > 0
            });
            self.failures += u32::from(counts);
            call.set_history(moved.history());
            match ending {
                Some(ending) => self.end_leg(index, ending),
                None => self.legs[index..].rotate_left(1),
            }

            if self.results.is_final() {
                return None;
            } else if let Some(why) = call.payload.why_spent() {
                return Some(why);
            } else if self.failures >= call.route.policy.retry.attempts {
                return Some(Stop::Attempts);
            } else if counts && client_retries::is_retry(call) {
                return Some(Stop::ClientRetry);
            }
            self.keep_to_unknown_send();
        }
    }

    /// A send that may have had an effect binds the call to its member.
    fn keep_to_unknown_send(&mut self) {
        let history = self.call.history();
        for index in (0..self.legs.len()).rev() {
            if history.keeps_off(&self.legs[index].call.route.upstream.name) {
                self.end_leg(index, Err(None));
            }
        }
    }

    /// The leg that may be sent now. `None` when no member will take the call.
    async fn next_turn(&mut self) -> Option<(usize, Permit)> {
        let call = self.call;
        let resumes = self.legs.iter().map(|leg| leg.attempts.resumes_at()).min().flatten();
        if let Some(at) = resumes.filter(|&at| self.unasked.is_empty() && at > Instant::now()) {
            call.wait_for(sleep_until(at)).await;
        }
        let _front = match PoolLine::reach_front(call, self.pool.members.len()).await {
            Ok(place) => place,
            Err(denied) => {
                self.turned_away = Some(denied);
                return None;
            }
        };
        let turn = match self.admitted_at_once() {
            Some(turn) => Some(turn),
            None => self.first_admitted().await,
        };
        let others = self.legs.iter_mut().enumerate();
        let others = others.filter(|(index, _)| turn.as_ref().is_none_or(|turn| turn.0 != *index));
        others.for_each(|(_, leg)| leg.attempts.withdraw());
        turn
    }

    /// Asks the members in order. Those that have failed the call come after all that have not.
    fn admitted_at_once(&mut self) -> Option<(usize, Permit)> {
        let mut index = 0;
        loop {
            let is_fresh = self.legs.get(index).is_some_and(|leg| leg.attempts.sends() == 0);
            if !is_fresh && let Some(leg) = self.open_leg() {
                self.legs.insert(index, leg);
            }
            let Leg { call, attempts, .. } = self.legs.get_mut(index)?;
            // A send to another member, or the line, may have taken the time that this one had.
            if Instant::now() > call.last_start() {
                self.is_late = true;
                self.end_leg(index, Err(Some(Stop::Deadline)));
                continue;
            }
            match attempts.admitted(call).now_or_never() {
                Some(Ok(permit)) => return Some((index, permit)),
                Some(Err(stop)) => self.end_leg(index, Err(stop)),
                None => {
                    attempts.withdraw();
                    index += 1;
                }
            }
        }
    }

    async fn first_admitted(&mut self) -> Option<(usize, Permit)> {
        while !self.legs.is_empty() {
            let _waiting = self.call.route.state.waiting.count();
            let waits = self.legs.iter_mut().map(|leg| Box::pin(leg.attempts.admitted(&leg.call)));
            let (admitted, index) = select_all(waits).map(|(it, index, _)| (it, index)).await;
            match admitted {
                Ok(permit) => return Some((index, permit)),
                Err(stop) => self.end_leg(index, Err(stop)),
            }
            self.legs.iter_mut().for_each(|leg| leg.attempts.withdraw());
        }
        None
    }

    /// At the next member that can be asked.
    fn open_leg(&mut self) -> Option<Leg> {
        while let Some(member) = self.unasked.pop() {
            let moved = relay::at_member(self.proxy, self.call, member).filter(|moved| {
                moved.fits_base_path()
                    && moved.history().allows(&moved.destination(), self.call.began.elapsed())
            });
            let Some(mut call) = moved else { continue };
            call.share_trace(self.call);
            match remembered::recall(self.proxy, &call) {
                Some(refusal) => self.note(call, refusal),
                None => return Some(Leg { member, attempts: Attempts::new(&call), call }),
            }
            if self.results.is_final() {
                self.unasked.clear();
            }
        }
        None
    }

    fn end_leg(&mut self, index: usize, ending: Ending) {
        let Leg { call, attempts, .. } = self.legs.remove(index);
        self.turned_away = attempts.denial().or(self.turned_away);
        if attempts.sends() > 0 {
            let outcome = attempts.into_outcome(&call, ending);
            if outcome.class == Class::Success {
                self.call.set_history(call.history());
            }
            remembered::learn(self.proxy, &call, &outcome);
            self.note(call, outcome);
        }
    }

    fn note(&mut self, moved: Call, outcome: Outcome) {
        // Another member may have the model.
        let is_missing = outcome.class == Class::Permanent
            && outcome.status() == StatusCode::NOT_FOUND
            && self.call.model().is_some();
        self.results.add(moved, outcome, is_missing);
    }
}
