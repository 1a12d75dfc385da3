//! Single decisions are tested here, and whole incidents in `grid`.

mod grid;
mod provider;
mod simulator;

use std::time::Duration;

use proptest::prelude::*;
use tokio::time::Instant;

use super::{Learned, Pacer, Sent};
use crate::{
    guard::{Allowance, Blocked, Cost, Meter},
    policy::{ThrottlePolicy, Unit},
};

const CALL: Cost = Cost { requests: 1, tokens: 1000 };
const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

fn policy() -> ThrottlePolicy {
    ThrottlePolicy {
        shared: true,
        learn: true,
        max_wait: 30 * SECOND,
        per: Vec::new(),
        limit_headers: Vec::new(),
        reserved_tokens_from: Vec::new(),
        patience_from: Vec::new(),
    }
}

fn left(remaining: u64, reset: Duration) -> Allowance {
    Allowance { index: 0, unit: Unit::Requests, limit: None, remaining, reset: Some(reset) }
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
        self.pacer.answered(self.now, sent, allowances);
        self.pacer.finished();
    }

    fn refuse(&mut self, sent: Sent, hint: Option<Duration>) {
        self.pacer.throttled(self.now, sent, hint, &[], &policy());
        self.pacer.finished();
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
fn a_burst_goes_at_once_as_far_as_it_fits() {
    let mut scope = PacedScope::new();
    scope.succeed(&[left(499, 120 * MILLISECOND)]);
    assert_eq!(scope.goes_at_once(1000), 499);
}

#[test]
fn the_tightest_of_several_limits_decides() {
    let mut scope = PacedScope::new();
    let tokens = Allowance { index: 1, unit: Unit::Tokens, ..left(7500, SECOND) };
    scope.succeed(&[left(499, SECOND), tokens]);
    assert_eq!(scope.goes_at_once(1000), 7);
}

#[test]
fn pauses_for_the_longest_wait_asked_up_to_the_cap() {
    let mut scope = PacedScope::new();
    let (start, sends) = (scope.now, [scope.send(), scope.send(), scope.send()]);
    scope.refuse(sends[0], Some(3 * SECOND));
    scope.refuse(sends[1], Some(SECOND));
    assert_eq!(scope.pacer.take(start, CALL).err(), Some(Blocked::Until(start + 3 * SECOND)));
    scope.refuse(sends[2], Some(Duration::MAX));
    assert_eq!(scope.pacer.paused_until(start), Some(start + 30 * SECOND));
    assert_eq!(scope.pacer.earliest(start, CALL), start + 30 * SECOND);
}

#[test]
fn without_learning_a_pause_ends_gradually_and_leaves_nothing() {
    let mut scope = PacedScope::new();
    let sent = scope.send();
    scope.pacer.throttled(
        scope.now,
        sent,
        Some(SECOND),
        &[],
        &ThrottlePolicy { learn: false, ..policy() },
    );
    scope.now += SECOND;
    assert_eq!(scope.goes_at_once(100), 1);
    (0..20).for_each(|_| scope.succeed(&[]));
    assert_eq!(scope.goes_at_once(100), 100);
    assert_eq!(scope.pacer.learned(scope.now), Learned::default());
}

#[test]
fn looks_early_at_a_bucket_that_is_long_to_refill_but_waits_out_a_window() {
    for (reset, pauses) in [(20_500, [2000, 20_500]), (20_000, [20_000, 20_000])] {
        let mut scope = PacedScope::new();
        for pause in pauses {
            let (sent, spent) = (scope.send(), [left(0, reset * MILLISECOND)]);
            scope.pacer.throttled(scope.now, sent, None, &spent, &policy());
            scope.pacer.finished();
            assert_eq!(scope.pacer.paused_until(scope.now), Some(scope.now + pause * MILLISECOND));
        }
    }
}

#[test]
fn joins_the_pause_of_another_replica() {
    let mut scope = PacedScope::new();
    let until = scope.now + 2 * SECOND;
    scope.pacer.pause(scope.now, until);
    scope.send();
    assert_eq!(scope.now, until);
}

#[test]
fn a_pause_with_no_hint_doubles_while_nothing_gets_through() {
    let mut scope = PacedScope::new();
    let pauses = [(); 9].map(|()| {
        let sent = scope.send();
        scope.refuse(sent, None);
        (scope.pacer.paused_until(scope.now).unwrap() - scope.now).as_millis()
    });
    assert_eq!(pauses, [50, 100, 200, 400, 800, 1600, 3200, 4000, 4000]);
}

#[test]
fn a_stray_refusal_leaves_no_lasting_limit() {
    let mut scope = PacedScope::new();
    let start = scope.now;
    for call in 0..1000 {
        let due = start + call * 10 * MILLISECOND;
        scope.now = scope.now.max(due);
        if call == 300 {
            let sent = scope.send();
            scope.refuse(sent, Some(SECOND));
        }
        scope.succeed(&[]);
        assert!(call < 500 || scope.now == due, "call {call} was held");
    }
    assert_eq!(scope.pacer.learned(scope.now), Learned::default());
    assert_eq!(scope.goes_at_once(1000), 1000);
}

#[test]
fn waits_out_a_window_but_believes_no_reset_beyond_half_a_minute() {
    for (reset, wait) in [(5, 5), (86_400, 30)] {
        let mut scope = PacedScope::new();
        let start = scope.now;
        (0..10).rev().for_each(|remaining| scope.succeed(&[left(remaining, reset * SECOND)]));
        assert_eq!(scope.pacer.earliest(start, CALL), start + wait * SECOND);
        scope.send();
        assert_eq!(scope.now, start + wait * SECOND);
    }
}

#[test]
fn rests_once_the_trouble_is_long_over() {
    let mut scope = PacedScope::new();
    let sent = scope.send();
    assert!(!scope.pacer.is_at_rest(scope.now));
    scope.refuse(sent, Some(SECOND));
    scope.succeed(&[left(0, SECOND)]);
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
            Allowance { index, unit, limit, remaining, reset }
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
            let (asked, earliest) = (scope.now, scope.pacer.earliest(scope.now, CALL));
            let sent = scope.send();
            prop_assert!(earliest <= scope.now, "promised later than the truth");
            prop_assert!(scope.now - asked <= 31 * SECOND);
            scope.now += latency * MILLISECOND;
            if is_refused {
                scope.pacer.throttled(scope.now, sent, hint, &allowances, &policy());
            } else {
                scope.pacer.answered(scope.now, sent, &allowances);
            }
            scope.pacer.finished();
        }
    }
}
