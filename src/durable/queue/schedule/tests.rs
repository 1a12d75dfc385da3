use http::HeaderMap;
use proptest::prelude::*;

use super::*;
use crate::policy::Policy;

const T0: Time = Time(1_000_000);

fn at(seconds: u64) -> Time {
    T0.plus(Duration::from_secs(seconds))
}

fn setup(settings: &str) -> (Job, QueueTerms) {
    let yaml = format!("upstreams: {{ api: {{ url: 'http://127.0.0.1:1', {settings} }} }}");
    let policy: Policy = policy::parse(&yaml).unwrap();
    let request = StoredRequest {
        method: "POST".into(),
        host: None,
        target: "/".into(),
        headers: HeaderMap::new(),
        body: "".into(),
        trailers: HeaderMap::new(),
    };
    let route = &policy.upstreams[0].routes[0];
    let job = accepted("api", route, request, [0; 16], "id".into(), T0);
    (job, QueueTerms::of(Some(route)))
}

fn ended(class: Class, attempts: u32, unknown: bool) -> RoundResult {
    let round = Round {
        at: T0,
        attempts,
        class,
        rule: None,
        status: None,
        error: None,
        unknown,
        request_id: None,
    };
    let may_pass = matches!(class, Class::Transient | Class::Throttled);
    let sends = if unknown { SendHistory::UNKNOWN } else { SendHistory::default() };
    RoundResult { round, may_pass, sends, may_resend: !unknown, wait: None, answer: None }
}

fn reason(job: &Job) -> Option<DeathReason> {
    job.head.death.as_ref().map(|death| death.reason)
}

#[test]
fn the_wait_doubles_until_the_rounds_run_out() {
    let (mut job, terms) = setup("queue: { rounds: 4 }");
    for due in [5, 10, 20] {
        after_round(&mut job, ended(Class::Transient, 3, false), &terms, T0, 0.5);
        assert_eq!((job.head.state, job.head.at), (JobState::Queued, at(due)));
    }
    after_round(&mut job, ended(Class::Transient, 3, false), &terms, T0, 0.5);
    assert_eq!((reason(&job), job.progress.history.len()), (Some(DeathReason::Exhausted), 4));
}

#[test]
fn an_open_breaker_uses_up_no_rounds() {
    let (mut job, terms) = setup("queue: { rounds: 2 }");
    for _ in 0..100 {
        after_round(&mut job, ended(Class::Transient, 0, false), &terms, T0, 0.5);
    }
    assert_eq!((job.head.at, job.progress.rounds, job.progress.history.len()), (at(5), 0, 1));
}

#[test]
fn a_long_wait_is_obeyed_and_ends_in_expiry() {
    let (mut job, terms) = setup("queue: {}");
    for (wait, due) in [(600, 600), (86_400, 3600)] {
        let wait = Some(Duration::from_secs(wait));
        let throttled = RoundResult { wait, ..ended(Class::Throttled, 1, false) };
        after_round(&mut job, throttled, &terms, T0, 0.5);
        assert_eq!(job.head.at, at(due));
    }
    assert!(!before_round(&mut job, &terms, true, at(3600)));
    let death = job.head.death.unwrap();
    assert_eq!((death.reason, death.class), (DeathReason::Expired, Class::Throttled));
}

#[test]
fn a_fault_of_the_account_uses_up_no_rounds_and_ends_in_expiry() {
    let (mut job, terms) = setup("queue: { rounds: 2 }");
    let (mut now, mut sends) = (T0, 0);
    while before_round(&mut job, &terms, true, now) {
        let mut refused = ended(Class::Critical, 1, false);
        refused.round.at = now;
        after_round(&mut job, refused, &terms, now, 0.0);
        (now, sends) = (job.head.at, sends + 1);
    }
    let death = job.head.death.unwrap();
    assert_eq!((death.reason, death.class, now), (DeathReason::Expired, Class::Critical, at(3600)));
    assert!(sends < 150, "{sends}");

    let (mut job, terms) = setup("queue: {}");
    after_round(&mut job, ended(Class::Critical, 1, true), &terms, T0, 0.0);
    assert_eq!(reason(&job), Some(DeathReason::OutcomeUnknown));
}

#[test]
fn an_interrupted_write_is_unknown_and_dies_unless_it_may_be_resent() {
    for may_send in [false, true] {
        let (mut job, terms) = setup("queue: {}");
        job.progress.sending = true;
        note_interruption(&mut job, true, T0);
        assert!(job.progress.sends.is_unknown() && !job.progress.sending);
        assert_eq!(before_round(&mut job, &terms, may_send, T0), may_send);
        assert_eq!(reason(&job), (!may_send).then_some(DeathReason::OutcomeUnknown));
    }
}

#[test]
fn an_unknown_outcome_beats_other_reasons_for_death() {
    let (mut job, terms) = setup("queue: {}");
    let refused = RoundResult { may_resend: true, ..ended(Class::Permanent, 1, true) };
    after_round(&mut job, refused, &terms, T0, 0.5);
    assert_eq!(reason(&job), Some(DeathReason::OutcomeUnknown));
}

#[test]
fn a_replay_has_the_first_lifetime_again() {
    let (mut job, terms) = setup("queue: { expires_after: 10s }");
    assert!(!before_round(&mut job, &terms, true, at(10)));
    revive(&mut job, at(100));
    assert!(before_round(&mut job, &terms, true, at(109)));
    assert!(!before_round(&mut job, &terms, true, at(110)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(4),
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_round_follows_one_that_may_have_written(
        rounds in prop::collection::vec((0..6usize, 0..3u32, any::<bool>(), any::<bool>()), 1..30),
    ) {
        let (mut job, terms) = setup("queue: {}");
        let mut may_have_written = false;
        for (class, attempts, unknown, crashed) in rounds {
            let now = job.head.at;
            note_interruption(&mut job, true, now);
            let may_send = !job.progress.sends.is_unknown();
            if job.head.state != JobState::Queued || !before_round(&mut job, &terms, may_send, now) {
                break;
            }
            prop_assert!(!may_have_written);
            let class = <Class as strum::VariantArray>::VARIANTS[class];
            may_have_written = crashed || unknown || class == Class::Success;
            job.progress.sending = crashed;
            if !crashed {
                after_round(&mut job, ended(class, attempts, unknown), &terms, now, 0.5);
            }
        }
    }
}
