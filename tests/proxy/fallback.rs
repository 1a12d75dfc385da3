//! What stands in for an upstream that fails, and when nothing may.

use crate::support::*;

const STALE: &str = "{ retry: off, breaker: off, fallback: { stale: 1h } }";

#[tokio::test]
async fn the_last_good_answer_stands_in_and_is_marked_with_its_age() {
    let newest = chunked(200).header("content-type", "text/csv").then(chunk("new")).then(end());
    let upstream = Upstream::in_turn([ok("old"), newest, status(503), reset(), throttle(25_000)]);
    let seawall = Seawall::before(&upstream, STALE).await;
    let get = || seawall.get("/api/x").header("seawall-timeout", "10s");
    assert_eq!((get().await.text(), get().await.text()), ("old", "new"));

    for _ in 0..4 {
        let answer = get().await;
        assert_eq!((answer.status, answer.text(), answer.source()), (200, "new", Some("stale")));
        assert_eq!(answer.header("content-type"), Some("text/csv"));
        assert!(answer.header("age").unwrap().parse::<u32>().unwrap() < 60);
    }
    assert_eq!(seawall.metric(r#"seawall_fallbacks_total{source="stale"}"#).await, 4.0);
}

#[tokio::test]
async fn a_stale_answer_goes_only_to_the_same_caller_asking_the_same() {
    let upstream = Upstream::in_turn([ok("mine").header("vary", "Accept-Language"), status(503)]);
    let policy = Policy::api(&upstream, STALE);
    let seawall = policy.upstream("other", &upstream, STALE).start().await;
    let call = |target, cookie, language| {
        seawall.get(target).header("cookie", cookie).header("accept-language", language)
    };
    call("/api/me?v=1", "user=1", "en").await;

    assert_eq!(call("/api/me?v=1", "user=1", "en").await.text(), "mine");
    let others = [
        call("/api/me?v=1", "user=2", "en"),
        call("/api/me?v=1", "user=1", "de"),
        call("/api/me?v=1", "user=1", "en").bearer("key"),
        call("/api/me?v=2", "user=1", "en"),
        call("/api/you?v=1", "user=1", "en"),
        call("/other/me?v=1", "user=1", "en"),
    ];
    for other in others {
        assert_eq!(other.await.status, 503);
    }
}

#[tokio::test]
async fn a_stale_answer_does_not_cross_between_accounts_that_share_a_key() {
    let upstream = Upstream::in_turn([ok("{}"), status(503)]);
    let seawall = Policy::api(&upstream, STRIPE).upstream("api", &upstream, STALE).start().await;
    for (account, expected) in [("acct_1", 200), ("acct_1", 200), ("acct_2", 503)] {
        let call =
            seawall.get("/api/v1/balance").bearer("shared").header("stripe-account", account);
        assert_eq!(call.await.status, expected);
    }
}

#[tokio::test]
async fn a_search_by_post_is_kept_by_its_body() {
    let upstream = Upstream::in_turn([ok("cats"), status(503)]);
    let policy = Policy::api(&upstream, STALE).upstream("api", &upstream, "effect: none");
    let seawall = policy.start().await;
    for (query, expected) in [("cats", 200), ("cats", 200), ("dogs", 503)] {
        assert_eq!(seawall.post("/api/search").body(query).await.status, expected);
    }
}

#[tokio::test]
async fn only_a_whole_answer_that_may_be_stored_is_kept() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, STALE).await;
    let unfit = [
        ("GET", ok("x").header("cache-control", "private, No-Store")),
        ("GET", ok("x").header("vary", "*")),
        ("GET", status(206).header("content-range", "bytes 0-0/9").body("x")),
        ("GET", raw("HTTP/1.1 304 Not Modified\r\n\r\n")),
        ("GET", chunked(200).then(chunk("x")).then(close())),
        ("POST", ok("x")),
        ("DELETE", ok("x")),
    ];
    for (n, (method, reply)) in unfit.into_iter().enumerate() {
        upstream.now([reply, status(503)]);
        let call = seawall.call(method, &format!("/api/{n}"));
        let _ = call.clone().on(&mut Wire::connect(seawall.address).await).await;
        assert_eq!(call.await.status, 503, "case {n}");
    }
}

#[tokio::test]
async fn an_answer_to_head_does_not_stand_in_for_a_get() {
    let head = raw("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n");
    let upstream = Upstream::in_turn([head, status(503)]);
    let seawall = Seawall::before(&upstream, STALE).await;
    seawall.call("HEAD", "/api/x").await;
    assert_eq!(seawall.get("/api/x").await.status, 503);
}

#[tokio::test]
async fn what_the_provider_has_withdrawn_is_not_served_later() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, STALE).await;
    for gone in [401, 403, 404] {
        upstream.now([ok("secret"), status(gone), status(503)]);
        for expected in [200, gone, 503] {
            assert_eq!(seawall.get("/api/x").await.status, expected);
        }
    }
}

#[tokio::test]
async fn fallbacks_are_tried_in_order_and_an_answer_can_be_too_old() {
    let upstream = Upstream::in_turn([ok("fresh"), status(503)]);
    let settings = "
        retry: off
        fallback: [{ stale: 300ms }, { respond: { status: 200, headers: { x-empty: 'yes' }, body: '[]' } }]";
    let seawall = Seawall::before(&upstream, settings).await;
    let started = Instant::now();
    seawall.get("/api/x").await;
    eventually("the fixed answer", async || seawall.get("/api/x").await.text() == "[]").await;
    assert!(started.elapsed() >= ms(300));

    let answer = seawall.get("/api/x").await;
    assert_eq!((answer.source(), answer.header("x-empty")), (Some("default"), Some("yes")));
}

#[tokio::test]
async fn no_answer_is_made_up_for_a_write_unless_its_own_route_asks() {
    let upstream = Upstream::down();
    let settings = "
        retry: off
        fallback: { respond: { status: 200, body: '[]' } }
        routes:
          - { name: track, match: POST /track, fallback: { respond: { status: 202 } } }
          - { name: order, match: POST /order }";
    let seawall = Seawall::before(&upstream, settings).await;
    assert_eq!(seawall.get("/api/x").await.text(), "[]");
    assert_eq!(seawall.post("/api/track").await.status, 202);
    for (method, target) in [("POST", "/api/x"), ("POST", "/api/order"), ("DELETE", "/api/x")] {
        assert_eq!(seawall.call(method, target).await.source(), Some("proxy"), "{method} {target}");
    }
}

async fn with_spare(first: &Upstream, settings: &str) -> (Seawall, Upstream) {
    let spare = Upstream::always(ok("spare"));
    let policy =
        Policy::api(first, "fallback: { upstream: spare }").upstream("api", first, settings);
    let policy = policy.upstream("spare", &spare, "headers: { x-spare-key: its-own }");
    (policy.set("defaults: { retry: { base_delay: 1ms } }").start().await, spare)
}

#[tokio::test]
async fn a_call_fails_over_without_the_first_upstreams_credentials() {
    let first = Upstream::always(status(503));
    let (seawall, spare) = with_spare(&first, "headers: { x-first-key: secret }").await;
    let call = seawall.get("/api/x?page=2&api_key=secret").bearer("secret");
    let call = call.header("x-session-id", "secret").header("x-passwd", "secret");
    let answer = call.header("cookie", "s=secret").header("accept", "text/csv").await;

    assert_eq!((answer.text(), answer.source(), answer.attempts()), ("spare", Some("failover"), 4));
    let seen = spare.last();
    assert_eq!((&*seen.target, seen.header("accept")), ("/x?page=2", Some("text/csv")));
    assert_eq!(seen.header("x-spare-key"), Some("its-own"));
    assert!(!format!("{seen:?}").contains("secret"), "{seen:?}");
}

#[tokio::test]
async fn credentials_cross_when_the_policy_says_so() {
    let first = Upstream::down();
    let (seawall, spare) = with_spare(&first, "fallback: { forward_credentials: true }").await;
    seawall.get("/api/x").bearer("shared").await;
    assert_eq!(spare.last().header("authorization"), Some("Bearer shared"));
}

#[tokio::test]
async fn a_write_fails_over_only_if_it_surely_did_not_happen() {
    let first = Upstream::down();
    let (seawall, spare) = with_spare(&first, "breaker: off").await;
    assert_eq!(seawall.post("/api/x").body("order").await.text(), "spare");
    assert_eq!(spare.last().text(), "order");

    first.come_up();
    for mishap in [status(503), reset()] {
        first.now([mishap]);
        assert!(seawall.post("/api/x").await.is_outcome_unknown());
    }
    assert_eq!(spare.count(), 1);
}

#[tokio::test]
async fn a_key_that_one_upstream_honours_does_not_make_another_safe() {
    let first = Upstream::always(reset());
    let (seawall, spare) = with_spare(&first, "idempotency: { handled_by: upstream }").await;
    assert!(seawall.post("/api/x").await.is_outcome_unknown());
    assert_eq!((first.count(), spare.count()), (3, 0));
}

#[tokio::test]
async fn nothing_stands_in_for_a_permanent_or_business_error() {
    let first = Upstream::in_turn([ok("good"), status(402), status(400)]);
    let settings = "
        rules: [{ name: declined, when: { status: 402 }, class: business }]
        fallback: [{ stale: 1h }, { upstream: spare }, { respond: { status: 200 } }]";
    let (seawall, spare) = with_spare(&first, settings).await;
    for expected in [200, 402, 400] {
        assert_eq!(seawall.get("/api/x").await.status, expected);
    }
    assert_eq!(spare.count(), 0);
}

#[tokio::test]
async fn an_open_breaker_fails_over_at_once() {
    let first = Upstream::always(status(503));
    let (seawall, _spare) = with_spare(&first, "breaker: { failures: 1, open_for: 1h }").await;
    seawall.get("/api/x").await;
    let answer = seawall.post("/api/x").await;
    assert_eq!((answer.text(), answer.attempts(), first.count()), ("spare", 1, 3));
}

#[tokio::test]
async fn a_failing_spare_gives_way_to_the_next_fallback() {
    let first = Upstream::always(status(503));
    let fallbacks = "fallback: [{ upstream: spare }, { respond: { status: 200, body: last } }]";
    let (seawall, spare) = with_spare(&first, fallbacks).await;
    spare.now([status(503)]);
    assert_eq!(seawall.get("/api/x").await.text(), "last");
}

#[tokio::test]
async fn a_chat_fails_over_to_azure_with_its_path_and_model_mapped() {
    let (openai, azure) = (Upstream::always(status(503)), Upstream::always(ok("{}")));
    let fallback = "
        fallback:
          upstream: azure
          path: /openai/deployments/{model}/chat/completions?api-version=2024-10-21
          models: { gpt-4o: ours }
          headers: { api-key: azure-key }";
    let policy = Policy::api(&openai, OPENAI).upstream("api", &openai, fallback);
    let seawall = policy.upstream("azure", &azure, "provider: azure-openai").start().await;

    let call = seawall.chat("gpt-4o").bearer("secret").header("openai-organization", "secret");
    assert_eq!(call.await.source(), Some("failover"));
    let seen = azure.last();
    assert_eq!(seen.target, "/openai/deployments/ours/chat/completions?api-version=2024-10-21");
    assert_eq!(
        seen.json(),
        json!({ "model": "ours", "messages": openai.last().json()["messages"] })
    );
    assert_eq!(seen.header("api-key"), Some("azure-key"));
    assert!(!format!("{seen:?}").contains("secret"));

    assert_eq!((seawall.chat("unmapped").await.status, azure.count()), (503, 1));
}

#[tokio::test]
async fn a_models_name_cannot_steer_the_failover_path() {
    let first = Upstream::down();
    let (seawall, spare) = with_spare(&first, "fallback: { path: '/models/{model}/run' }").await;
    for model in ["../admin", "..", "a?b#c", "fine"] {
        seawall.chat(model).await;
    }
    for target in spare.targets() {
        let model = target.strip_prefix("/models/").unwrap().strip_suffix("/run").unwrap();
        assert!(!model.starts_with("..") && !model.contains(['/', '?']), "{target}");
    }
    assert_eq!(spare.last().target, "/models/fine/run");
}

#[tokio::test]
async fn a_query_that_may_hold_a_credential_neither_crosses_nor_is_altered() {
    let first = Upstream::down();
    let (seawall, spare) = with_spare(&first, "breaker: off").await;
    for name in ["appkey", "client_secret", "authToken", "page_token"] {
        assert_eq!(seawall.get(&format!("/api/x?{name}=1")).await.status, 502, "{name}");
    }
    seawall.get("/api/x?keyword=1&author=2&max_tokens=3").await;
    assert_eq!(spare.targets(), ["/x?keyword=1&author=2&max_tokens=3"]);
}
