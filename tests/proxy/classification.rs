//! A failure is read the way its provider meant it, and passed on as it came.

use crate::support::*;

const NO_CREDIT: &str = r#"{"error":{"code":"insufficient_quota","type":"insufficient_quota"}}"#;

#[tokio::test]
async fn with_no_rule_the_status_decides() {
    let upstream = Upstream::with(|seen| status(seen.target[1..].parse().unwrap()));
    let settings = "{ retry: { base_delay: 1ms }, breaker: off, throttle: off }";
    let seawall = Seawall::before(&upstream, settings).await;
    let classes = [
        ("success", 1, &[200, 302][..]),
        ("transient", 3, &[408, 500, 502, 503, 504, 529]),
        ("throttled", 3, &[429]),
        ("permanent", 1, &[400, 401, 403, 404, 409, 501, 505]),
    ];
    for (class, attempts, statuses) in classes {
        for &code in statuses {
            let answer = seawall.get(&format!("/api/{code}")).await;
            assert_eq!((answer.status, answer.class(), answer.attempts()), (code, class, attempts));
        }
    }
}

#[tokio::test]
async fn hopeless_failures_are_sent_once_and_hold_nobody_up() {
    let too_large = "Request too large for gpt-4o on tokens per min (TPM): Limit 30, Requested 90.";
    let no_balance = json!({ "type": "error", "error": {
        "type": "invalid_request_error", "message": "Your credit balance is too low to go on."
    }});
    let failures = [
        (OPENAI, status(429).body(NO_CREDIT), "critical"),
        (OPENAI, error(429, "rate_limit_exceeded", too_large), "permanent"),
        (ANTHROPIC, status(400).json(no_balance), "critical"),
    ];
    for (provider, failure, class) in failures {
        let upstream = Upstream::in_turn([failure.header("retry-after", 25), ok("{}")]);
        let policy = Policy::api(&upstream, provider).set("defaults: { breaker: { failures: 1 } }");
        let seawall = policy.start().await;
        let call = if provider == OPENAI { seawall.chat("m") } else { seawall.anthropic_message() };

        let answer = call.clone().await;
        assert_eq!((answer.class(), upstream.count()), (class, 1));
        assert!(answer.header("seawall-rule").is_some());
        assert_eq!(answer.header("x-should-retry"), Some("false"));
        assert_eq!(seawall.metric("seawall_paused").await, 0.0);
        assert_eq!(call.header("seawall-timeout", "15s").await.status, 200);
    }
}

#[tokio::test]
async fn a_compressed_error_is_read_and_forwarded_as_it_came() {
    let zstd = zstd::encode_all(NO_CREDIT.as_bytes(), 1).unwrap().into();
    for (encoding, body) in [("gzip", gzip(NO_CREDIT)), ("zstd", zstd)] {
        let reply = status(429).header("content-encoding", encoding).body(body.clone());
        let upstream = Upstream::always(reply);
        let seawall = Seawall::before(&upstream, OPENAI).await;
        let answer = seawall.chat("m").await;
        assert_eq!((answer.class(), upstream.count()), ("critical", 1));
        assert_eq!((answer.header("content-encoding"), &answer.body), (Some(encoding), &body));
    }
}

#[tokio::test]
async fn an_unreadable_error_is_judged_by_its_status_and_forwarded_as_it_came() {
    let gigabyte_of_zeros = gzip(vec![0; MIB]).repeat(1024);
    let bodies = [
        ("gzip", noise(100)),
        ("gzip", gigabyte_of_zeros.into()),
        ("br", noise(100)),
        ("unheard-of", noise(100)),
        ("identity", "[".repeat(MIB).into()),
        ("identity", r#"{"error":"#.repeat(5000).into()),
        ("identity", "<a>".repeat(100_000).into()),
        ("identity", noise(5 * MIB)),
    ];
    let upstream = Upstream::always(ok(""));
    let settings = "{ provider: twilio, retry: { base_delay: 1ms }, breaker: off }";
    let seawall = Seawall::before(&upstream, settings).await;
    for (number, (encoding, body)) in bodies.into_iter().enumerate() {
        upstream.now([status(502).header("content-encoding", encoding).body(body.clone())]);
        let answer = seawall.get(&format!("/api/x?n={number}")).await;
        assert_eq!((answer.status, answer.class(), answer.attempts()), (502, "transient", 3));
        assert!(answer.body == body, "{encoding}");
    }
    #[cfg(target_os = "linux")]
    assert!(seawall.peak_memory() < 256 * MIB);
}

#[tokio::test]
async fn an_error_body_that_breaks_off_never_looks_whole() {
    let upstream = Upstream::always(chunked(400).then(chunk("{\"err")).then(close()));
    let seawall = Seawall::before(&upstream, OPENAI).await;
    let mut wire = Wire::connect(seawall.address).await;
    if let Ok(answer) = seawall.chat("m").on(&mut wire).await {
        assert_eq!(answer.source(), Some("proxy"), "{answer:?}");
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn an_xml_error_is_read_too() {
    let xml = "<TwilioResponse><RestException><Code>20003</Code></RestException></TwilioResponse>";
    let upstream =
        Upstream::always(status(401).header("content-type", "application/xml").body(xml));
    let seawall = Seawall::before(&upstream, TWILIO).await;
    let answer = seawall.post("/api/2010-04-01/Accounts/AC1/Messages").await;
    assert_eq!((answer.class(), answer.text()), ("critical", xml));
}

#[tokio::test]
async fn a_failure_inside_a_200_is_counted_and_forwarded_unchanged() {
    let failure = json!({ "ok": false, "error": "channel_not_found" });
    let replies = [status(200).json(failure.clone()), status(200).json(json!({ "ok": true }))];
    let upstream = Upstream::in_turn(replies);
    let seawall = Seawall::before(&upstream, "provider: slack").await;
    let post = |to| seawall.post("/api/api/chat.postMessage").json(json!({ "channel": to }));

    let answer = post("C1").await;
    assert_eq!((answer.status, answer.class(), answer.json()), (200, "permanent", failure));
    assert_eq!(post("C2").await.class(), "success");
    seawall.metric_reaches(r#"seawall_requests_total{class="permanent"}"#, 1).await;
    seawall.metric_reaches(r#"seawall_requests_total{class="success"}"#, 1).await;
}

#[tokio::test]
async fn the_users_rule_comes_before_the_presets() {
    let upstream = Upstream::always(status(429).body(NO_CREDIT));
    let settings = "
        provider: openai
        rules: [{ name: ours, when: { code: insufficient_quota }, class: business }]";
    let answer = Seawall::before(&upstream, settings).await.chat("m").await;
    assert_eq!((answer.class(), answer.header("seawall-rule")), ("business", Some("ours")));
}

#[tokio::test]
async fn a_locked_stripe_object_is_retried_alone() {
    let upstream = Upstream::always(error(429, "lock_timeout", "Busy"));
    let settings = "{ provider: stripe, retry: { base_delay: 20s }, breaker: { failures: 1 } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let locked = seawall.charge().spawn();
    seawall.metric_reaches("seawall_attempts_total", 1).await;

    upstream.now([ok("{}")]);
    assert_eq!(seawall.charge().header("seawall-timeout", "10s").await.status, 200);
    assert_eq!(seawall.metric("seawall_paused").await, 0.0);
    assert!(!locked.is_answered());
}

#[tokio::test]
async fn the_providers_own_retry_hint_is_obeyed() {
    let hint = |code, retry| error(code, "x", "y").header("stripe-should-retry", retry);
    let upstream = Upstream::in_turn([hint(500, false), hint(400, true), ok("{}")]);
    let seawall = Seawall::before(&upstream, STRIPE).await;

    let stored = seawall.charge().await;
    assert_eq!((stored.status, stored.attempts(), stored.is_outcome_unknown()), (500, 1, true));
    let retried = seawall.charge().await;
    assert_eq!((retried.status, retried.attempts()), (200, 2));
}
