//! Seawall's own errors, the envelope, and correlation ids.

use crate::support::*;

#[tokio::test]
async fn an_own_error_says_what_happened_and_holds_no_internals() {
    let upstream = Upstream::down();
    let answer = Seawall::before(&upstream, PLAIN).await.get("/api/x").await;
    answer.assert_error(502, "upstream_unreachable");
    assert_eq!(
        (answer.class(), answer.header("content-type")),
        ("transient", Some("application/json"))
    );

    let error = &answer.json()["error"];
    assert!(error["type"].is_string() && error["message"].is_string());
    assert_eq!(error["correlationId"].as_str(), answer.header("x-correlation-id"));
    assert!(!answer.text().contains("127.0.0.1") && !answer.text().contains("os error"));
}

#[tokio::test]
async fn a_lost_answer_is_told_apart_by_whether_the_call_had_an_effect() {
    let upstream = Upstream::always(reset());
    let seawall = Seawall::before(&upstream, PLAIN).await;
    seawall.get("/api/x").await.assert_error(502, "upstream_failed");
    seawall.post("/api/x").await.assert_error(502, "outcome_unknown");
}

#[tokio::test]
async fn own_errors_take_the_shape_that_each_sdk_reads() {
    let upstream = Upstream::down();
    let providers = ["openai", "anthropic", "stripe", "twilio", "postmark"];
    let policy = providers.iter().fold(Policy::new(), |policy, name| {
        let settings =
            format!("{{ provider: {name}, retry: off, breaker: {{ failures: 1, open_for: 1h }} }}");
        policy.upstream(name, &upstream, &settings)
    });
    let seawall = policy.start().await;
    let call = |name| seawall.get(&format!("/{name}/x")).header("x-correlation-id", "id-1");

    let headers = [
        ("openai", "x-request-id", "x-should-retry"),
        ("anthropic", "request-id", "x-should-retry"),
        ("stripe", "request-id", "stripe-should-retry"),
    ];
    for (name, id, retry) in headers {
        let answer = call(name).await;
        assert_eq!((answer.header(id), answer.header(retry)), (Some("id-1"), Some("false")));
    }
    for (name, number, message) in
        [("twilio", "code", "message"), ("postmark", "ErrorCode", "Message")]
    {
        let (unreachable, open) = (call(name).await.json(), call(name).await.json());
        assert!(open[number].is_u64() && open[message].is_string(), "{open}");
        assert_ne!(unreachable[number], open[number]);
    }
}

#[tokio::test]
async fn an_error_with_no_upstream_has_the_fields_of_every_sdk() {
    let upstream = Upstream::down();
    let answer = Seawall::before(&upstream, PLAIN).await.get("/nobody/x").await;
    answer.assert_error(404, "unknown_upstream");

    let body = answer.json();
    assert_eq!(body["message"], body["error"]["message"]);
    assert!(body["code"].is_u64() && body["ErrorCode"] == body["code"], "{body}");
    assert!(body["Message"].is_string() && body["ok"] == false, "{body}");
}

#[tokio::test]
async fn the_envelope_shows_a_customer_only_what_is_meant_for_them() {
    let upstream = Upstream::always(ok(""));
    let settings = "
        errors: envelope
        retry: off
        rules:
          - { name: declined, when: { code: declined }, class: business }
          - { name: moved, when: { code: moved }, class: permanent, user_message: Ask us. }";
    let seawall = Seawall::before(&upstream, settings).await;
    let message_for = async |reply: Reply, status| {
        upstream.now([reply]);
        let answer = seawall.get("/api/x").await;
        let error = &answer.json()["error"];
        assert_eq!((answer.status, answer.header("content-encoding")), (status, None));
        assert_eq!(error["correlationId"].as_str(), answer.header("x-correlation-id"));
        assert!(!answer.text().contains("db-7"), "{answer:?}");
        error["message"].as_str().unwrap().to_owned()
    };

    assert_eq!(message_for(error(402, "declined", "No \"funds\"."), 402).await, "No \"funds\".");
    assert_eq!(message_for(error(410, "moved", "Row gone from db-7"), 410).await, "Ask us.");
    message_for(error(400, "sql", "Bad query on db-7"), 400).await;
    message_for(status(500).header("content-encoding", "gzip").body(gzip("db-7")), 500).await;

    upstream.now([ok("db-7 is fine")]);
    assert_eq!(seawall.get("/api/x").await.text(), "db-7 is fine");
}

#[tokio::test]
async fn a_sane_correlation_id_is_kept_and_any_other_is_replaced() {
    let upstream = Upstream::always(ok("").header("x-correlation-id", "the-providers"));
    let seawall = Seawall::before(&upstream, "").await;
    let id_of = async |call: Call| call.await.header("x-correlation-id").unwrap().to_owned();
    let with_id = |target, id: &str| seawall.get(target).header("x-correlation-id", id);

    assert_eq!(id_of(with_id("/api/x", "order-42.a_b")).await, "order-42.a_b");
    assert_eq!(id_of(with_id("/nobody", "order-43")).await, "order-43");
    assert_ne!(id_of(seawall.get("/api/x")).await, id_of(seawall.get("/api/x")).await);
    for odd in ["", "<b>\"x\" y</b>", &"x".repeat(1000)] {
        let id = id_of(with_id("/api/x", odd)).await;
        assert!(!id.is_empty() && id != odd, "{id}");
    }
}

#[tokio::test]
async fn an_own_error_has_no_body_in_answer_to_head() {
    let upstream = Upstream::down();
    let seawall = Seawall::before(&upstream, "retry: off").await;
    let (mut wire, http2) =
        tokio::join!(Wire::connect(seawall.address), Http2::connect(seawall.address));
    for (target, expected) in [("/api/x", 502), ("/nobody", 404)] {
        let call = seawall.call("HEAD", target);
        assert_eq!(call.clone().on(&mut wire).await.unwrap().status, expected);
        let answer = http2.clone().send(call).await.unwrap();
        assert_eq!((answer.status, answer.text()), (expected, ""));
    }
}
