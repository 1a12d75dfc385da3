//! `mode: observe`: what the shadow counts, and that it reaches no enforced call.
//! `transparency.rs` shows that calls pass untouched.

use crate::support::*;

const OBSERVE: &str = "mode: observe";

async fn observing(upstream: &Upstream, settings: &str) -> Seawall {
    Policy::api(upstream, settings).set(OBSERVE).start().await
}

/// The calls, and those that the provider served.
async fn would(seawall: &Seawall, action: &str) -> (u64, u64) {
    let tally = &seawall.report().await["would"][action];
    (tally["calls"].as_u64().unwrap(), tally["succeeded"].as_u64().unwrap())
}

#[tokio::test]
async fn a_loop_on_a_bad_number_is_sent_whole_and_counted_as_hopeless() {
    let upstream = Upstream::always(twilio_error(400, 21211));
    let seawall = observing(&upstream, TWILIO).await;
    for _ in 0..5 {
        assert_eq!(seawall.text_message("+1", "+2").await.json()["code"], 21211);
    }
    upstream.now([status(201)]);
    assert_eq!(seawall.text_message("+1", "+2").await.status, 201);

    assert_eq!((upstream.count(), would(&seawall, "answer_from_memory").await), (6, (5, 1)));
    assert_eq!(seawall.metric(r#"seawall_attempts_total{rule="invalid_number"}"#).await, 5.0);
    assert_eq!(seawall.metric(r#"seawall_observed_total{would="answer_from_memory"}"#).await, 5.0);
    assert_eq!(seawall.metric("seawall_shielded_total").await, 0.0);
    let text = seawall.command("report").await.unwrap();
    assert!(text.contains("api: 6 calls, observing"), "{text}");
    assert!(text.contains("Would have spared 5 hopeless sends. The provider served 1."), "{text}");
}

#[tokio::test]
async fn a_failure_would_have_been_retried_and_the_sdks_own_retry_is_seen() {
    let upstream = Upstream::in_turn([status(503), ok("{}")]);
    let seawall = observing(&upstream, OPENAI).await;
    let failed = seawall.chat("m").header("x-stainless-retry-count", 0).await;
    assert_eq!((failed.status, failed.header("x-should-retry")), (503, None));
    seawall.chat("m").header("x-stainless-retry-count", 1).await;
    seawall.chat("m").await;

    assert_eq!((would(&seawall, "retry").await, would(&seawall, "pass").await), ((1, 0), (2, 2)));
    assert_eq!(seawall.report().await["client_retries"], json!({ "calls": 1, "succeeded": 1 }));
    assert_eq!(seawall.metric("seawall_rescued_total").await, 0.0);
}

#[tokio::test]
async fn duplicates_are_sent_and_counted_and_nothing_is_stored() {
    let upstream = Upstream::in_turn([reset(), ok("")]);
    let settings = "{ hold_repeats: 1m, idempotency: on, queue: on, dead_letter: true,
        routes: [{ name: mail, match: /mail, dedupe: on }] }";
    let seawall = observing(&upstream, settings).await;
    let lost = seawall.post("/api/texts").body("Hi");
    lost.clone().await.assert_error(502, "outcome_unknown");
    let keyed = seawall.post("/api/texts").header("idempotency-key", "order-1").body("Bye");
    let mail = seawall.post("/api/mail").header("prefer", "respond-async").body("Hi");
    for call in [lost, keyed.clone(), keyed.clone(), keyed.body("Other"), mail.clone(), mail] {
        assert_eq!(call.await.status, 200);
    }

    assert_eq!(upstream.count(), 7);
    assert_eq!(would(&seawall, "report_unknown").await, (1, 0));
    assert_eq!(would(&seawall, "stop_duplicate").await, (3, 3));
    assert_eq!(would(&seawall, "refuse").await, (1, 1));
    assert!(!seawall.folder().join("state").exists());
}

#[tokio::test]
async fn the_shadow_trips_no_guard_of_an_enforced_route_or_of_a_later_policy() {
    let upstream = Upstream::always(status(503));
    let settings =
        "{ retry: off, breaker: { failures: 2, open_for: 1h }, rate_limit: { requests: 3/h },
        routes: [{ name: tried, match: /tried, mode: observe }] }";
    let seawall = Seawall::before(&upstream, settings).await;
    for _ in 0..5 {
        assert_eq!(seawall.get("/api/tried").await.source(), None);
    }
    assert_eq!(would(&seawall, "fail_fast").await, (3, 0));
    assert_eq!(seawall.report().await["mode"], "mixed");
    assert_eq!(seawall.breaker().await, "closed");

    upstream.now([ok("")]);
    assert_eq!(seawall.get("/api/other").await.attempts(), 1);
    let enforced = Policy::api(&upstream, &settings.replace(OBSERVE, "mode: enforce"));
    seawall.reload(&enforced).await;
    for expected in [200, 200, 429] {
        assert_eq!(seawall.get("/api/tried").await.status, expected);
    }
    assert!(!seawall.log_text().contains("breaker opened"));
}

#[tokio::test]
async fn calls_over_a_limit_go_at_once() {
    let upstream = Upstream::always(hold());
    let seawall = observing(&upstream, "concurrency: { max: 1 }").await;
    let calls = [(); 3].map(|()| seawall.get("/api/slow").spawn());
    upstream.has_seen(3).await;
    assert_eq!(seawall.metric("seawall_in_flight").await, 3.0);
    for _ in 0..3 {
        upstream.held().await.send(ok("late"));
    }
    for call in calls {
        assert_eq!(call.await.text(), "late");
    }
    assert_eq!(would(&seawall, "wait").await, (2, 2));
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn the_kill_switch_stops_no_observed_call_and_says_so() {
    let upstream = Upstream::always(ok(""));
    let seawall = observing(&upstream, "").await;
    assert!(seawall.command("breaker open api").await.unwrap().contains("STILL GO"));
    assert_eq!(seawall.get("/api/x").header("seawall-timeout", "soon").await.status, 200);
    assert_eq!(would(&seawall, "fail_fast").await, (1, 1));
    let status = seawall.command("status api").await.unwrap();
    assert!(status.contains("healthy (observed)"), "{status}");
    assert!(status.contains("Only observing") && !status.contains("Refusing"), "{status}");
}

#[tokio::test]
async fn a_caller_that_leaves_ends_the_send() {
    let upstream = Upstream::always(hold());
    let seawall = observing(&upstream, "").await;
    let call = seawall.get("/api/slow").spawn();
    let held = upstream.held().await;
    call.hang_up().await;
    held.abandoned().await;
    seawall.metric_reaches("seawall_cancelled_total", 1).await;
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn streams_are_classified_and_their_tokens_counted() {
    let content = "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}]}\n\n";
    let usage =
        "data: {\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":7}}\n\ndata: [DONE]\n\n";
    let whole =
        status(200).json(json!({ "usage": { "prompt_tokens": 10, "completion_tokens": 20 } }));
    let stream = |text: &[&str]| events().then(chunk(text.concat())).then(end());
    let upstream = Upstream::in_turn([stream(&[content, usage]), whole]);
    let seawall = observing(&upstream, OPENAI).await;
    seawall.chat("a").await;
    seawall.chat("b").await;
    assert_eq!(seawall.metric("seawall_tokens_total").await, 42.0);

    upstream.now([stream(&[content]), stream(&["data: {\"error\":{\"code\":503}}\n\n"])]);
    assert_eq!(seawall.chat("c").await.text(), content);
    seawall.chat("d").await;
    assert_eq!(seawall.metric(r#"seawall_attempts_total{rule="stream_cut"}"#).await, 1.0);
    assert_eq!(seawall.metric(r#"seawall_requests_total{class="transient"}"#).await, 2.0);
    assert_eq!(would(&seawall, "retry").await, (1, 0));
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn a_pool_sends_each_call_to_its_first_member_once() {
    let [east, west] = [(); 2].map(|()| Upstream::always(status(503)));
    let policy = Policy::new()
        .upstream("east", &east, "headers: { authorization: Bearer east }")
        .upstream("west", &west, "")
        .set("{ mode: observe, upstreams: { api: { pool: [east, west] } } }");
    let seawall = policy.start().await;
    assert_eq!(seawall.get("/api/x").bearer("app").await.status, 503);
    assert_eq!((east.count(), west.count()), (1, 0));
    assert_eq!(east.last().header("authorization"), Some("Bearer east"));
    assert_eq!(east.last().header("x-correlation-id"), None);
    assert_eq!(would(&seawall, "retry").await, (1, 0));

    west.now([ok("")]);
    seawall.reload(&policy.set("upstreams: { api: { mode: enforce } }")).await;
    assert_eq!(seawall.get("/api/x").await.status, 200);
}

#[tokio::test]
async fn a_websocket_opens_and_a_redirect_still_leads_to_the_provider() {
    let switch = "HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    let upstream =
        Upstream::in_turn([raw(switch).then(echo()), status(302).header("location", "/b")]);
    let seawall = observing(&upstream, "").await;
    let call =
        seawall.get("/api/ws").header("connection", "upgrade").header("upgrade", "websocket");
    let Open { head, mut wire } = call.open().await;
    wire.write("ping").await.unwrap();
    assert_eq!((head.status, &wire.exactly(4).await.unwrap()[..]), (101, &b"ping"[..]));
    assert_eq!(seawall.get("/api/a").await.header("location"), Some("/api/b"));
}

#[tokio::test]
async fn http2_passes_trailers_and_resends_only_what_a_pooled_connection_refused() {
    let ending =
        chunked(200).header("trailer", "x-sum").then(chunk("a")).then(end().header("x-sum", 7));
    let upstream = Upstream::in_turn([ending, close(), ok("b"), reset()]).http2(10);
    let seawall =
        Policy::api(&upstream, "{ mode: observe, http2: true }").set("workers: 1").start().await;
    let answer = seawall.post("/api/first").header("te", "trailers").await;
    assert_eq!((answer.text(), only(&answer.trailers, "x-sum")), ("a", Some("7")));
    assert_eq!(seawall.post("/api/refused").await.text(), "b");
    seawall.get("/api/broken").await.assert_error(502, "upstream_failed");
    assert_eq!(upstream.targets(), ["/first", "/refused", "/refused", "/broken"]);
}

#[tokio::test]
async fn what_was_queued_before_is_still_delivered_with_retries() {
    let upstream = Upstream::down();
    let policy =
        Policy::api(&upstream, "{ queue: { base_delay: 50ms, max_delay: 50ms }, breaker: off }");
    let mut seawall = policy.start().await;
    assert_eq!(seawall.post("/api/mail").header("prefer", "respond-async").await.status, 202);
    seawall.write_policy(&policy.set(OBSERVE).yaml());
    seawall.restart().await;
    upstream.now([status(429), ok("")]);
    upstream.come_up();
    seawall.metric_reaches("seawall_rescued_total", 1).await;
    assert_eq!(upstream.count(), 2);
}
