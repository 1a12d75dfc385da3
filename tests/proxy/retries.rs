//! Trouble makes less traffic, not more.

use std::time::SystemTime;

use crate::support::*;

#[tokio::test]
async fn a_retry_has_the_very_headers_of_the_first_send() {
    let upstream = Upstream::in_turn([status(503), ok("")]);
    let seawall = Seawall::before(&upstream, "retry: { base_delay: 1ms }").await;
    let call = seawall.get("/api/x").header("x-tag", "b").header("x-empty", "");
    let call = call.header("x-name", "Zoë\tB").header("x-tag", "a").bearer(&"k".repeat(9000));
    assert_eq!(call.await.attempts(), 2);
    let [first, second] = &upstream.seen()[..] else { panic!("not two sends") };
    assert!(first.headers.iter().eq(&second.headers), "{:?}", second.headers);
    assert!(second.headers.get_all("x-tag").iter().eq(["b", "a"]));
}

#[tokio::test]
async fn the_delay_grows_with_each_attempt() {
    let upstream = Upstream::always(status(503));
    let retry = "retry: { attempts: 4, base_delay: 40ms, multiplier: 3, jitter: 0% }";
    Seawall::before(&upstream, retry).await.get("/api/x").await;
    let gaps = upstream.gaps();
    assert!(gaps[0] >= ms(40) && gaps[1] >= ms(120) && gaps[2] >= ms(360), "{gaps:?}");
    assert_eq!(gaps.len(), 3);
}

#[tokio::test]
async fn no_retry_comes_before_the_time_that_the_provider_asked_for() {
    let wait_out = async |reply: Reply, least| {
        let upstream = Upstream::in_turn([reply, ok("")]);
        let retry = "retry: { base_delay: 1ms, max_delay: 10ms }";
        assert_eq!(Seawall::before(&upstream, retry).await.get("/api/x").await.status, 200);
        assert!(upstream.gaps()[0] >= ms(least), "{:?}", upstream.gaps());
    };
    // The provider's clock is far off ours, so the date must count from its own `date`.
    let at = |seconds: u64| httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + ms(1000 * seconds));
    let dated = status(429).header("date", at(1_000_000)).header("retry-after", at(1_000_001));
    tokio::join!(
        wait_out(status(429).header("retry-after", 1), 1000),
        wait_out(status(503).header("retry-after", 1), 1000),
        wait_out(status(429).header("retry-after", "0.7"), 700),
        wait_out(throttle(600).header("retry-after", 0), 600),
        wait_out(dated, 1000),
    );
}

#[tokio::test]
async fn a_wait_that_cannot_fit_is_answered_at_once_and_holds_no_other_call() {
    for wait in ["86400", &"9".repeat(30)] {
        let upstream = Upstream::in_turn([status(429).header("retry-after", wait), ok("")]);
        let seawall = Seawall::before(&upstream, "throttle: { max_wait: 300ms }").await;

        let answer = seawall.get("/api/x").await;
        assert_eq!((answer.header("retry-after"), answer.attempts()), (Some(wait), 1));
        assert_eq!(seawall.get("/api/x").await.status, 200);
    }
}

#[tokio::test]
async fn a_wait_that_makes_no_sense_gives_way_to_backoff() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "retry: { base_delay: 50ms, jitter: 0% }").await;
    for (code, junk) in [(429, "-1"), (429, "soon"), (503, "NaN"), (503, ""), (503, "-1")] {
        upstream.now([status(code).header("retry-after", junk), ok("")]);
        assert_eq!(seawall.get("/api/x").bearer(junk).await.attempts(), 2, "{junk}");
        assert!(upstream.gaps().pop().unwrap() >= ms(50), "{junk}");
    }
}

#[tokio::test]
async fn the_budget_holds_retries_to_a_share_of_the_traffic() {
    let upstream = Upstream::always(status(503));
    let settings = "{ retry: { base_delay: 0ms, budget: 10% }, breaker: off }";
    let seawall = Seawall::before(&upstream, settings).await;
    let started = Instant::now();
    for round in 0..10 {
        let answers = together(vec![seawall.get(&format!("/api/x?round={round}")); 40]).await;
        assert!(answers.iter().all(|answer| answer.status == 503 && answer.source().is_none()));
    }

    let retries = upstream.count() as u64 - 400;
    let refilled = started.elapsed().as_secs();
    assert!((100..=40 + 100 + refilled).contains(&retries), "{retries}");
    assert!(seawall.metric(r#"seawall_retries_stopped_total{reason="budget"}"#).await > 0.0);
}

#[tokio::test]
async fn a_hung_read_is_cut_and_tried_again() {
    let upstream = Upstream::in_turn([hold(), ok("second")]);
    let settings = "{ timeout: { attempt: 1s }, retry: { base_delay: 1ms } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let started = Instant::now();
    assert_eq!(seawall.get("/api/x").await.text(), "second");
    assert!(started.elapsed() >= ms(1000));
    upstream.held().await.abandoned().await;
}

#[tokio::test]
async fn the_total_timeout_covers_all_attempts_and_waits() {
    let upstream = Upstream::always(status(503));
    let settings = "
        timeout: { total: 1s }
        retry: { attempts: 10, base_delay: 400ms, multiplier: 1, jitter: 0% }";
    let answer = Seawall::before(&upstream, settings).await.get("/api/x").await;
    assert!(answer.status >= 503 && upstream.count() <= 3, "{answer:?}");
}

#[tokio::test]
async fn a_callers_timeout_must_make_sense() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "").await;
    for junk in ["soon", "-1", "NaN"] {
        seawall
            .get("/api/x")
            .header("seawall-timeout", junk)
            .await
            .assert_error(400, "bad_request");
    }
    assert_eq!(upstream.count(), 0);
    assert_eq!(seawall.get("/api/x").header("seawall-timeout", "9999years").await.status, 200);
}

#[tokio::test]
async fn a_compute_call_is_cancelled_when_its_caller_leaves() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, OPENAI).await;
    let call = seawall.chat("m").spawn();
    let held = upstream.held().await;
    call.hang_up().await;

    held.abandoned().await;
    seawall.comes_to_rest().await;
    seawall.metric_reaches("seawall_cancelled_total", 1).await;
    assert_eq!((upstream.count(), seawall.metric("seawall_requests_total").await), (1, 0.0));
}

#[tokio::test]
async fn no_new_attempt_starts_for_a_caller_that_has_left() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, STRIPE).await;
    let call = seawall.charge().spawn();
    let held = upstream.held().await;
    call.hang_up().await;
    seawall.metric_reaches("seawall_connections", 0).await;

    held.send(status(503));
    seawall.comes_to_rest().await;
    sleep(ms(200)).await;
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn an_http2_caller_that_resets_its_stream_cancels_the_providers() {
    let upstream = Upstream::always(hold()).http2(100);
    let seawall = Seawall::before(&upstream, "http2: true").await;
    let connection = Http2::connect(seawall.address).await;
    let call = tokio::spawn(connection.clone().send(seawall.get("/api/x")));
    let held = upstream.held().await;
    call.abort();

    held.abandoned().await;
    seawall.comes_to_rest().await;
}
