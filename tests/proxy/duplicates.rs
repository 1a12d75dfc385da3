//! A write that may have happened is never repeated, unless repeating it is harmless.

use crate::support::*;

#[tokio::test]
async fn a_text_that_may_have_gone_out_is_sent_once_and_reported_unknown() {
    let mishaps = [
        (hold(), 502),
        (reset(), 502),
        (close(), 502),
        (raw("HTTP/1.1 20").then(close()), 502),
        (twilio_error(500, 20500), 500),
    ];
    for (mishap, expected) in mishaps {
        let upstream = Upstream::in_turn([mishap, status(201)]);
        let policy = Policy::api(&upstream, TWILIO);
        let seawall = policy.upstream("api", &upstream, "timeout: { attempt: 1s }").start().await;

        let answer = seawall.text_message("+1", "+2").await;
        assert!(answer.is_outcome_unknown(), "{answer:?}");
        assert_eq!((answer.status, answer.attempts(), upstream.count()), (expected, 1, 1));
    }
}

#[tokio::test]
async fn a_write_is_retried_when_the_connection_was_refused() {
    let upstream = Upstream::down();
    let retry = "retry: { attempts: 10, base_delay: 100ms }";
    let seawall = Seawall::before(&upstream, retry).await;
    let call = seawall.post("/api/orders").spawn();
    let refused = r#"seawall_attempts_total{rule="unreachable"}"#;
    eventually("a refused connection", async || seawall.metric(refused).await > 0.0).await;
    upstream.come_up();

    let answer = call.await;
    assert_eq!((answer.status, answer.is_outcome_unknown(), upstream.count()), (200, false, 1));
}

#[tokio::test]
async fn a_write_that_never_left_is_not_reported_unknown() {
    let upstream = Upstream::down();
    let seawall = Seawall::before(&upstream, PLAIN).await;
    let answer = seawall.post("/api/orders").await;
    answer.assert_error(502, "upstream_unreachable");
    assert!(!answer.is_outcome_unknown());
}

#[tokio::test]
async fn a_write_that_the_provider_rejected_unprocessed_is_sent_again() {
    for rejection in [twilio_error(503, 20503), twilio_error(429, 20429)] {
        let upstream = Upstream::in_turn([rejection, status(201)]);
        let seawall = Seawall::before(&upstream, TWILIO).await;
        let answer = seawall.text_message("+1", "+2").await;
        assert_eq!(
            (answer.status, answer.attempts(), answer.is_outcome_unknown()),
            (201, 2, false)
        );
    }
}

#[tokio::test]
async fn a_503_is_retried_only_where_a_repeat_is_harmless() {
    let upstream = Upstream::always(status(503));
    let settings = "
        retry: { base_delay: 1ms }
        breaker: off
        routes:
          - { name: search, match: POST /search, effect: none }
          - { name: trigger, match: GET /trigger, effect: write }
          - { name: alarm, match: POST /alarm, retry: { risk_duplicates: true } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let calls = [
        ("POST", "/api/orders", 1, true),
        ("PATCH", "/api/orders", 1, true),
        ("GET", "/api/trigger", 1, true),
        ("GET", "/api/orders", 3, false),
        ("POST", "/api/search", 3, false),
        ("PUT", "/api/orders", 3, true),
        ("DELETE", "/api/orders", 3, true),
        ("POST", "/api/alarm", 3, true),
    ];
    for (method, target, sends, unknown) in calls {
        let before = upstream.count();
        let answer = seawall.call(method, target).await;
        let got = (upstream.count() - before, answer.is_outcome_unknown());
        assert_eq!(got, (sends, unknown), "{method} {target}");
    }
}

#[tokio::test]
async fn a_key_that_nobody_honours_does_not_make_a_write_safe() {
    let upstream = Upstream::always(status(503));
    let seawall = Seawall::before(&upstream, PLAIN).await;
    seawall.post("/api/orders").header("idempotency-key", "k1").await;
    assert_eq!((upstream.count(), upstream.last().header("idempotency-key")), (1, Some("k1")));
}

#[tokio::test]
async fn a_pooled_connection_that_closed_while_idle_goes_unnoticed() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "retry: off").await;
    let mut wire = Wire::connect(seawall.address).await;
    for _ in 0..20 {
        assert_eq!(seawall.post("/api/orders").on(&mut wire).await.unwrap().status, 200);
        upstream.disconnect().await;
    }
    assert_eq!(upstream.count(), 20);
}

#[tokio::test]
async fn a_call_lost_on_a_reused_connection_is_resent_only_if_safe() {
    for (method, sends, expected) in [("POST", 1, 502), ("PUT", 2, 200)] {
        let upstream = Upstream::in_turn([ok(""), close(), ok("")]);
        let seawall = Seawall::before(&upstream, PLAIN).await;
        let mut wire = Wire::connect(seawall.address).await;
        seawall.get("/api/warm").on(&mut wire).await.unwrap();

        let answer = seawall.call(method, "/api/orders").body("x").on(&mut wire).await.unwrap();
        assert_eq!((answer.status, upstream.count() - 1), (expected, sends), "{method}");
        assert_eq!(answer.is_outcome_unknown(), method == "POST");
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_keeps_off_a_connection_that_may_be_going_stale() {
    let upstream = Upstream::always(ok(""));
    let seawall = InProcess::before(&upstream, "");
    let (read, write) = (seawall.get("/api/orders"), seawall.post("/api/orders"));
    read.clone().await;
    for (idle, call, connection) in [(1000, &write, 0), (1001, &read, 0), (1001, &write, 1)] {
        sleep(ms(idle)).await;
        assert_eq!(call.clone().await.status, 200);
        assert_eq!(upstream.last().connection, connection, "{} after {idle} ms", call.method);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_keeps_off_a_connection_that_its_server_says_it_will_soon_close() {
    let upstream = Upstream::always(ok("").header("keep-alive", "timeout=1"));
    let seawall = InProcess::before(&upstream, "");
    seawall.get("/api/warm").await;
    for (idle, connection) in [(499, 0), (500, 1)] {
        sleep(ms(idle)).await;
        assert_eq!(seawall.post("/api/orders").await.status, 200);
        assert_eq!(upstream.last().connection, connection, "after {idle} ms");
    }
}

#[tokio::test]
async fn a_charge_keeps_one_key_across_its_attempts() {
    let upstream = Upstream::in_turn([reset(), status(503), ok("{}")]);
    let seawall = Seawall::before(&upstream, STRIPE).await;
    let answer = seawall.charge().await;
    assert_eq!((answer.status, answer.is_outcome_unknown()), (200, false));
    seawall.charge().await;
    seawall.charge().header("idempotency-key", "mine").await;

    let seen = upstream.seen();
    let keys = Vec::from_iter(seen.iter().map(|seen| seen.header("idempotency-key").unwrap()));
    assert_eq!((keys[1], keys[2], keys[4]), (keys[0], keys[0], "mine"));
    assert_ne!(keys[3], keys[0]);
}

#[tokio::test]
async fn a_timed_out_charge_stays_unknown_when_its_retry_is_throttled() {
    let upstream = Upstream::in_turn([hold(), error(429, "rate_limit", "Too many requests")]);
    let settings = "
        provider: stripe
        retry: { attempts: 2, base_delay: 1ms }
        timeout: { attempt: 1s, total: 30s }";
    let seawall = Seawall::before(&upstream, settings).await;

    let answer = seawall.charge().await;
    assert_eq!((answer.status, answer.is_outcome_unknown()), (429, true));
    assert_eq!(answer.header("idempotency-key"), upstream.last().header("idempotency-key"));
}

#[tokio::test]
async fn a_definite_refusal_ends_the_doubt_about_a_charge() {
    let upstream = Upstream::in_turn([reset(), error(402, "card_declined", "Declined")]);
    let seawall = Seawall::before(&upstream, STRIPE).await;
    let answer = seawall.charge().await;
    assert_eq!((answer.class(), answer.is_outcome_unknown()), ("business", false));
}

#[tokio::test]
async fn the_callers_deadline_does_not_cut_a_write_short() {
    let upstream = Upstream::always(wait(ms(1500)).then(ok("done")));
    let seawall = Seawall::before(&upstream, "").await;
    let calls = [seawall.post("/api/orders"), seawall.get("/api/orders")];
    let answers = together(calls.map(|call| call.header("seawall-timeout", "1s"))).await;
    assert_eq!(answers[0].text(), "done");
    answers[1].assert_error(504, "upstream_timeout");
}

#[tokio::test]
async fn no_write_starts_with_little_of_its_time_left() {
    let upstream = Upstream::in_turn([throttle(2500), ok("")]);
    let seawall = Seawall::before(&upstream, "").await;
    let answer = seawall.post("/api/orders").header("seawall-timeout", "3s").await;
    assert_eq!((answer.status, answer.is_outcome_unknown(), upstream.count()), (429, false, 1));
}

#[tokio::test]
async fn an_upload_that_breaks_off_is_never_delivered_as_whole() {
    let upstream = Upstream::always(ok(""));
    let policy = Policy::api(&upstream, "").set("limits: { replay: 64KiB }");
    let seawall = policy.start().await;
    for size in [KIB, MIB] {
        let mut wire = Wire::connect(seawall.address).await;
        wire.write(seawall.post("/api/broken").chunked().head()).await.unwrap();
        wire.write(encode_chunk(&noise(size))).await.unwrap();
    }
    seawall.metric_reaches("seawall_connections", 0).await;
    seawall.comes_to_rest().await;
    seawall.get("/api/next").await;
    assert_eq!(upstream.targets(), ["/next"]);
}

#[tokio::test]
async fn a_response_is_resent_unless_it_extends_a_conversation() {
    let alone = r#"{"model":"m","input":"Hi"}"#;
    let in_conversation = r#"{"model":"m","input":"Hi","conversation":"conv_1"}"#;
    for (body, expected) in [(alone, (200, false, 2)), (in_conversation, (500, true, 1))] {
        let upstream = Upstream::in_turn([status(500), ok("{}")]);
        let seawall = Seawall::before(&upstream, OPENAI).await;
        let answer = seawall.post("/api/v1/responses").body(body).await;
        assert_eq!((answer.status, answer.is_outcome_unknown(), upstream.count()), expected);
    }
}

#[tokio::test]
async fn a_call_whose_reply_is_lost_is_resent_only_if_its_tools_are_harmless() {
    let cases = [
        (json!({ "tools": [{ "name": "f" }, { "type": "web_search_20250305" }] }), (200, false, 2)),
        (json!({ "mcp_servers": [{ "type": "url" }] }), (502, true, 1)),
        (json!({ "tools": [{ "type": "send_mail_20280101" }] }), (502, true, 1)),
    ];
    for (body, expected) in cases {
        let upstream = Upstream::in_turn([reset(), ok("{}")]);
        let seawall = Seawall::before(&upstream, ANTHROPIC).await;
        let answer = seawall.post("/api/v1/messages").json(body).await;
        assert_eq!((answer.status, answer.is_outcome_unknown(), upstream.count()), expected);
    }
}
