use super::{BreakerOutcome::*, *};

const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    breaker: Breaker,
    policy: policy::BreakerPolicy,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        let policy = policy::BreakerPolicy {
            failures: Failures::Auto,
            failure_rate: Some(0.5),
            min_calls: 20,
            window: 60 * SECOND,
            open_for: None,
            per: Vec::new(),
        };
        let now = Instant::now();
        Self { breaker: Breaker::new(now), policy, now }
    }

    fn tripped() -> Self {
        let mut rig = Self::new();
        rig.calls(&[Failed; 5]);
        assert_eq!(rig.position(), BreakerState::Open);
        rig
    }

    fn admit(&mut self, ticket: &mut BreakerTicket) -> Admit {
        self.breaker.admit(self.now, &self.policy, ticket)
    }

    fn knock(&mut self) -> Admit {
        self.admit(&mut BreakerTicket::default())
    }

    fn begin(&mut self) -> BreakerTicket {
        let mut ticket = BreakerTicket::default();
        assert_eq!(self.admit(&mut ticket), Admit::Go);
        ticket
    }

    fn record(
        &mut self,
        ticket: &mut BreakerTicket,
        outcome: BreakerOutcome,
    ) -> Option<Transition> {
        self.breaker.record(self.now, &self.policy, ticket, outcome)
    }

    fn calls(&mut self, outcomes: &[BreakerOutcome]) -> Vec<BreakerTicket> {
        let call = |&outcome| {
            let mut ticket = self.begin();
            self.record(&mut ticket, outcome);
            ticket
        };
        outcomes.iter().map(call).collect()
    }

    fn position(&self) -> BreakerState {
        self.breaker.position(self.now)
    }
}

#[test]
fn neutral_outcomes_neither_open_it_nor_reset_the_run() {
    let mut rig = Rig::new();
    rig.calls(&[Neutral; 50]);
    rig.calls(&[Failed, Neutral].repeat(4));
    assert_eq!(rig.position(), BreakerState::Closed);
    rig.calls(&[Failed]);
    assert_eq!(rig.knock(), Admit::Refuse { until: rig.now + 5 * SECOND });
}

#[test]
fn a_call_counts_once_and_a_lone_caller_keeps_its_attempts() {
    let mut rig = Rig::new();
    for _ in 0..5 {
        let mut ticket = BreakerTicket::default();
        for outcome in [Failing, Failing, Failed] {
            assert_eq!(rig.position(), BreakerState::Closed);
            assert_eq!(rig.admit(&mut ticket), Admit::Go);
            rig.record(&mut ticket, outcome);
        }
    }
    assert_eq!(rig.position(), BreakerState::Open);
}

#[test]
fn calls_in_flight_stand_between_quick_failures() {
    let mut rig = Rig::new();
    for _ in 0..25 {
        let _slow = [rig.begin(), rig.begin()];
        rig.calls(&[Failed]);
    }
    assert_eq!(rig.position(), BreakerState::Closed);
}

#[test]
fn a_run_that_later_calls_have_outlived_does_not_count() {
    let mut rig = Rig::new();
    let mut hung: Vec<_> = (0..6).map(|_| rig.begin()).collect();
    rig.calls(&[Success]);
    hung.iter_mut().for_each(|ticket| assert_eq!(rig.record(ticket, Failed), None));
}

#[test]
fn waiting_keeps_a_run_and_idleness_forgets_it() {
    let mut rig = Rig::new();
    rig.calls(&[Failed; 4]);
    rig.now += 61 * SECOND;
    for _ in 0..5 {
        let mut ticket = rig.begin();
        rig.now += 90 * SECOND;
        rig.record(&mut ticket, Failed);
    }
    assert_eq!(rig.position(), BreakerState::Open);
}

#[test]
fn a_busy_upstream_needs_a_longer_run_unless_the_number_is_written() {
    for (failures, position) in
        [(Failures::Auto, BreakerState::Closed), (Failures::Exactly(5), BreakerState::Open)]
    {
        let mut rig = Rig::new();
        rig.policy.failures = failures;
        rig.calls(&[Success; 200]);
        rig.calls(&[Failed; 5]);
        assert_eq!(rig.position(), position);
    }
}

#[test]
fn opens_above_the_failure_rate_once_there_are_enough_calls() {
    let mut rig = Rig::new();
    rig.calls(&[Failed, Failed, Success].repeat(6));
    rig.calls(&[Failed]);
    let mut twentieth = rig.begin();
    let reason = TripReason::Rate { failed: 14, of: 20 };
    assert_eq!(rig.record(&mut twentieth, Failed), Some(Transition::Opened(reason)));
}

#[test]
fn while_suspect_it_holds_calls_and_one_success_lets_them_go() {
    let mut rig = Rig::new();
    let mut retrying = rig.calls(&[Failing; 5]);
    assert_eq!((rig.knock(), rig.position()), (Admit::Hold, BreakerState::Closed));
    rig.now += SECOND;
    assert_eq!(rig.admit(&mut retrying[0]), Admit::Go);
    assert_eq!(rig.admit(&mut retrying[1]), Admit::Hold);
    rig.record(&mut retrying[0], Success);
    assert_eq!(rig.admit(&mut retrying[1]), Admit::Go);
}

#[test]
fn doubt_ends_when_the_retrying_calls_do() {
    for (last, position) in [(Failed, BreakerState::Open), (Neutral, BreakerState::Closed)] {
        let mut rig = Rig::new();
        for (mut ticket, outcome) in
            rig.calls(&[Failing; 5]).into_iter().zip([Failed, Failed, Failed, Failed, last])
        {
            rig.record(&mut ticket, outcome);
        }
        assert_eq!(rig.position(), position);
        assert_ne!(rig.knock(), Admit::Hold);
    }
}

#[test]
fn one_probe_closes_it_or_doubles_the_wait() {
    let mut rig = Rig::tripped();
    rig.now += 5 * SECOND;
    assert_eq!(rig.position(), BreakerState::HalfOpen);
    let mut probe = rig.begin();
    assert_ne!(rig.knock(), Admit::Go);
    rig.record(&mut probe, Failing);
    assert_eq!(rig.admit(&mut probe), Admit::Refuse { until: rig.now + 10 * SECOND });
    rig.now += 10 * SECOND;
    let mut probe = rig.begin();
    assert_eq!(rig.record(&mut probe, Success), Some(Transition::Closed));
}

#[test]
fn a_probe_that_hangs_or_says_nothing_is_replaced() {
    let mut rig = Rig::tripped();
    rig.now += 5 * SECOND;
    rig.calls(&[Neutral]);
    let _hung = rig.begin();
    rig.now += PROBE_TIMEOUT;
    assert!(rig.begin().is_probe());
}

#[test]
fn a_result_from_before_the_trip_is_ignored() {
    let mut rig = Rig::new();
    let mut slow = rig.begin();
    rig.calls(&[Failed; 5]);
    assert_eq!(rig.record(&mut slow, Success), None);
    assert_eq!(rig.position(), BreakerState::Open);
}

#[test]
fn early_probes_are_few_and_only_on_auto() {
    for (open_for, expected) in [(None, 4), (Some(5 * SECOND), 0)] {
        let mut rig = Rig::tripped();
        rig.policy.open_for = open_for;
        let probes = (0..1000).filter(|_| {
            rig.now += SECOND / 1000;
            rig.knock() == Admit::Go
        });
        assert_eq!(probes.count(), expected);
    }
}

#[test]
fn a_breaker_that_nobody_calls_closes() {
    let mut rig = Rig::tripped();
    rig.now += 65 * SECOND;
    assert_eq!(rig.position(), BreakerState::Closed);
    assert!(!rig.begin().is_probe());
}

#[test]
fn a_warning_opens_nothing_but_shortens_the_run_until_a_success() {
    let position_after = |outcomes: &[BreakerOutcome]| {
        let mut rig = Rig::new();
        rig.breaker.warn(rig.now);
        rig.calls(outcomes);
        rig.position()
    };
    assert_eq!(position_after(&[Failed]), BreakerState::Closed);
    assert_eq!(position_after(&[Failed, Failed]), BreakerState::Open);
    assert_eq!(position_after(&[Success, Failed, Failed]), BreakerState::Closed);
}
