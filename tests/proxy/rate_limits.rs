//! Limits that the policy sets on requests and tokens.

use crate::support::*;

#[tokio::test]
async fn after_the_burst_calls_keep_to_the_rate() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "rate_limit: { requests: 20/s, burst: 5 }").await;
    let started = Instant::now();
    let answers = together(vec![seawall.get("/api/x"); 20]).await;

    assert!(answers.iter().all(|answer| answer.status == 200));
    for (n, seen) in (1..).zip(&upstream.seen()[5..]) {
        assert!(seen.at - started >= ms(50 * n), "call {n} after the burst came early");
    }
}

#[tokio::test]
async fn waiting_calls_are_served_first_come_first_served() {
    let upstream = Upstream::in_turn([hold(), ok("")]);
    let settings = "{ rate_limit: { requests: 25/s, burst: 1 }, concurrency: { max: 1 } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let mut calls = vec![seawall.get("/api/0").spawn()];
    let first = upstream.held().await;
    for n in 1..10 {
        calls.push(seawall.line_up(seawall.get(&format!("/api/{n}"))).await);
    }

    first.send(ok(""));
    for call in calls {
        call.await;
    }
    assert_eq!(upstream.targets(), Vec::from_iter((0..10).map(|n| format!("/{n}"))));
}

#[tokio::test]
async fn a_call_that_would_wait_too_long_is_refused_at_once() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "rate_limit: { requests: 2/h }").await;
    together(vec![seawall.get("/api/x"); 2]).await;

    let answer = seawall.get("/api/x").await;
    answer.assert_error(429, "rate_limited");
    assert!((1740..=1801).contains(&answer.retry_after()), "{answer:?}");
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn retries_count_against_the_limit() {
    let upstream = Upstream::always(status(503).body("down"));
    let settings = "{ rate_limit: { requests: 2/h }, retry: { attempts: 5, base_delay: 1ms } }";
    let answer = Seawall::before(&upstream, settings).await.get("/api/x").await;
    assert_eq!((answer.status, answer.text(), upstream.count()), (503, "down", 2));
}

#[tokio::test]
async fn each_scope_has_its_own_bucket_and_every_limit_applies() {
    let upstream = Upstream::always(ok(""));
    let limits =
        "rate_limit: [{ requests: 1/h, per: [credential, json.model] }, { requests: 4/h }]";
    let seawall = Seawall::before(&upstream, limits).await;
    let calls = [
        ("a", "big", 200),
        ("a", "big", 429),
        ("a", "big", 429),
        ("a", "small", 200),
        ("b", "big", 200),
        ("c", "big", 200),
        ("d", "big", 429),
    ];
    for (key, model, expected) in calls {
        assert_eq!(seawall.chat(model).bearer(key).await.status, expected, "{key} {model}");
    }
}

#[tokio::test]
async fn a_scope_that_waits_holds_no_other_up() {
    let upstream = Upstream::always(ok(""));
    let limit = "rate_limit: { requests: 2/min, burst: 1, per: [header.x-tenant] }";
    let seawall = Seawall::before(&upstream, limit).await;
    let call = |tenant| seawall.get("/api/x").header("x-tenant", tenant);
    call("a").await;
    let waiting = seawall.line_up(call("a")).await;

    assert_eq!(call("b").await.status, 200);
    assert!(!waiting.is_answered());
}

#[tokio::test]
async fn a_routes_limit_binds_that_route_only() {
    let upstream = Upstream::always(ok(""));
    let routes = "routes: [{ name: search, match: /search, rate_limit: { requests: 1/h } }]";
    let seawall = Seawall::before(&upstream, routes).await;
    for (target, expected) in [("/api/search", 200), ("/api/search", 429), ("/api/other", 200)] {
        assert_eq!(seawall.get(target).await.status, expected);
    }
}

#[tokio::test]
async fn a_token_limit_weighs_the_prompt_and_the_tokens_reserved() {
    let upstream = Upstream::always(ok("{}"));
    let settings = "{ provider: openai, rate_limit: { tokens: 10000/h, per: [credential] } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let long = json!({ "model": "m", "messages": [{ "content": "word ".repeat(4800) }] });
    let greedy = json!({ "model": "m", "messages": [], "max_tokens": 6000 });

    for (key, body) in [("a", long), ("b", greedy)] {
        let heavy = seawall.post("/api/v1/chat/completions").bearer(key).json(body);
        assert_eq!(heavy.clone().await.status, 200);
        heavy.await.assert_error(429, "rate_limited");
        assert_eq!(seawall.chat("m").bearer(key).await.status, 200);
    }
}

#[tokio::test]
async fn a_call_that_also_waits_for_a_slot_is_charged_once() {
    let upstream = Upstream::always(wait(ms(200)).then(ok("")));
    let settings = "{ rate_limit: { requests: 3/h }, concurrency: { max: 1 } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let answers = together(vec![seawall.get("/api/x"); 3]).await;
    assert!(answers.iter().all(|answer| answer.status == 200), "{answers:?}");
    seawall.get("/api/x").await.assert_error(429, "rate_limited");
}

#[tokio::test]
async fn calls_that_a_pause_held_up_do_not_leave_in_a_bunch() {
    let upstream = Upstream::in_turn([throttle(1000), ok("")]);
    let settings =
        &format!("{{ rate_limit: {{ requests: 5/s, burst: 1 }}, retry: off, {PAUSES} }}");
    let seawall = Seawall::before(&upstream, settings).await;
    seawall.get("/api/x").await;
    together(vec![seawall.get("/api/x"); 4]).await;
    assert!(upstream.last().at - upstream.seen()[0].at >= ms(1000 + 3 * 200));
}

#[tokio::test]
async fn one_keys_refused_calls_do_not_use_up_a_shared_limit() {
    let limits = [
        ("rate_limit: [{ requests: 3/h }, { requests: 1/h, per: [credential] }]", ok("")),
        ("rate_limit: { requests: 3/h }", throttle(25_000)),
    ];
    for (limits, first) in limits {
        let upstream = Upstream::in_turn([first, ok("")]);
        let seawall = Seawall::before(&upstream, &format!("{{ {limits}, {PAUSES} }}")).await;
        let call = |key| seawall.get("/api/x").bearer(key).header("seawall-timeout", "10s");
        for _ in 0..5 {
            call("greedy").await;
        }
        assert_eq!((call("modest").await.status, upstream.count()), (200, 2), "{limits}");
    }
}
