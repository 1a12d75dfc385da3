//! The breaker stops calls to an upstream that is down, and harms nobody otherwise.

use crate::support::*;

/// Each call is answered with the status in its path, or hangs.
fn obedient() -> Upstream {
    Upstream::with(|seen| seen.target[1..].parse().map_or(hold(), status))
}

/// Makes calls one after another, and asserts that each reached the upstream.
async fn get_in_turn(seawall: &impl Front, statuses: &[u16]) {
    for &code in statuses {
        let answer = seawall.get(&format!("/api/{code}")).await;
        assert_eq!((answer.status, answer.source()), (code, None));
    }
}

const OPENS_BRIEFLY: &str = "{ retry: off, breaker: { failures: 2, open_for: 300ms } }";

async fn half_open(upstream: &Upstream) -> InProcess {
    let seawall = InProcess::before(upstream, OPENS_BRIEFLY);
    get_in_turn(&seawall, &[503, 503]).await;
    refuses_for_300_ms(&seawall).await;
    assert_eq!(seawall.breaker(), "half_open");
    seawall
}

async fn refuses_for_300_ms(seawall: &InProcess) {
    for step in [299, 1] {
        seawall.get("/api/200").await.assert_error(503, "circuit_open");
        sleep(ms(step)).await;
    }
}

#[tokio::test]
async fn five_failed_calls_open_it_and_it_then_refuses_at_once() {
    let upstream = obedient();
    let settings = "{ retry: { base_delay: 1ms }, breaker: { open_for: 1min } }";
    let seawall = Seawall::before(&upstream, settings).await;
    get_in_turn(&seawall, &[503; 4]).await;
    assert_eq!(seawall.breaker().await, "closed");
    get_in_turn(&seawall, &[503]).await;
    assert_eq!(seawall.breaker().await, "open");

    let refused = seawall.get("/api/503").await;
    refused.assert_error(503, "circuit_open");
    assert_eq!((refused.attempts(), refused.is_outcome_unknown()), (0, false));
    assert!((30..=60).contains(&refused.retry_after()));
    assert_eq!(upstream.count(), 15);
    assert_eq!(seawall.metric(r#"seawall_shielded_total{reason="circuit_open"}"#).await, 1.0);
    assert_eq!(seawall.metric("seawall_breaker_opened_total").await, 1.0);
}

#[tokio::test]
async fn callers_mistakes_neither_open_it_nor_reset_its_count() {
    let upstream = obedient();
    let seawall = Seawall::before(&upstream, "{ retry: off, breaker: { open_for: 1min } }").await;
    get_in_turn(&seawall, &[400; 50]).await;
    get_in_turn(&seawall, &[200]).await;
    get_in_turn(&seawall, &[400, 503].repeat(5)).await;
    assert_eq!(seawall.breaker().await, "open");
}

#[tokio::test]
async fn a_high_failure_rate_opens_it_with_no_long_run() {
    let upstream = obedient();
    let settings = "{ retry: off, breaker: { failures: off, min_calls: 9, open_for: 1min } }";
    let seawall = Seawall::before(&upstream, settings).await;
    get_in_turn(&seawall, &[200, 503, 503].repeat(3)).await;
    assert_eq!(seawall.breaker().await, "open");
}

#[tokio::test(start_paused = true)]
async fn a_good_probe_closes_it_and_a_bad_one_reopens_it() {
    let upstream = obedient();
    let seawall = half_open(&upstream).await;
    get_in_turn(&seawall, &[503]).await;
    assert_eq!(seawall.breaker(), "open");
    refuses_for_300_ms(&seawall).await;
    get_in_turn(&seawall, &[200]).await;
    assert_eq!((seawall.breaker(), upstream.count()), ("closed", 4));
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_comes_with_a_probe_shares_its_fate() {
    for (code, served, sent) in [(200, 20, 20), (503, 0, 1)] {
        let upstream = Upstream::always(status(503));
        let seawall = InProcess::before(&upstream, "retry: off");
        get_in_turn(&seawall, &[503; 5]).await;
        upstream.now([wait(ms(5)).then(status(code))]);
        sleep(ms(500)).await;

        let began = Instant::now();
        let answers = together(vec![seawall.get("/api/503"); 20]).await;
        assert_eq!(answers.iter().filter(|it| it.status == 200).count(), served);
        assert_eq!(upstream.count(), 5 + sent);
        assert!(began.elapsed() < ms(50));
    }
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_hangs_is_joined_by_another_and_by_no_crowd() {
    let upstream = obedient();
    let seawall = half_open(&upstream).await;
    let _probe = seawall.get("/api/hang").spawn();
    upstream.held().await;
    refuses_for_300_ms(&seawall).await;
    get_in_turn(&seawall, &[200]).await;
    assert_eq!((seawall.breaker(), upstream.count()), ("closed", 4));
}

#[tokio::test]
async fn a_probe_that_is_cancelled_or_gets_a_404_makes_way_for_another() {
    let upstream = obedient();
    let seawall = Seawall::before(&upstream, OPENS_BRIEFLY).await;
    get_in_turn(&seawall, &[503, 503]).await;
    seawall.breaker_becomes("half_open").await;
    let probe = seawall.get("/api/hang").spawn();
    upstream.held().await;
    probe.hang_up().await;
    seawall.comes_to_rest().await;

    get_in_turn(&seawall, &[404]).await;
    assert_eq!(seawall.breaker().await, "half_open");
    get_in_turn(&seawall, &[200]).await;
    assert_eq!(seawall.breaker().await, "closed");
}

#[tokio::test]
async fn a_late_success_from_before_the_trip_does_not_close_it() {
    let upstream = obedient();
    let settings = "{ retry: off, breaker: { failures: 2, open_for: 1min } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let slow = seawall.get("/api/hang").spawn();
    let held = upstream.held().await;
    get_in_turn(&seawall, &[503, 503]).await;

    held.send(ok(""));
    assert_eq!(slow.await.status, 200);
    seawall.get("/api/200").await.assert_error(503, "circuit_open");
}

#[tokio::test]
async fn quick_failures_between_slow_successes_do_not_open_it() {
    let upstream = obedient();
    let seawall = Seawall::before(&upstream, "retry: off").await;
    let mut slow = Vec::new();
    for _ in 0..8 {
        slow.push((seawall.get("/api/hang").spawn(), upstream.held().await));
        let quick = seawall.get("/api/hang").spawn();
        upstream.held().await.send(status(503));
        assert_eq!(quick.await.source(), None);
    }
    assert_eq!(seawall.breaker().await, "closed");
}

#[tokio::test]
async fn one_poison_request_does_not_open_it_for_the_rest() {
    let upstream = obedient();
    let seawall =
        Seawall::before(&upstream, "retry: { attempts: 8, base_delay: 1ms, multiplier: 1 }").await;
    for _ in 0..8 {
        assert!(seawall.get("/api/500").await.status >= 500);
        get_in_turn(&seawall, &[200, 200]).await;
    }
    assert_eq!(seawall.metric("seawall_breaker_opened_total").await, 0.0);
}

#[tokio::test]
async fn one_model_that_is_down_leaves_the_others_served() {
    let upstream =
        Upstream::with(|seen| if seen.json()["model"] == "down" { status(503) } else { ok("{}") });
    let policy = Policy::api(&upstream, OPENAI).set("defaults: { breaker: { open_for: 1min } }");
    let seawall = policy.start().await;
    for _ in 0..5 {
        let answer = seawall.chat("down").await;
        assert_eq!((answer.status, answer.source()), (503, None));
    }
    seawall.chat("down").await.assert_error(503, "circuit_open");
    assert_eq!(seawall.chat("up").await.status, 200);
    assert_eq!(seawall.breaker().await, "open");
}

#[tokio::test(start_paused = true)]
async fn timeouts_in_turn_open_it_though_they_outlast_its_window() {
    let upstream = obedient();
    let settings = "
        retry: off
        timeout: { attempt: 500ms }
        breaker: { window: 1s, open_for: 1min }";
    let seawall = InProcess::before(&upstream, settings);
    for _ in 0..5 {
        seawall.get("/api/hang").await.assert_error(504, "upstream_timeout");
    }
    seawall.get("/api/hang").await.assert_error(503, "circuit_open");
    assert_eq!(upstream.count(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_breaker_that_nobody_calls_closes() {
    let upstream = obedient();
    let settings = "{ retry: off, breaker: { failures: 1, window: 1s, open_for: 100ms } }";
    let seawall = InProcess::before(&upstream, settings);
    get_in_turn(&seawall, &[503]).await;
    assert_eq!(seawall.metric("seawall_breaker_opened_total"), 1.0);
    for (step, state) in [(99, "open"), (1, "half_open"), (999, "half_open"), (1, "closed")] {
        sleep(ms(step)).await;
        assert_eq!(seawall.breaker(), state);
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_blip_fails_nobody_and_opens_nothing() {
    let upstream = Upstream::always(status(503));
    let settings = "retry: { attempts: 6, base_delay: 300ms, jitter: 0% }";
    let seawall = InProcess::before(&upstream, settings);
    let calls = tokio::spawn(together(vec![seawall.get("/api/x"); 20]));
    sleep(ms(100)).await;
    assert_eq!((seawall.breaker(), upstream.count()), ("closed", 20));
    upstream.now([ok("")]);

    assert!(calls.await.unwrap().iter().all(|answer| answer.status == 200));
    assert_eq!((seawall.metric("seawall_breaker_opened_total"), upstream.count()), (0.0, 40));
}

#[tokio::test(start_paused = true)]
async fn new_calls_hold_back_while_those_that_would_trip_it_are_retrying() {
    let upstream = Upstream::always(status(503).body("down"));
    let settings = "{ retry: { base_delay: 300ms, jitter: 0% }, breaker: { failures: 5 } }";
    let seawall = InProcess::before(&upstream, settings);
    // A little apart, so that it is certain which of them is first to retry.
    let mut early = Vec::new();
    for _ in 0..5 {
        early.push(seawall.get("/api/x").spawn());
        sleep(ms(10)).await;
    }
    assert_eq!((seawall.breaker(), upstream.count()), ("closed", 5));

    let late = together(vec![seawall.get("/api/x"); 50]).await;
    assert!(late.iter().all(|late| late.status == 503));
    for early in early {
        let early = early.await;
        assert_eq!((early.status, early.text()), (503, "down"));
    }
    // Beside the first attempts, only probes: a few a second.
    assert!(upstream.count() <= 15, "{}", upstream.count());
    assert_eq!(seawall.breaker(), "open");
}

#[tokio::test(start_paused = true)]
async fn one_callers_hasty_timeout_does_not_open_it_for_the_rest() {
    let upstream = obedient();
    let seawall = InProcess::before(&upstream, "breaker: { open_for: 1min }");
    for _ in 0..8 {
        let hasty = seawall.get("/api/hang").header("seawall-timeout", "20ms").await;
        hasty.assert_error(504, "upstream_timeout");
    }
    get_in_turn(&seawall, &[200]).await;
    assert_eq!(upstream.count(), 9);
}

#[tokio::test(start_paused = true)]
async fn a_callers_fair_timeout_still_counts() {
    let upstream = obedient();
    let settings = "{ timeout: { attempt: 1s }, breaker: { failures: 1, open_for: 1min } }";
    let seawall = InProcess::before(&upstream, settings);
    let answer = seawall.get("/api/hang").header("seawall-timeout", "500ms").await;
    answer.assert_error(504, "upstream_timeout");
    assert_eq!((seawall.breaker(), upstream.count()), ("open", 1));
}

#[tokio::test(start_paused = true)]
async fn time_spent_in_line_is_not_held_against_the_upstream() {
    let upstream = Upstream::in_turn([events().then(chunk("data: 1\n\n")).then(hold()), hold()]);
    let settings = "{ concurrency: { max: 1 }, timeout: { total: 2s }, breaker: { failures: 1 } }";
    let seawall = InProcess::before(&upstream, settings);
    let stream = seawall.get("/api/stream").open().await;
    let late = seawall.get("/api/late").spawn();
    sleep(ms(1400)).await;
    assert_eq!((seawall.waiting(), upstream.count()), (1, 1));
    drop(stream);
    late.await.assert_error(504, "upstream_timeout");
    assert_eq!((seawall.breaker(), upstream.count()), ("closed", 2));
}

#[tokio::test(start_paused = true)]
async fn a_last_attempt_with_no_time_does_not_excuse_the_earlier_ones() {
    let upstream = obedient();
    let settings = "{ timeout: { attempt: 1s, total: 1300ms }, breaker: { failures: 1 } }";
    let seawall = InProcess::before(&upstream, settings);
    seawall.get("/api/hang").await.assert_error(504, "upstream_timeout");
    assert_eq!((seawall.breaker(), upstream.count()), ("open", 2));
}
