//! A refusal that will not change is answered locally, and only to whom it concerns.

use crate::support::*;

fn rule(remember: &str) -> String {
    format!(
        "rules: [{{ name: no, when: {{ status: 422 }}, class: permanent, remember: {remember} }}]"
    )
}

async fn is_remembered(call: Call) -> bool {
    call.await.source() == Some("memory")
}

#[tokio::test]
async fn a_bad_number_is_sent_once_and_then_refused_in_the_providers_words() {
    let upstream = Upstream::always(twilio_error(400, 21211));
    let seawall = Seawall::before(&upstream, TWILIO).await;
    let first = seawall.text_message("+1", "+0").await;
    let again = seawall.text_message("+1", "+0").await;

    assert_eq!((again.status, &again.body, again.class()), (400, &first.body, "permanent"));
    assert_eq!((again.source(), again.attempts(), upstream.count()), (Some("memory"), 0, 1));
    assert_eq!(again.header("seawall-rule"), first.header("seawall-rule"));
    assert_eq!(again.header("content-type"), Some("application/json"));
    assert_ne!(again.header("x-correlation-id"), first.header("x-correlation-id"));
    assert_eq!(seawall.metric(r#"seawall_shielded_total{reason="memory"}"#).await, 1.0);
    assert!(!is_remembered(seawall.text_message("+1", "+2")).await);
}

#[tokio::test]
async fn an_opt_out_is_remembered_only_after_three_refusals_and_for_that_sender() {
    let upstream = Upstream::always(twilio_error(400, 21610));
    let seawall = Seawall::before(&upstream, TWILIO).await;
    for remembered in [false, false, false, true] {
        assert_eq!(is_remembered(seawall.text_message("+1", "+9")).await, remembered);
    }
    assert!(!is_remembered(seawall.text_message("+2", "+9")).await);
}

#[tokio::test]
async fn a_success_in_between_starts_the_count_again() {
    let upstream = Upstream::in_turn([422, 422, 200, 422].map(status));
    let seawall = Seawall::before(&upstream, &rule("{ for: 1h, after: 3 }")).await;
    for _ in 0..9 {
        seawall.post("/api/x").await;
    }
    assert_eq!(upstream.count(), 6);
}

#[tokio::test]
async fn a_refusal_is_forgotten_in_time_however_often_it_is_repeated() {
    let upstream = Upstream::in_turn([status(422), ok("")]);
    let seawall = Seawall::before(&upstream, &rule("{ for: 300ms }")).await;
    eventually("a new send", async || seawall.post("/api/x").await.status == 200).await;
    assert!(upstream.gaps()[0] >= ms(300));
}

#[tokio::test]
async fn by_default_only_the_very_same_request_is_refused() {
    let upstream = Upstream::always(status(422));
    let seawall = Seawall::before(&upstream, &rule("{ for: 1h }")).await;
    let call = seawall.post("/api/x?q=1").body("one");
    call.clone().await;
    assert!(is_remembered(call.clone()).await);

    let others = [
        call.clone().body("two"),
        call.clone().bearer("key"),
        call.clone().header("cookie", "user=2"),
        Call { target: "/api/x?q=2".into(), ..call.clone() },
        Call { target: "/api/y?q=1".into(), ..call.clone() },
        Call { method: "PUT".into(), ..call },
    ];
    for other in others {
        assert!(!is_remembered(other).await);
    }
}

#[tokio::test]
async fn nothing_is_remembered_without_the_field_that_it_is_keyed_by() {
    let upstream = Upstream::always(status(422));
    let seawall = Seawall::before(&upstream, &rule("{ for: 1h, by: [json.address] }")).await;
    let calls = [
        (json!({ "address": "a", "text": "one" }), false),
        (json!({ "text": "two", "address": "a" }), true),
        (json!({ "address": "b" }), false),
        (json!({ "text": "none" }), false),
        (json!({ "text": "none" }), false),
    ];
    for (body, remembered) in calls {
        assert_eq!(is_remembered(seawall.post("/api/x").json(body)).await, remembered);
    }
}

#[tokio::test]
async fn a_body_too_large_to_keep_is_not_taken_for_another() {
    let upstream = Upstream::always(status(422));
    let policy = Policy::api(&upstream, &rule("{ for: 1h }")).set("limits: { replay: 64KiB }");
    let seawall = policy.start().await;
    for size in [MIB, MIB + 1, 0, MIB + 2] {
        assert!(!is_remembered(seawall.post("/api/x").body(noise(size))).await, "{size}");
    }
}

#[tokio::test]
async fn a_refusal_does_not_cross_between_accounts_that_share_a_key() {
    let upstream = Upstream::always(status(422));
    let policy = Policy::api(&upstream, STRIPE).upstream("api", &upstream, &rule("{ for: 1h }"));
    let seawall = policy.start().await;
    for (account, remembered) in [("acct_1", false), ("acct_1", true), ("acct_2", false)] {
        let charge = seawall.charge().bearer("shared").header("stripe-account", account);
        assert_eq!(is_remembered(charge).await, remembered);
    }
}

#[tokio::test]
async fn a_caller_that_cannot_decompress_gets_no_compressed_refusal() {
    let upstream = Upstream::with(|seen| match seen.header("accept-encoding") {
        Some(_) => status(422).header("content-encoding", "gzip").body(gzip("no")),
        None => status(422).body("no"),
    });
    let seawall = Seawall::before(&upstream, &rule("{ for: 1h }")).await;
    seawall.post("/api/x").header("accept-encoding", "gzip").await;
    let answer = seawall.post("/api/x").await;
    assert_eq!((answer.header("content-encoding"), &*answer.body), (None, &b"no"[..]));
}

#[tokio::test]
async fn an_empty_balance_stops_reaching_the_provider() {
    let upstream = Upstream::always(error(429, "insufficient_quota", "Check your plan"));
    let seawall = Seawall::before(&upstream, OPENAI).await;
    for n in 0..10 {
        let call = seawall.chat("m").json(json!({ "model": "m", "messages": [n] }));
        let answer = call.await;
        assert_eq!((answer.class(), answer.header("x-should-retry")), ("critical", Some("false")));
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn one_callers_new_cookie_is_not_given_to_the_next() {
    let upstream = Upstream::always(status(422).header("set-cookie", "session=first"));
    let seawall = Seawall::before(&upstream, &rule("{ for: 1h }")).await;
    assert_eq!(seawall.post("/api/x").await.header("set-cookie"), Some("session=first"));
    let next = seawall.post("/api/x").await;
    assert_eq!((next.source(), next.header("set-cookie")), (Some("memory"), None));
}
