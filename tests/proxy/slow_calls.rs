//! A slow call is waited for, so that seawall makes no unknown outcome of a write and loses no read.

use std::time::Duration;

use futures_util::future::join_all;

use crate::support::*;

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The answer, however long it takes, and how long that was.
async fn patiently(call: Call) -> (Answer, Duration) {
    let (mut wire, started) = (call.connect().await, Instant::now());
    call.write(&mut wire).await.unwrap();
    (wire.late_answer().await, started.elapsed())
}

fn key_in_use() -> Reply {
    error(409, "idempotency_key_in_use", "In use")
}

#[tokio::test(start_paused = true)]
async fn a_write_is_not_cut_while_its_caller_waits() {
    let writes = [
        ("", "POST", "/api/orders"),
        ("", "PUT", "/api/orders/1"),
        ("provider: slack", "POST", "/api/api/chat.postMessage"),
        ("provider: twilio", "POST", "/api/2010-04-01/Accounts/AC1/Messages.json"),
        ("provider: stripe", "POST", "/api/v1/charges"),
        ("provider: github", "POST", "/api/repos/a/b/issues"),
        ("provider: postmark", "POST", "/api/email"),
        ("provider: sendgrid", "POST", "/api/v3/mail/send"),
        ("provider: gemini", "POST", "/api/v1beta/batches"),
    ];
    for (settings, method, target) in writes {
        let upstream = Upstream::always(wait(secs(700)).then(ok("{}")));
        let seawall = InProcess::before(&upstream, settings);
        let (answer, _) = patiently(seawall.call(method, target).body("x")).await;
        assert_eq!((answer.status, upstream.count()), (200, 1), "{settings} {method}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_hangs_ends_at_the_limit_that_applies() {
    for (settings, limit) in [
        ("", 3600),
        ("timeout: { attempt: 2s }", 2),
        ("timeout: { total: 50s }", 50),
        ("timeout: { write: 5s }", 5),
        ("timeout: { attempt: 2s, write: 100s }", 100),
        ("{ provider: stripe, timeout: { total: 50s } }", 50),
    ] {
        let upstream = Upstream::always(hold());
        let (answer, took) = patiently(InProcess::before(&upstream, settings).post("/api/x")).await;
        answer.assert_error(502, "outcome_unknown");
        assert_eq!((took.as_secs(), upstream.count()), (limit, 1), "{settings}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_hangs_is_still_cut_in_time_for_its_sdk() {
    let upstream = Upstream::always(hold());
    let seawall = InProcess::before(&upstream, "provider: slack");
    let (answer, took) = patiently(seawall.post("/api/api/users.list")).await;
    assert_eq!((answer.status, took.as_secs()), (504, 25));
}

#[tokio::test(start_paused = true)]
async fn an_overdue_write_counts_against_the_breaker_only_if_its_caller_gives_up() {
    for (leaves_after, state) in [(5, "closed"), (35, "open"), (50, "closed")] {
        let upstream = Upstream::always(wait(secs(45)).then(ok("")));
        let seawall = InProcess::before(&upstream, "breaker: { failures: 1, open_for: 1h }");
        let _ = tokio::time::timeout(secs(leaves_after), patiently(seawall.post("/api/x"))).await;
        sleep(secs(1)).await;
        assert_eq!(seawall.breaker(), state, "after {leaves_after} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_in_flight_is_waited_for_at_no_cost_in_attempts_or_to_the_breaker() {
    let replies = [vec![key_in_use(); 20], vec![status(503), ok("{}")]].concat();
    let upstream = Upstream::in_turn(replies);
    let settings = "{ provider: stripe, retry: { attempts: 2 }, breaker: { failures: 2 } }";
    let seawall = InProcess::before(&upstream, settings);

    let (answer, _) = patiently(seawall.post("/api/v1/charges")).await;
    assert_eq!((answer.status, answer.is_outcome_unknown(), upstream.count()), (200, false, 22));
    assert!(upstream.gaps()[3..20].iter().all(|gap| gap.as_secs() == 2), "{:?}", upstream.gaps());
    assert_eq!(seawall.breaker(), "closed");
}

#[tokio::test(start_paused = true)]
async fn a_key_that_stays_in_flight_is_unknown_when_the_time_is_up() {
    let upstream = Upstream::always(key_in_use());
    let seawall = InProcess::before(&upstream, "{ provider: stripe, retry: { budget: 0% } }");
    let (answer, took) = patiently(seawall.post("/api/v1/charges")).await;
    assert_eq!((answer.status, answer.is_outcome_unknown()), (409, true));
    assert!((secs(70)..secs(75)).contains(&took), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn nothing_else_is_polled() {
    for (settings, target, reply, sends) in [
        (STRIPE, "/api/v1/charges", error(409, "other", "Conflict"), 5),
        (STRIPE, "/api/oauth/token", key_in_use(), 1),
        ("{ provider: stripe, retry: off }", "/api/v1/charges", key_in_use(), 1),
    ] {
        let upstream = Upstream::always(reply);
        let answer = InProcess::before(&upstream, settings).post(target).await;
        assert_eq!((answer.status, upstream.count()), (409, sends), "{settings} {target}");
    }
}

/// The status and the seconds of each of 20 reads, a second apart.
async fn reads(seawall: &InProcess) -> Vec<(u16, u64)> {
    let read = async |number| {
        tokio::time::sleep(secs(number)).await;
        let (answer, took) = patiently(seawall.get(&format!("/api/reports/{number}"))).await;
        (answer.status, took.as_secs())
    };
    join_all((0..20).map(read)).await
}

#[tokio::test(start_paused = true)]
async fn slow_reads_are_served_at_the_cost_of_one_trial() {
    let upstream = Upstream::always(wait(secs(45)).then(ok("{}")));
    let seawall = InProcess::before(&upstream, "");
    let first = reads(&seawall).await;
    assert_eq!((first[0], &first[1..]), ((200, 75), &[(200, 45); 19][..]));
    assert_eq!((reads(&seawall).await, upstream.count()), (vec![(200, 45); 20], 41));

    let written = InProcess::before(&upstream, "timeout: { attempt: 30s }");
    assert!(reads(&written).await.iter().all(|(status, _)| *status != 200));
}

#[tokio::test(start_paused = true)]
async fn reads_that_hang_are_cut_while_their_retries_are_quick() {
    let upstream = Upstream::in_turn([vec![hold(); 20], vec![ok("{}")]].concat());
    let answers = reads(&InProcess::before(&upstream, "")).await;
    assert!(answers.iter().all(|&(status, took)| status == 200 && took <= 32), "{answers:?}");
}
