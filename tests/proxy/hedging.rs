//! A slow call that has no effect is sent once more, and whichever delivers first is used.

use std::time::Duration;

use crate::support::*;

const AFTER_100MS: &str = "hedge: { after: 100ms }";
const EMPTY_DELTA: &str =
    "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";

fn after(millis: u64, reply: Reply) -> Reply {
    wait(ms(millis)).then(reply)
}

/// The answer, and the milliseconds that it took.
async fn timed(call: Call) -> (Answer, u128) {
    let (mut wire, started) = (call.connect().await, Instant::now());
    call.write(&mut wire).await.unwrap();
    (wire.late_answer().await, started.elapsed().as_millis())
}

fn hedges(seawall: &InProcess) -> [f64; 2] {
    ["seawall_hedges_total", "seawall_hedges_won_total"].map(|name| seawall.metric(name))
}

fn chat(seawall: &InProcess, body: Value) -> Call {
    seawall.post("/api/v1/chat/completions").json(body)
}

/// `api`, with the spare `other`. Both are the one mock, which tells them apart by `x-at`.
fn with_spare(upstream: &Upstream, settings: &str, spare: &str) -> InProcess {
    let policy =
        Policy::api(upstream, "{ hedge: { after: 100ms }, fallback: { upstream: other } }")
            .upstream("api", upstream, settings)
            .upstream("other", upstream, "headers: { x-at: other }")
            .upstream("other", upstream, spare);
    InProcess::start(&policy, upstream)
}

#[tokio::test(start_paused = true)]
async fn the_hedge_wins_and_the_first_send_is_cancelled() {
    let upstream = Upstream::in_turn([hold(), after(30, ok("second"))]);
    let seawall = InProcess::before(&upstream, AFTER_100MS);
    let (answer, took) = timed(seawall.get("/api/x?q=1").bearer("key")).await;

    assert_eq!((answer.text(), answer.attempts(), answer.source(), took), ("second", 2, None, 130));
    upstream.held().await.abandoned().await;
    let [first, second] = &upstream.seen()[..] else { panic!("not two sends") };
    assert_eq!((&first.target, &first.headers), (&second.target, &second.headers));
    assert_eq!((hedges(&seawall), seawall.metric("seawall_requests_total")), ([1.0, 1.0], 1.0));
}

#[tokio::test(start_paused = true)]
async fn the_first_send_wins_and_the_hedge_is_cancelled() {
    let upstream = Upstream::in_turn([after(150, ok("first")), hold()]);
    let seawall = InProcess::before(&upstream, AFTER_100MS);
    let (answer, took) = timed(seawall.get("/api/x")).await;

    assert_eq!((answer.text(), answer.attempts(), took), ("first", 2, 150));
    upstream.held().await.abandoned().await;
    assert_eq!(hedges(&seawall), [1.0, 0.0]);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_fails_ends_nothing_and_opens_no_breaker() {
    for failure in [status(503), status(429), status(400), status(401), reset()] {
        let upstream = Upstream::in_turn([after(900, ok("first")), failure]);
        let settings = "{ hedge: { after: 100ms }, breaker: { failures: 1, open_for: 1h } }";
        let seawall = InProcess::before(&upstream, settings);
        let call = tokio::spawn(timed(seawall.get("/api/x")));
        sleep(ms(500)).await;
        assert_eq!(seawall.breaker(), "closed");
        let (answer, took) = call.await.unwrap();
        assert_eq!((answer.text(), took, upstream.count()), ("first", 900, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_loses_counts_against_no_breaker() {
    let upstream = Upstream::in_turn([status(503), hold(), ok("hedge")]);
    let policy = "{ breaker: { failures: 1, open_for: 1h } }";
    let seawall = with_spare(&upstream, policy, "");
    let (answer, _) = timed(seawall.get("/api/x")).await;
    assert_eq!((answer.text(), answer.attempts(), seawall.breaker()), ("hedge", 3, "closed"));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_outlives_a_failure_that_may_pass_and_no_other() {
    for (first, expected) in [(503, (200, 400)), (404, (404, 150))] {
        let upstream = Upstream::in_turn([after(150, status(first)), after(300, ok(""))]);
        let seawall = InProcess::before(&upstream, "{ hedge: { after: 100ms }, retry: off }");
        let (answer, took) = timed(seawall.get("/api/x")).await;
        assert_eq!(((answer.status, took), answer.attempts()), (expected, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_ends_with_its_calls_time() {
    let upstream = Upstream::always(hold());
    let seawall = InProcess::before(&upstream, AFTER_100MS);
    let (answer, took) = timed(seawall.get("/api/x").header("seawall-timeout", "2s")).await;
    assert_eq!((answer.status, took, upstream.count()), (504, 2000, 2));
}

#[tokio::test(start_paused = true)]
async fn only_a_call_with_no_effect_and_a_kept_body_is_hedged() {
    let with_tool = json!({ "model": "m", "tools": [{ "type": "mcp" }] });
    for (settings, method, target, body, sends) in [
        ("provider: openai", "POST", "/api/v1/chat/completions", json!({ "model": "m" }), 2),
        ("provider: openai", "POST", "/api/v1/chat/completions", with_tool, 1),
        ("provider: stripe", "POST", "/api/v1/charges", json!({}), 1),
        ("retry: { risk_duplicates: true }", "POST", "/api/x", json!({}), 1),
        ("", "PUT", "/api/x", json!({}), 1),
        ("effect: none", "POST", "/api/x", json!("long ".repeat(KIB)), 1),
        ("hedge: off", "GET", "/api/x", json!({}), 1),
        ("hedge: { budget: 0% }", "GET", "/api/x", json!({}), 1),
    ] {
        let upstream = Upstream::always(after(900, ok("{}")));
        let policy = Policy::api(&upstream, AFTER_100MS).upstream("api", &upstream, settings);
        let seawall = InProcess::start(&policy.set("limits: { replay: 1KiB }"), &upstream);
        let (answer, _) = timed(seawall.call(method, target).json(body)).await;
        assert_eq!((answer.status, upstream.count()), (200, sends), "{settings} {method}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_delay_is_learned_for_each_model_and_for_streams_apart() {
    let upstream = Upstream::with(|request| match request.json() {
        body if body["stalls"] == true => hold(),
        body if body["model"] == "large" && body["stream"] != true => after(4000, ok("{}")),
        _ => after(200, ok("{}")),
    });
    let seawall = InProcess::before(&upstream, "{ provider: openai, hedge: on }");
    let kinds = [("small", false, 200), ("large", false, 4000), ("large", true, 200)];
    for (model, stream, _) in kinds {
        for _ in 0..30 {
            timed(chat(&seawall, json!({ "model": model, "stream": stream }))).await;
        }
    }
    assert_eq!(hedges(&seawall), [0.0, 0.0]);

    for (model, stream, usual) in kinds {
        let count = upstream.count();
        let body = json!({ "model": model, "stream": stream, "stalls": true });
        let call = chat(&seawall, body).spawn();
        upstream.has_seen(count + 2).await;
        let delay = *upstream.gaps().last().unwrap();
        assert!((ms(usual * 3 / 2)..ms(usual * 2)).contains(&delay), "{model}: {delay:?}");
        call.hang_up().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_stalls_before_anything_is_known_is_hedged_once_it_is() {
    let upstream = Upstream::in_turn([hold(), after(50, ok("fine"))]);
    let seawall = InProcess::before(&upstream, "hedge: on");
    let stalled = tokio::spawn(timed(seawall.get("/api/users/first")));
    upstream.has_seen(1).await;
    for name in 'a'..='t' {
        seawall.get(&format!("/api/users/{name}")).await;
    }
    let (answer, took) = stalled.await.unwrap();
    assert!(answer.text() == "fine" && (1000..1700).contains(&took), "{took}");
}

#[tokio::test(start_paused = true)]
async fn hedges_keep_to_the_budget_when_every_call_is_slow() {
    let upstream = Upstream::always(after(1000, ok("")));
    let seawall = InProcess::before(&upstream, "hedge: { after: 100ms, budget: 10% }");
    for _ in 0..200 {
        seawall.get("/api/x").await;
    }
    assert!((228..=230).contains(&upstream.count()), "{}", upstream.count());
}

#[tokio::test(start_paused = true)]
async fn a_hedge_takes_no_turn_that_a_call_would_wait_for() {
    for limit in ["concurrency: { max: 1 }", "rate_limit: { requests: 1/min }"] {
        let upstream = Upstream::always(after(900, ok("")));
        let policy = Policy::api(&upstream, AFTER_100MS).upstream("api", &upstream, limit);
        let seawall = InProcess::start(&policy, &upstream);
        assert_eq!(seawall.get("/api/x").await.attempts(), 1, "{limit}");
        assert_eq!((upstream.count(), seawall.waiting()), (1, 0), "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_hedged_while_its_scope_is_throttled() {
    let upstream = Upstream::with(|request| match &*request.target {
        "/x/1" => status(429),
        _ => after(600, ok("")),
    });
    let seawall = with_spare(&upstream, "retry: off", "retry: off");
    let slow = async |key| seawall.get("/api/x/2").bearer(key).await.attempts();
    seawall.get("/api/x/1").bearer("throttled").await;
    assert_eq!(tokio::join!(slow("throttled"), slow("another")), (1, 2));
    sleep(Duration::from_secs(2)).await;
    assert_eq!(slow("throttled").await, 2);
}

#[tokio::test(start_paused = true)]
async fn time_in_line_is_not_slowness() {
    let upstream = Upstream::always(after(50, ok("")));
    let seawall = with_spare(&upstream, "rate_limit: { requests: 1/s, burst: 1 }", "");
    together((0..3).map(|_| seawall.get("/api/x"))).await;
    assert_eq!(upstream.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_goes_to_the_spare_without_the_callers_credential() {
    let upstream = Upstream::in_turn([hold(), ok("spare")]);
    let answer = with_spare(&upstream, "", "").get("/api/x").bearer("secret").await;

    assert_eq!((answer.text(), answer.source()), ("spare", Some("failover")));
    assert_eq!(answer.header("seawall-upstream"), Some("other"));
    let hedge = upstream.last();
    assert_eq!((hedge.header("x-at"), hedge.header("authorization")), (Some("other"), None));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_stays_at_home_if_the_spare_must_not_have_the_call() {
    let openai = "provider: openai";
    for (settings, spare, target, body) in [
        ("effect: none", "", "/api/search", json!({})),
        ("effect: none", "effect: none", "/api/search?auth_token=1", json!({})),
        (openai, openai, "/api/v1/responses", json!({ "model": "m" })),
        (openai, openai, "/api/v1/vector_stores/vs_1/search", json!({})),
    ] {
        let upstream = Upstream::in_turn([hold(), ok("{}")]);
        let answer = with_spare(&upstream, settings, spare).post(target).json(body).await;
        assert_eq!((answer.attempts(), upstream.last().header("x-at")), (2, None), "{target}");
    }
}

#[tokio::test]
async fn a_stream_with_no_content_is_overtaken_and_none_of_it_is_passed_on() {
    let whole = format!(
        "{EMPTY_DELTA}data: {}\n\ndata: [DONE]\n\n",
        json!({ "choices": [{ "delta": { "content": "Hello" } }] })
    );
    let stalled = events().then(chunk(EMPTY_DELTA)).then(chunk(": keep-alive\n\n")).then(hold());
    let upstream = Upstream::in_turn([stalled, events().then(chunk(whole.clone())).then(end())]);
    let seawall = Seawall::before(&upstream, "{ provider: openai, hedge: { after: 500ms } }").await;

    let call = seawall.post("/api/v1/chat/completions").json(json!({ "stream": true }));
    assert_eq!(call.await.text(), whole);
    upstream.held().await.abandoned().await;
    seawall.comes_to_rest().await;
    let status = seawall.admin_call("GET", "/api/status").await.json();
    let api = &status["upstreams"][0];
    assert_eq!([&api["traffic"]["hedges"], &api["traffic"]["hedges_won"]], [1, 1]);
    assert_eq!((&api["health"], &api["traffic"]["calls"]), (&json!("healthy"), &json!(1)));
}

#[tokio::test]
async fn the_status_suggests_hedging_for_a_tail_until_it_is_on() {
    let upstream = Upstream::with(|it| if it.target == "/x/0" { hold() } else { ok("") });
    let policy = Policy::api(&upstream, "{ retry: off, breaker: off }");
    let seawall = policy.start().await;
    let advice = async || {
        seawall.admin_call("GET", "/api/status").await.json()["upstreams"][0]["advice"].to_string()
    };
    // Calls that come closer together than this are not all timed.
    let gap = ms(25);
    for _ in 0..100 {
        seawall.get("/api/x/1").await;
        sleep(gap).await;
    }
    let mut stalled = Vec::new();
    for _ in 0..4 {
        stalled.push(seawall.get("/api/x/0").header("seawall-timeout", "4s").spawn());
        upstream.held().await;
        sleep(gap).await;
    }
    for call in stalled {
        call.await;
    }
    assert!(advice().await.contains("hedge: on"));
    seawall.reload(&policy.upstream("api", &upstream, "hedge: on")).await;
    assert_eq!(advice().await, "[]");
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_overtaken_with_no_preset_and_after_its_head_has_gone() {
    let whole = format!("{EMPTY_DELTA}data: Hello\n\n");
    for delay in ["100ms", "5s"] {
        let stalled = events().then(chunk(": keep-alive\n\n")).then(hold());
        let upstream =
            Upstream::in_turn([stalled, events().then(chunk(whole.clone())).then(end())]);
        let seawall = InProcess::before(&upstream, &format!("hedge: {{ after: {delay} }}"));
        let answer = seawall.get("/api/x").await;
        assert_eq!(answer.text().trim_start_matches(": keep-alive\n\n"), whole, "{delay}");
    }
}
