use super::{BreakerOutcome::*, *};

const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    breaker: Breaker,
    policy: BreakerPolicy,
    now: Instant,
    /// Of the calls that come next.
    traits: Traits,
}

fn traits(credential: u64, endpoint: u64) -> Traits {
    Traits::default().with(Trait::Credential, credential).with(Trait::Endpoint, endpoint)
}

impl Rig {
    fn new() -> Self {
        let policy = BreakerPolicy {
            failures: Failures::Auto,
            failure_rate: None,
            min_calls: 20,
            window: 60 * SECOND,
            open_for: None,
            per: Vec::new(),
        };
        let now = Instant::now();
        Self { breaker: Breaker::new(now), policy, now, traits: traits(1, 1) }
    }

    fn tripped(open_for: Option<Duration>) -> Self {
        let mut rig = Self::new();
        rig.policy.open_for = open_for;
        rig.calls(&[Failed; 5]);
        assert_eq!(rig.state(), BreakerState::Open);
        rig
    }

    fn admit(&mut self, ticket: &mut BreakerTicket) -> Admit {
        let admit = self.breaker.admit(self.now, &self.policy, ticket);
        assert!(admit != Admit::Go || self.breaker.still_admits(self.now, ticket));
        admit
    }

    fn knock(&mut self) -> Admit {
        self.admit(&mut BreakerTicket::new(self.traits))
    }

    fn refuses(&mut self, traits: Traits) -> bool {
        self.traits = traits;
        self.knock() != Admit::Go
    }

    fn begin(&mut self) -> BreakerTicket {
        let mut ticket = BreakerTicket::new(self.traits);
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

    /// Makes a call unless it is refused, and says whether it was sent.
    fn try_call(&mut self, traits: Traits, outcome: BreakerOutcome) -> bool {
        let mut ticket = BreakerTicket::new(traits);
        let is_sent = self.admit(&mut ticket) == Admit::Go;
        self.record(&mut ticket, outcome);
        is_sent
    }

    fn state(&self) -> BreakerState {
        self.breaker.state(self.now)
    }
}

#[test]
fn it_finds_the_credential_or_endpoint_that_fails_among_those_that_do_not() {
    for is_bad in [|credential, _| credential == 1, |_, endpoint| endpoint == 1] {
        let mut rig = Rig::new();
        let all = || (1..=3).flat_map(|credential| (1..=3).map(move |it| (credential, it)));
        for (credential, endpoint) in all().cycle().take(300) {
            let outcome = if is_bad(credential, endpoint) { Failed } else { Success };
            assert!(rig.try_call(traits(credential, endpoint), outcome) || outcome == Failed);
        }
        assert!(all().all(|(a, b)| rig.refuses(traits(a, b)) == is_bad(a, b)));
    }
}

#[test]
fn it_widens_to_all_credentials_once_many_have_failed() {
    let mut rig = Rig::new();
    (1..=5).for_each(|credential| assert!(rig.try_call(traits(credential, 1), Failed)));
    assert!(rig.refuses(traits(99, 1)) && !rig.refuses(traits(99, 2)));
}

#[test]
fn any_number_of_failing_scopes_takes_bounded_memory() {
    let mut rig = Rig::new();
    for credential in 2..1000 {
        rig.try_call(traits(1, 1), Success);
        (0..8).for_each(|_| _ = rig.try_call(traits(credential, 1), Failed));
    }
    assert_eq!(rig.breaker.trips.len(), MAX_TRIPS);
}

#[test]
fn neutral_outcomes_neither_open_it_nor_reset_the_run() {
    let mut rig = Rig::new();
    rig.calls(&[Neutral; 50]);
    rig.calls(&[Failed, Neutral].repeat(4));
    assert_eq!(rig.state(), BreakerState::Closed);
    rig.calls(&[Failed]);
    assert!(matches!(rig.knock(), Admit::Refuse { .. }));
}

#[test]
fn a_call_counts_once_and_a_lone_caller_keeps_its_attempts() {
    let mut rig = Rig::new();
    for _ in 0..5 {
        let mut ticket = BreakerTicket::new(rig.traits);
        for outcome in [Failing, Failing, Failed] {
            assert_eq!(rig.state(), BreakerState::Closed);
            assert_eq!(rig.admit(&mut ticket), Admit::Go);
            rig.record(&mut ticket, outcome);
        }
    }
    assert_eq!(rig.state(), BreakerState::Open);
}

#[test]
fn calls_in_flight_and_throttles_stand_between_quick_failures() {
    let mut rig = Rig::new();
    rig.calls(&[Failed, Throttled].repeat(25));
    for _ in 0..25 {
        let _slow = [rig.begin(), rig.begin()];
        rig.calls(&[Failed]);
    }
    assert_eq!(rig.state(), BreakerState::Closed);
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
        assert_eq!(rig.state(), BreakerState::Closed);
        let mut ticket = rig.begin();
        rig.now += 90 * SECOND;
        rig.record(&mut ticket, Failed);
    }
    assert_eq!(rig.state(), BreakerState::Open);
}

#[test]
fn a_flaky_upstream_needs_a_longer_run_unless_the_number_is_written() {
    for (failures, state) in
        [(Failures::Auto, BreakerState::Closed), (Failures::Exactly(5), BreakerState::Open)]
    {
        let mut rig = Rig::new();
        rig.policy.failures = failures;
        rig.calls(&[Failed, Success, Success].repeat(60));
        rig.calls(&[Failed; 5]);
        assert_eq!(rig.state(), state);
        assert_eq!(rig.refuses(traits(2, 2)), state == BreakerState::Open);
    }
}

#[test]
fn opens_above_the_failure_rate_once_there_are_enough_calls() {
    let mut rig = Rig::new();
    rig.policy.failure_rate = Some(0.5);
    rig.calls(&[Failed, Failed, Success].repeat(6));
    rig.calls(&[Failed]);
    let mut twentieth = rig.begin();
    let reason = TripReason::Rate { failed: 14, of: 20 };
    assert_eq!(rig.record(&mut twentieth, Failed), Some(Transition::Opened(reason)));
}

#[test]
fn while_suspect_it_holds_calls_and_one_success_lets_them_go() {
    let mut rig = Rig::new();
    rig.calls(&[Success; 200]);
    let mut retrying = rig.calls(&[Failing; 5]);
    assert_eq!((rig.knock(), rig.state()), (Admit::Hold, BreakerState::Closed));
    rig.now += SECOND * 3 / 4;
    assert_eq!(rig.admit(&mut retrying[0]), Admit::Go);
    assert_eq!(rig.admit(&mut retrying[1]), Admit::Hold);
    rig.record(&mut retrying[0], Success);
    assert_eq!(rig.admit(&mut retrying[1]), Admit::Go);
}

#[test]
fn it_opens_when_enough_of_the_retrying_calls_have_failed() {
    for (last, state) in [(Failed, BreakerState::Open), (Neutral, BreakerState::Closed)] {
        let mut rig = Rig::new();
        rig.calls(&[Success; 200]);
        for (mut ticket, outcome) in
            rig.calls(&[Failing; 5]).into_iter().zip([Failed, Failed, Failed, Failed, last])
        {
            rig.record(&mut ticket, outcome);
        }
        assert_eq!(rig.state(), state);
    }
}

#[test]
fn heavy_traffic_gets_few_probes_and_thin_traffic_is_never_refused() {
    for (gap, sent) in [(SECOND / 1000, 5), (SECOND / 10, 145), (SECOND * 3 / 4, 1000)] {
        let mut rig = Rig::tripped(None);
        let probes = (0..1000).filter(|_| {
            rig.now += gap;
            rig.try_call(traits(1, 1), Failed)
        });
        assert_eq!(probes.count(), sent);
    }
}

#[test]
fn a_probe_that_outlives_the_failures_lets_calls_go_before_it_ends() {
    let mut rig = Rig::tripped(None);
    rig.now += SECOND * 3 / 4;
    let mut slow = rig.begin();
    assert_ne!(rig.knock(), Admit::Go);
    rig.now += SECOND / 4;
    assert_eq!([rig.knock(), rig.knock()], [Admit::Go; 2]);
    assert_eq!(rig.record(&mut slow, Success), Some(Transition::Closed));
}

#[test]
fn a_call_waits_for_one_probe_and_no_more() {
    let mut rig = Rig::tripped(None);
    let mut call = BreakerTicket::new(rig.traits);
    let waited = [(); 2].map(|()| {
        rig.now += SECOND / 2;
        let mut probe = rig.begin();
        let waits = matches!(rig.admit(&mut call), Admit::Await { .. });
        rig.record(&mut probe, Failed);
        assert!(matches!(rig.admit(&mut call), Admit::Refuse { .. }));
        waits
    });
    assert_eq!(waited, [true, false]);
}

#[test]
fn no_call_waits_for_a_probe_where_failures_are_slow() {
    let mut rig = Rig::new();
    rig.breaker.usual = Some(SECOND);
    rig.calls(&[Failed; 4]);
    let mut slow = rig.begin();
    rig.now += SECOND / 2;
    rig.record(&mut slow, Failed);
    rig.now += SECOND / 10;
    assert!(rig.begin().is_probe());
    assert!(matches!(rig.knock(), Admit::Refuse { .. }));
}

#[test]
fn a_probe_that_waits_in_a_line_outlives_nothing() {
    let mut rig = Rig::tripped(None);
    rig.now += SECOND / 4;
    let mut waiting = BreakerTicket::new(rig.traits);
    assert_eq!(rig.breaker.admit(rig.now, &rig.policy, &mut waiting), Admit::Go);
    rig.now += SECOND / 5;
    assert_ne!(rig.knock(), Admit::Go);
}

#[test]
fn probes_begin_close_together_and_then_back_off() {
    let (mut rig, mut probes) = (Rig::tripped(None), Vec::new());
    for tick in 1..=60 {
        rig.now += SECOND / 25;
        probes.extend(rig.try_call(traits(1, 1), Failed).then_some(40 * tick));
    }
    assert_eq!(probes, [80, 160, 320, 640, 1280, 2000]);
}

#[test]
fn a_call_unlike_the_last_failure_is_preferred_as_a_probe() {
    let mut rig = Rig::new();
    (1..=5).for_each(|credential| assert!(rig.try_call(traits(credential, 1), Failed)));
    assert!(rig.refuses(traits(6, 1)));
    rig.now += SECOND / 40;
    assert!(rig.refuses(traits(5, 1)) && !rig.refuses(traits(6, 1)));
}

#[test]
fn with_a_written_time_one_probe_closes_it_or_opens_it_again() {
    let mut rig = Rig::tripped(Some(5 * SECOND));
    assert_eq!(rig.knock(), Admit::Refuse { until: rig.now + 5 * SECOND });
    rig.now += 5 * SECOND;
    assert_eq!(rig.state(), BreakerState::HalfOpen);
    let mut probe = rig.begin();
    assert_ne!(rig.knock(), Admit::Go);
    rig.record(&mut probe, Failing);
    assert_eq!(rig.admit(&mut probe), Admit::Refuse { until: rig.now + 5 * SECOND });
    rig.now += 5 * SECOND;
    let mut probe = rig.begin();
    assert_eq!(rig.record(&mut probe, Success), Some(Transition::Closed));
}

#[test]
fn a_probe_that_hangs_or_says_nothing_is_replaced() {
    let mut rig = Rig::tripped(Some(60 * SECOND));
    rig.now += 60 * SECOND;
    rig.calls(&[Neutral]);
    let _hung = rig.begin();
    rig.now += 5 * SECOND;
    assert!(rig.begin().is_probe());
}

#[test]
fn a_result_from_before_the_trip_is_ignored() {
    let mut rig = Rig::new();
    let mut slow = rig.begin();
    rig.calls(&[Failed; 5]);
    assert_eq!(rig.record(&mut slow, Success), None);
    assert_eq!(rig.state(), BreakerState::Open);
}

#[test]
fn a_breaker_that_nobody_calls_closes() {
    let mut rig = Rig::tripped(None);
    rig.now += 65 * SECOND;
    assert_eq!(rig.state(), BreakerState::Closed);
    assert!(!rig.begin().is_probe());
}

#[test]
fn a_warning_opens_nothing_but_shortens_the_run_until_a_success() {
    let state_after = |outcomes: &[BreakerOutcome]| {
        let mut rig = Rig::new();
        rig.breaker.warn(rig.now);
        rig.calls(outcomes);
        rig.state()
    };
    assert_eq!(state_after(&[Failed]), BreakerState::Closed);
    assert_eq!(state_after(&[Failed, Failed]), BreakerState::Open);
    assert_eq!(state_after(&[Success, Failed, Failed]), BreakerState::Closed);
}
