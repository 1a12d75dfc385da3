use super::*;

const MOMENT: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const CALL: Cost = Cost { requests: 1, tokens: 0 };

fn lease(rate: f64, burst: f64, replicas: u32) -> (Lease, Instant) {
    let now = Instant::now();
    let lease = Lease::new(LimitTerms { unit: Unit::Requests, rate, burst }, now);
    (Lease { replicas, patience: 30 * SECOND, ..lease }, now)
}

fn take_all(lease: &mut Lease, now: Instant) -> usize {
    (0..10_000).take_while(|_| lease.take(now, CALL).is_ok()).count()
}

fn answer(lease: &mut Lease, now: Instant, units: f64, level: f64, used: f64) -> Ask {
    let ask = lease.ask(now).expect("there is something to ask");
    lease.granted(now, Grant { units, level, used });
    ask
}

#[test]
fn a_cold_replica_goes_on_credit_and_reports_it() {
    let (mut lease, t0) = lease(100.0, 100.0, 10);
    assert_eq!(take_all(&mut lease, t0), 5);
    assert_eq!(lease.due(t0), Due::Now);
    let ask = lease.ask(t0).unwrap();
    assert_eq!((ask.owed, ask.need), (5.0, 1.0));
    assert_eq!(take_all(&mut lease, t0), 0, "a debt counts until it has been charged");
}

#[test]
fn a_limit_too_scarce_to_divide_is_asked_for_first() {
    let (mut lease, t0) = lease(1.0 / 60.0, 1.0, 3);
    assert_eq!(lease.take(t0, CALL), Err(Blocked::Until(t0 + Lease::ANSWER_WITHIN)));
    answer(&mut lease, t0, 1.0, 0.0, 1.0);
    assert_eq!(take_all(&mut lease, t0), 1);
    assert_eq!(lease.due(t0), Due::Never, "the next is too far off to reserve");
    assert_eq!(lease.earliest(t0, CALL), t0 + 60 * SECOND);
}

#[test]
fn news_of_an_empty_bucket_ends_the_credit() {
    let (mut lease, t0) = lease(10.0, 10.0, 3);
    lease.see(t0, 0.0);
    assert_eq!(take_all(&mut lease, t0), 0);
}

#[test]
fn a_reserved_batch_is_used_at_the_limits_pace() {
    let (mut lease, t0) = lease(10.0, 1.0, 20);
    assert_eq!(take_all(&mut lease, t0), 0);
    answer(&mut lease, t0, 3.0, -5.0, 0.0);
    let taken = [299, 301, 401, 501].map(|after| take_all(&mut lease, t0 + after * MOMENT));
    assert_eq!(taken, [0, 1, 1, 1]);
}

#[test]
fn unused_units_go_back_and_then_nothing_is_due() {
    let (mut lease, t0) = lease(100.0, 100.0, 10);
    take_all(&mut lease, t0);
    answer(&mut lease, t0, 8.0, 80.0, 13.0);
    assert!(lease.ask(t0 + SECOND / 2).is_none());
    assert_eq!(answer(&mut lease, t0 + 5 * SECOND, 0.0, 100.0, 0.0).owed, -8.0);
    assert!(lease.is_at_rest(t0 + 5 * SECOND));
}

#[test]
fn a_slow_answer_holds_a_call_only_briefly() {
    let (mut lease, t0) = lease(1.0, 1.0, 5);
    assert_eq!(take_all(&mut lease, t0), 0);
    lease.ask(t0).unwrap();
    assert_eq!(take_all(&mut lease, t0 + Lease::ANSWER_WITHIN), 1);
}

#[test]
fn with_no_answers_it_keeps_its_last_share_until_one_comes() {
    let (mut lease, t0) = lease(100.0, 100.0, 10);
    take_all(&mut lease, t0);
    // With the five on credit, 160 of the fleet's 200.
    answer(&mut lease, t0, 155.0, 0.0, 200.0);
    take_all(&mut lease, t0);
    lease.ask(t0).unwrap();
    lease.unanswered(t0);
    let taken: usize = (1..=1000).map(|after| take_all(&mut lease, t0 + after * MOMENT)).sum();
    assert_eq!(taken, 80);

    answer(&mut lease, t0 + SECOND, 0.0, 0.0, 200.0);
    assert_eq!((take_all(&mut lease, t0 + SECOND), lease.due(t0 + SECOND)), (0, Due::Now));
}
