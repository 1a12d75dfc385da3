//! A client's own retries neither multiply seawall's nor are taken away for nothing.

use crate::support::*;

const HEADER: &str = "x-should-retry";

fn chat(seawall: &InProcess) -> Call {
    seawall.post("/api/v1/chat/completions").json(json!({ "model": "m" }))
}

#[tokio::test(start_paused = true)]
async fn a_final_failure_switches_the_sdks_own_retries_off() {
    let upstream = Upstream::always(status(503).header(HEADER, "true").body("down"));
    let answer = chat(&InProcess::before(&upstream, OPENAI)).await;
    assert_eq!((answer.status, answer.text(), answer.attempts()), (503, "down", 3));
    assert_eq!((answer.header(HEADER), upstream.count()), (Some("false"), 3));
}

#[tokio::test(start_paused = true)]
async fn a_client_that_ignores_the_header_gets_one_attempt_for_each_retry() {
    for code in [500, 429] {
        let upstream = Upstream::always(status(code));
        let seawall = InProcess::before(&upstream, "provider: openai");
        assert_eq!(chat(&seawall).await.attempts(), 3);
        for backoff in [2000, 4000] {
            sleep(ms(backoff)).await;
            let answer = chat(&seawall).await;
            assert_eq!((answer.status, answer.attempts()), (code, 1));
            assert_eq!(answer.header("seawall-stopped"), Some("client_retry"));
            assert_eq!(answer.header(HEADER), None);
        }
        upstream.now([ok("")]);
        assert_eq!((chat(&seawall).await.status, upstream.count()), (200, 6));
    }
}

#[tokio::test(start_paused = true)]
async fn any_other_call_keeps_its_attempts() {
    let upstream = Upstream::always(status(500));
    let seawall = InProcess::before(&upstream, "{ effect: none, breaker: off }");
    let call = || seawall.post("/api/x").body("a");
    let others = [
        call(),
        call().body("b"),
        call().bearer("another"),
        call().header("x-tenant", "another"),
        call().header("idempotency-key", "1"),
        seawall.post("/api/x?page=2").body("a"),
    ];
    for other in others {
        assert_eq!(other.await.attempts(), 3);
    }
    sleep(ms(10_000)).await;
    assert_eq!(call().await.attempts(), 3, "too late for a retry");
    upstream.now([ok(""), status(500), ok("")]);
    assert_eq!(call().await.attempts(), 1);
    assert_eq!(call().await.attempts(), 2, "a success has ended the run");
}

#[tokio::test(start_paused = true)]
async fn a_call_with_no_body_is_a_retry_only_after_a_backoff() {
    let upstream = Upstream::always(status(500));
    let seawall = InProcess::before(&upstream, "breaker: off");
    for (gap, attempts) in [(0, 3), (0, 3), (300, 3), (500, 1), (1000, 1)] {
        sleep(ms(gap)).await;
        assert_eq!(seawall.get("/api/x").await.attempts(), attempts, "{gap}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_sdk_keeps_its_retries_where_seawall_has_not_made_them() {
    let later = || status(429).header("retry-after", 45);
    for (settings, reply) in [
        ("retry: off", status(500)),
        ("retry: off", status(409)),
        ("retry: off", reset()),
        ("retry: { attempts: 1 }", status(429)),
        ("timeout: { total: 500ms }", status(500)),
        ("timeout: { attempt: 5s, total: 5s }", hold()),
        ("errors: passthrough", later()),
    ] {
        let upstream = Upstream::always(reply);
        let seawall = InProcess::before(&upstream, &format!("{{ provider: openai, {settings} }}"));
        let answer = chat(&seawall).await;
        assert_eq!((answer.header(HEADER), answer.attempts()), (None, 1), "{settings}");
    }

    let upstream = Upstream::always(status(400).header(HEADER, "true"));
    let seawall = InProcess::before(&upstream, "{ provider: openai, retry: off }");
    assert_eq!(chat(&seawall).await.header(HEADER), Some("true"));

    let upstream = Upstream::always(status(500));
    let seawall = InProcess::before(&upstream, "provider: openai");
    let answer = chat(&seawall).header("x-stainless-timeout", "0.5").await;
    assert_eq!((answer.header(HEADER), answer.attempts()), (None, 1));
}

#[tokio::test]
async fn the_sdk_resends_a_body_that_seawall_could_not_keep() {
    let upstream = Upstream::always(status(429));
    let policy = Policy::api(&upstream, OPENAI).set("limits: { replay: 1KiB }");
    let answer = policy.start().await.chat(&"m".repeat(2 * KIB)).await;
    assert_eq!(answer.header("seawall-stopped"), Some("body_too_large"));
    assert_eq!(answer.header(HEADER), None);
}

#[tokio::test(start_paused = true)]
async fn the_sdk_is_stopped_from_a_duplicate_even_with_retries_off() {
    let upstream = Upstream::always(status(500));
    let seawall = InProcess::before(&upstream, "{ provider: openai, retry: off }");
    assert_eq!(seawall.post("/api/v1/batches").await.header(HEADER), Some("false"));

    let seawall = InProcess::before(&upstream, "{ provider: stripe, retry: off }");
    let unkeyed = seawall.post("/api/v1/charges");
    let keyed = unkeyed.clone().header("idempotency-key", "1");
    assert_eq!(keyed.await.header("stripe-should-retry"), None);
    assert_eq!(unkeyed.await.header("stripe-should-retry"), Some("false"));
}

#[tokio::test(start_paused = true)]
async fn the_sdk_is_stopped_from_a_wait_that_nobody_wants() {
    for (wait, timeout) in [(3600, None), (45, Some("5s"))] {
        let upstream = Upstream::always(status(429).header("retry-after", wait));
        let call = chat(&InProcess::before(&upstream, OPENAI));
        let call = timeout.into_iter().fold(call, |call, it| call.header("seawall-timeout", it));
        assert_eq!(call.await.header(HEADER), Some("false"));
    }
}
