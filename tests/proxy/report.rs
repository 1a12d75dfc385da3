//! `seawall report`, `/api/report` and `seawall_rescued_total`.

use crate::{pools::pool_policy, support::*};

async fn rescued(seawall: &Seawall) -> Value {
    let mut rescued = seawall.report().await["did"]["rescued"].take();
    rescued.as_object_mut().unwrap().retain(|_, count| *count != 0);
    rescued
}

/// The one line that is suggested, which the policy must then accept.
async fn suggestion(seawall: &Seawall, policy: Policy, upstream: &Upstream) -> String {
    let suggestions = seawall.report().await["suggestions"].take();
    let [only] = &suggestions.as_array().unwrap()[..] else { panic!("{suggestions}") };
    let line = only["line"].as_str().unwrap();
    seawall.reload(&policy.upstream("api", upstream, line)).await;
    assert_eq!(seawall.report().await["suggestions"], json!([]));
    line.to_owned()
}

#[tokio::test]
async fn a_rescue_is_counted_once_by_what_brought_it() {
    let (upstream, spare) = (Upstream::always(ok("")), Upstream::always(ok("")));
    let settings = "{ breaker: off, retry: { base_delay: 1ms }, routes: [
        { name: spared, match: /spared, fallback: [{ upstream: spare }] },
        { name: hedged, match: /hedged, hedge: { after: 10ms, budget: 100% } }] }";
    let seawall = Policy::api(&upstream, settings).upstream("spare", &spare, "").start().await;
    for (path, replies) in [
        ("well", vec![ok("")]),
        ("retried", vec![status(503), status(503), ok("")]),
        ("throttled", vec![throttle(1), ok("")]),
        ("failed", vec![status(503)]),
        ("spared", vec![status(503)]),
        ("hedged", vec![hold(), ok("")]),
    ] {
        upstream.now(replies);
        seawall.get(&format!("/api/{path}")).await;
    }
    assert_eq!(
        rescued(&seawall).await,
        json!({ "retry": 1, "wait": 1, "hedge": 1, "failover": 1 })
    );
    assert_eq!(seawall.metric("seawall_rescued_total").await, 4.0);
    assert_eq!(seawall.metric(r#"seawall_rescued_total{upstream="api",by="hedge"}"#).await, 1.0);
}

#[tokio::test(start_paused = true)]
async fn waiting_out_another_calls_throttle_is_a_rescue_and_a_written_limit_is_none() {
    let upstream = Upstream::in_turn([ok(""), ok(""), throttle(5000), ok("")]);
    let settings = format!("{{ {PAUSES}, retry: off, rate_limit: {{ requests: 1/s, burst: 1 }} }}");
    let seawall = InProcess::before(&upstream, &settings);
    for expected in [(200, 0), (200, 0), (429, 0), (200, 1)] {
        assert_eq!((seawall.get("/api/x").await.status, seawall.rescued("wait")), expected);
    }
}

#[tokio::test]
async fn a_retried_stream_that_then_breaks_was_not_rescued() {
    let stream = |ending| events().then(chunk("data: 1\n\n")).then(wait(ms(20))).then(ending);
    let upstream = Upstream::in_turn([status(503), stream(close()), status(503), stream(end())]);
    let seawall = Seawall::before(&upstream, PLAIN).await;
    assert!(seawall.get("/api/a").open().await.rest().await.is_err());
    seawall.get("/api/b").await;
    assert_eq!(rescued(&seawall).await, json!({ "retry": 1 }));
}

#[tokio::test]
async fn another_member_of_a_pool_rescues_by_failover() {
    let members = Upstream::in_turn([status(503), ok("")]);
    let policy = Policy::new().upstream("east", &members, "").upstream("west", &members, "");
    let seawall = policy.set("upstreams: { api: { pool: [east, west] } }").start().await;
    assert_eq!(seawall.get("/api/x").await.status, 200);
    assert_eq!(rescued(&seawall).await, json!({ "failover": 1 }));
    assert_eq!(seawall.metric("seawall_rescued_total").await, 1.0);
}

#[tokio::test]
async fn the_command_says_what_was_spared_and_stopped() {
    let upstream = Upstream::always(twilio_error(400, 21211));
    let seawall = Policy::api(&upstream, TWILIO).upstream("idle", &upstream, "").start().await;
    for _ in 0..4 {
        seawall.text_message("+1", "+15550199").await;
    }
    upstream.now([status(201)]);
    for _ in 0..2 {
        seawall.text_message("+1", "+3").header("idempotency-key", "order-1").await;
    }
    let text = seawall.command("report").await.unwrap();
    for words in [
        "api: 6 calls, enforcing",
        "Spared 3 hopeless sends",
        "Stopped 1 repeated write.",
        "No calls: idle.",
    ] {
        assert!(text.contains(words), "{text}");
    }
    let json = seawall.command("report api --json").await.unwrap();
    assert!(!json.contains("15550199"));
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["upstreams"], json!([seawall.report().await]));
    assert!(seawall.command("report apu").await.unwrap_err().contains("did you mean `api`"));
}

#[tokio::test]
async fn an_enforcing_pools_member_is_observing_only_once_it_is_called_directly() {
    let upstream = Upstream::always(ok(""));
    let policy = pool_policy(&upstream, 2, "mode: enforce", "").set("mode: observe");
    let seawall = policy.start().await;
    while !crate::pools::members(&upstream).contains(&0) {
        assert!(seawall.get("/api/x").await.status == 200 && upstream.count() < 100);
    }
    let text = seawall.command("report m0").await.unwrap();
    assert!(text.contains("m0: 1 call, enforcing"), "{text}");
    seawall.get("/m0/x").await;
    let text = seawall.command("report m0").await.unwrap();
    assert!(text.contains("m0: 2 calls, observing some calls"), "{text}");
}

#[tokio::test]
async fn a_saved_report_is_shown_on_request_and_its_absence_is_explained() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "").await;
    let state = tempfile::tempdir().unwrap();
    let last = || {
        seawall.command_with("report --last", [("XDG_STATE_HOME", state.path().to_str().unwrap())])
    };
    assert!(last().await.unwrap_err().contains("no `seawall exec` has left a report"));

    seawall.get("/api/x").await;
    let file = state.path().join("seawall/last-report.json");
    std::fs::create_dir(file.parent().unwrap()).unwrap();
    std::fs::write(&file, seawall.command("report --json").await.unwrap()).unwrap();
    seawall.get("/api/x").await;
    assert!(last().await.unwrap().contains("api: 1 call, enforcing"));
    std::fs::write(&file, "{").unwrap();
    assert!(last().await.unwrap_err().contains("cannot read"));
}

#[tokio::test]
async fn a_throttle_shows_the_limit_that_the_provider_states() {
    let limit = throttle(1).header("x-ratelimit-limit", 500).header("x-ratelimit-remaining", 0);
    let seawall = Seawall::before(&Upstream::always(limit), "mode: observe").await;
    seawall.get("/api/x").await;
    let text = seawall.command("report").await.unwrap();
    assert!(text.contains("throttled 1 send. It gives its limit as 500 requests."), "{text}");
}

#[tokio::test]
async fn a_success_that_would_have_been_cut_suggests_a_timeout() {
    let upstream = Upstream::always(wait(ms(60)).then(ok("")));
    let policy = Policy::api(&upstream, "{ mode: observe, timeout: { attempt: 20ms } }");
    let seawall = policy.start().await;
    seawall.get("/api/x").await;
    assert_eq!(seawall.report().await["would"]["time_out"], json!({ "calls": 1, "succeeded": 1 }));
    assert!(suggestion(&seawall, policy, &upstream).await.starts_with("timeout: { attempt: "));
}

#[tokio::test]
async fn so_does_a_long_pause_in_a_body() {
    let upstream = Upstream::always(chunked(200).then(chunk("a")).then(hold()));
    let policy = Policy::api(&upstream, "{ mode: observe, timeout: { idle: 1ms } }");
    let seawall = policy.start().await;
    let mut answer = seawall.get("/api/x").open().await;
    answer.expect("a").await;
    sleep(ms(50)).await;
    upstream.held().await.send(end());
    answer.rest().await.unwrap();
    assert!(suggestion(&seawall, policy, &upstream).await.starts_with("timeout: { idle: "));
}

#[tokio::test]
async fn repeated_writes_suggest_dedupe() {
    let upstream = Upstream::always(ok(""));
    let policy = Policy::api(&upstream, "mode: observe");
    let seawall = policy.start().await;
    for call in [seawall.get("/api/x"), seawall.get("/api/x"), seawall.post("/api/x").body("Hi")] {
        call.await;
    }
    assert_eq!(seawall.report().await["suggestions"], json!([]));
    seawall.post("/api/x").body("Hi").await;
    assert_eq!(suggestion(&seawall, policy, &upstream).await, "dedupe: on");
}

#[tokio::test]
async fn a_loop_on_an_invalid_request_suggests_a_rule_that_ends_it() {
    let upstream = Upstream::always(status(422));
    let policy = Policy::api(&upstream, "");
    let seawall = policy.start().await;
    for _ in 0..15 {
        seawall.post("/api/x").body("Hi").await;
    }
    assert!(suggestion(&seawall, policy, &upstream).await.contains("status: 422"));
    eventually("a remembered refusal", async || {
        seawall.post("/api/x").body("Hi").await.source() == Some("memory")
    })
    .await;
}
