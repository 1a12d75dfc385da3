//! Single decisions are tested here, and whole incidents in `grid`.

mod grid;
mod provider;
mod simulator;

use std::time::Duration;

use proptest::prelude::*;
use tokio::time::Instant;

use super::{Learned, Pacer, Sent, Throttle};
use crate::{
    guard::{Allowance, Blocked, Cost, Footprint, Meter, Trait, Traits},
    policy::Unit,
};

const CALL: Cost = Cost { requests: 1, tokens: 1000 };
const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

fn left(remaining: u64, reset: Duration) -> Allowance {
    Allowance { unit: Unit::Requests, limit: None, remaining, reset: Some(reset) }
}

fn resource(id: u64) -> Traits {
    Traits::default().with(Trait::Resource, id)
}

/// A pacer, and a clock that moves on whenever the pacer says to wait.
struct PacedScope {
    pacer: Pacer,
    now: Instant,
}

impl PacedScope {
    fn new() -> Self {
        Self { pacer: Pacer::default(), now: Instant::now() }
    }

    fn send(&mut self) -> Sent {
        loop {
            match self.pacer.take(self.now, CALL) {
                Ok(sent) => return sent,
                Err(Blocked::Until(at)) if at > self.now => self.now = at,
                Err(blocked) => panic!("stuck on {blocked:?}"),
            }
        }
    }

    fn succeed(&mut self, allowances: &[Allowance]) {
        let sent = self.send();
        self.pacer.accepted(sent, allowances, self.pacer.has_pace());
        self.pacer.finished();
    }

    fn refuse(&mut self, sent: Sent, asked: Option<Duration>, allowances: &[Allowance]) {
        self.pacer.throttled(
            self.now,
            &Throttle {
                sent,
                traits: resource(1),
                is_repeat: false,
                asked,
                allowances,
                is_plausible: true,
            },
            true,
        );
        self.pacer.finished();
    }

    fn refuse_next(&mut self, count: usize, asked: Option<Duration>) {
        for _ in 0..count {
            let sent = self.send();
            self.refuse(sent, asked, &[]);
        }
    }

    fn goes_at_once(&mut self, most: usize) -> usize {
        (0..most).take_while(|_| self.pacer.take(self.now, CALL).is_ok()).count()
    }
}

#[test]
fn an_idle_pacer_is_small() {
    assert!(size_of::<Pacer>() <= 128, "{}", size_of::<Pacer>());
}

#[test]
fn holds_nobody_back_without_cause() {
    assert_eq!(PacedScope::new().goes_at_once(10_000), 10_000);
}

#[test]
fn headers_hold_nobody_back_while_calls_are_accepted() {
    let mut scope = PacedScope::new();
    (0..10).for_each(|_| scope.succeed(&[left(0, 3600 * SECOND)]));
    assert_eq!(scope.goes_at_once(1000), 1000);
}

#[test]
fn one_throttle_is_evidence_only_with_a_spent_limit_that_counted_down() {
    for (allowances, goes) in [(&[][..], 100), (&[left(9, SECOND)], 100), (&[left(0, SECOND)], 0)] {
        let mut scope = PacedScope::new();
        scope.succeed(&[left(1, SECOND)]);
        let sent = scope.send();
        scope.refuse(sent, Some(SECOND), allowances);
        assert_eq!(scope.goes_at_once(100), goes);
    }
}

#[test]
fn a_limit_that_no_accepted_call_has_shown_takes_a_run_of_throttles() {
    let limit = |size, remaining| [Allowance { limit: Some(size), ..left(remaining, SECOND) }];
    for shown in [&[][..], &limit(1000, 999), &limit(1000, 1), &limit(3, 1)] {
        let mut scope = PacedScope::new();
        scope.succeed(shown);
        let holds = [(); 8].map(|()| {
            let sent = scope.send();
            scope.refuse(sent, None, &limit(5, 0));
            scope.pacer.holds(scope.now, &resource(1), false)
        });
        assert_eq!(holds.iter().position(|&it| it), Some(7), "{shown:?}");
    }
}

#[test]
fn a_limit_is_believed_before_any_answer_has_come() {
    let tokens = [Allowance { unit: Unit::Tokens, ..left(0, SECOND) }];
    let mut scope = PacedScope::new();
    assert_eq!(scope.goes_at_once(6), 6);
    for _ in 0..8 {
        let sent = scope.send();
        scope.refuse(sent, None, &tokens);
    }
    assert_eq!(scope.pacer.pace().map(|pace| pace.unit), Some(Unit::Tokens));
}

#[test]
fn three_throttles_are_enough_if_they_begin_when_the_limit_has_been_sent() {
    let spent = [Allowance { limit: Some(5), ..left(0, SECOND) }];
    for (in_flight, is_believed) in [(2, false), (6, true), (12, false)] {
        let mut scope = PacedScope::new();
        assert_eq!(scope.goes_at_once(in_flight), in_flight);
        for _ in 0..3 {
            let sent = scope.send();
            scope.refuse(sent, None, &spent);
        }
        assert_eq!(scope.pacer.has_pace(), is_believed, "{in_flight}");
    }
}

#[test]
fn a_spent_limit_that_is_not_enforced_is_no_evidence() {
    for (reset, counts_down) in [(3600, false), (60, false), (1, false), (1, true)] {
        let soft = |remaining| [Allowance { limit: Some(100), ..left(remaining, reset * SECOND) }];
        let mut scope = PacedScope::new();
        for sent in 0..if counts_down { 110 } else { 0 } {
            scope.succeed(&soft(99_u64.saturating_sub(sent)));
        }
        for _ in 0..50 {
            (0..4).for_each(|_| scope.succeed(&soft(0)));
            let sent = scope.send();
            scope.refuse(sent, None, &soft(0));
            assert!(!scope.pacer.holds(scope.now, &resource(1), false));
        }
    }
}

#[test]
fn a_low_limit_that_counted_down_gives_the_rate() {
    let limit = |remaining| [Allowance { limit: Some(2), ..left(remaining, 4 * SECOND) }];
    let mut scope = PacedScope::new();
    [1, 0].into_iter().for_each(|remaining| scope.succeed(&limit(remaining)));
    let (sent, throttled_at) = (scope.send(), scope.now);
    scope.refuse(sent, None, &limit(0));
    assert_eq!(scope.pacer.learned(scope.now).requests_per_second, Some(0.5));
    scope.send();
    assert_eq!(scope.now - throttled_at, 2 * SECOND);
}

#[test]
fn a_run_of_throttles_holds_only_the_calls_that_it_speaks_for() {
    let mut scope = PacedScope::new();
    (0..100).for_each(|_| scope.succeed(&[]));
    scope.refuse_next(5, None);
    assert_eq!([1, 2].map(|id| scope.pacer.holds(scope.now, &resource(id), false)), [true, false]);
}

#[test]
fn while_nothing_gets_through_the_pause_doubles_but_stays_under_a_second() {
    let mut scope = PacedScope::new();
    scope.refuse_next(14, None);
    let pauses = [(); 6].map(|()| {
        scope.refuse_next(1, Some(3600 * SECOND));
        scope.pacer.paused_until(scope.now).unwrap() - scope.now
    });
    assert!(pauses.is_sorted() && pauses[0] < pauses[5] && pauses[5] < SECOND, "{pauses:?}");
    assert_eq!(scope.pacer.earliest(scope.now, CALL), scope.now + 3600 * SECOND);
}

#[test]
fn a_short_run_of_throttles_ends_slow_start_only_after_a_clean_record() {
    for (throttle_every, ends) in [(100, true), (3, false)] {
        let mut scope = PacedScope::new();
        scope.refuse_next(14, None);
        for sent in 1..50 {
            scope.succeed(&[]);
            scope.refuse_next(usize::from(sent % throttle_every == 0), None);
        }
        scope.refuse_next(3, None);
        assert_eq!(scope.pacer.pace().map(|pace| pace.has_found_limit()), Some(ends));
    }
}

#[test]
fn joins_the_pause_of_another_replica() {
    let mut scope = PacedScope::new();
    let until = scope.now + 2 * SECOND;
    scope.pacer.pause(scope.now, until, Footprint::ALL);
    scope.send();
    assert_eq!(scope.now, until);
}

#[test]
fn a_pace_ends_once_it_holds_nobody_and_then_the_pacer_rests() {
    let mut scope = PacedScope::new();
    scope.refuse_next(20, None);
    for _ in 0..500 {
        scope.now += 10 * MILLISECOND;
        scope.succeed(&[]);
    }
    assert_eq!(scope.pacer.learned(scope.now), Learned::default());
    assert!(!scope.pacer.is_at_rest(scope.now));
    assert!(scope.pacer.is_at_rest(scope.now + 60 * SECOND));
}

fn any_wait() -> impl Strategy<Value = Option<Duration>> {
    let millis = prop_oneof![0..3_u64, 0..100_000_u64, Just(1000), Just(u64::MAX)];
    prop::option::of(millis.prop_map(Duration::from_millis))
}

fn any_allowance() -> impl Strategy<Value = Allowance> {
    let count = || prop_oneof![0..3_u64, 0..5000_u64, Just(u64::MAX)];
    (0..3_usize, prop::option::of(count()), count(), any_wait()).prop_map(
        |(index, limit, remaining, reset)| {
            let unit = [Unit::Requests, Unit::Tokens, Unit::OutputTokens][index];
            Allowance { unit, limit, remaining, reset }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_answers_however_absurd_hold_a_call_for_long(
        steps in prop::collection::vec(
            (any::<bool>(), any_wait(), prop::collection::vec(any_allowance(), 0..3), 0..2000_u32),
            1..60,
        ),
    ) {
        let mut scope = PacedScope::new();
        for (is_refused, hint, allowances, latency) in steps {
            let asked = scope.now;
            let sent = scope.send();
            prop_assert!(scope.now - asked <= 31 * SECOND);
            scope.now += latency * MILLISECOND;
            if is_refused {
                scope.refuse(sent, hint, &allowances);
            } else {
                scope.pacer.accepted(sent, &allowances, latency % 2 == 0);
                scope.pacer.finished();
            }
        }
    }
}
