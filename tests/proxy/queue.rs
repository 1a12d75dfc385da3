//! `Prefer: respond-async`: what is accepted ends delivered or dead.

use crate::{idempotency::write, support::*};

pub const QUEUED: &str = "
    idempotency: { handled_by: seawall }
    queue: { base_delay: 10ms, max_delay: 50ms }
    retry: { base_delay: 1ms }
";

pub fn later(call: Call) -> Call {
    call.header("prefer", "respond-async")
}

/// Returns the job's `Location`.
pub async fn enqueue(call: Call) -> String {
    let accepted = later(call).await;
    assert_eq!(accepted.status, 202, "{accepted:?}");
    accepted.header("location").unwrap().into()
}

pub async fn reaches(status: Call, state: &str) -> Value {
    eventually(state, async || status.clone().await.json()["state"] == state).await;
    status.await.json()
}

#[tokio::test]
async fn a_call_is_accepted_delivered_and_reported_to_its_caller_alone() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, QUEUED).await;
    let call = seawall.post("/api/orders?rush=1").bearer("mine").header("x-correlation-id", "c-1");
    let accepted = call.header("prefer", "wait=5, Respond-Async").body(noise(MIB)).await;
    assert_eq!((accepted.status, accepted.json()["state"].as_str()), (202, Some("queued")));
    assert_eq!(accepted.header("preference-applied"), Some("respond-async"));
    let status = seawall.get(accepted.header("location").unwrap());

    let held = upstream.held().await;
    assert!(held.request.body == noise(MIB));
    assert_eq!(held.request.target, "/orders?rush=1");
    assert_eq!(held.request.header("authorization"), Some("Bearer mine"));
    assert_eq!(held.request.header("host"), Some(&*upstream.address.to_string()));
    assert_eq!(held.request.header("prefer"), Some("wait=5"));
    assert_eq!(status.clone().bearer("mine").await.json()["state"], "sending");

    held.send(ok(gzip("done")).header("content-encoding", "gzip"));
    let done = reaches(status.clone().bearer("mine"), "done").await;
    assert_eq!(
        (&done["response"]["status"], &done["response"]["body"]),
        (&json!(200), &json!("done"))
    );
    for stranger in [status.clone(), status.bearer("other"), seawall.get("/_seawall/queue/x")] {
        assert_eq!(stranger.await.status, 404);
    }
    seawall.metric_reaches("seawall_queue_depth", 0).await;
}

#[tokio::test]
async fn without_a_queue_the_preference_is_the_providers() {
    let upstream = Upstream::always(ok("now"));
    let seawall = Seawall::before(&upstream, PLAIN).await;
    assert_eq!(later(seawall.post("/api/orders")).await.text(), "now");
    assert_eq!(upstream.last().header("prefer"), Some("respond-async"));
}

#[tokio::test]
async fn the_queue_outlasts_an_outage_and_a_restart() {
    let upstream = Upstream::down();
    let settings =
        "{ queue: { base_delay: 1s, rounds: 99 }, retry: off, breaker: { open_for: 1s } }";
    let mut seawall = Seawall::before(&upstream, settings).await;
    let location = enqueue(seawall.post("/api/orders")).await;
    let tried = async || seawall.get(&location).await.json()["history"][0].is_object();
    eventually("a first round", tried).await;
    seawall.metric_reaches(r#"seawall_queue_depth{upstream="api"}"#, 1).await;
    assert!(seawall.metric("seawall_queue_oldest_seconds").await > 0.0);

    seawall.stop().await;
    seawall.restart().await;
    upstream.come_up();
    let done = reaches(seawall.get(&location), "done").await;
    assert_eq!(done["history"][0]["error"], "upstream_unreachable");
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_call_that_expires_while_seawall_is_down_is_not_sent() {
    let upstream = Upstream::down();
    let settings = "{ queue: { expires_after: 1s, base_delay: 200ms }, breaker: off }";
    let mut seawall = Seawall::before(&upstream, settings).await;
    let location = enqueue(seawall.post("/api/orders")).await;
    seawall.stop().await;
    sleep(ms(1000)).await;
    upstream.come_up();
    seawall.restart().await;
    assert_eq!(reaches(seawall.get(&location), "dead").await["reason"], "expired");
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_call_that_expires_in_line_is_not_sent() {
    let upstream = Upstream::always(hold());
    let settings = "{ queue: { expires_after: 300ms }, concurrency: { max: 1 } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let _live = seawall.get("/api/live").spawn();
    let _held = upstream.held().await;
    let location = enqueue(seawall.post("/api/orders")).await;
    assert_eq!(reaches(seawall.get(&location), "dead").await["reason"], "expired");
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn queued_calls_wait_behind_live_ones() {
    let upstream = Upstream::in_turn([hold(), ok("")]);
    let seawall = Seawall::before(&upstream, "{ queue: {}, concurrency: { max: 1 } }").await;
    let _first = seawall.get("/api/first").spawn();
    let held = upstream.held().await;
    enqueue(seawall.post("/api/queued")).await;
    seawall.metric_reaches("seawall_waiting", 1).await;
    let _live = seawall.line_up(seawall.get("/api/live")).await;
    held.send(ok(""));
    upstream.has_seen(3).await;
    assert_eq!(upstream.targets(), ["/first", "/live", "/queued"]);
}

#[tokio::test]
async fn each_kind_of_failure_makes_its_dead_letter() {
    let upstream = Upstream::with(|seen| match seen.text() {
        "refused" => twilio_error(400, 21211),
        "exhausted" => twilio_error(503, 20503),
        _ => reset(),
    });
    let settings = "
        { provider: twilio, queue: { rounds: 2, base_delay: 1ms }, breaker: off,
          retry: { attempts: 2, base_delay: 1ms } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let cases = [
        ("refused", "permanent", 1),
        ("exhausted", "transient", 4),
        ("outcome_unknown", "transient", 1),
    ];
    for (reason, class, sends) in cases {
        let before = upstream.count();
        let location = enqueue(seawall.text_message("+1", "+2").body(reason)).await;
        let dead = reaches(seawall.get(&location), "dead").await;
        assert_eq!((&dead["reason"], &dead["class"]), (&json!(reason), &json!(class)));
        assert_eq!((upstream.count() - before, &dead["attempts"]), (sends, &json!(sends)));
        assert_eq!(dead["rule"].is_string(), reason != "outcome_unknown");
    }
    seawall.metric_reaches(r#"seawall_dead_letters{upstream="api"}"#, 3).await;
}

#[tokio::test]
async fn a_crash_mid_send_is_unknown_unless_the_provider_keeps_keys() {
    let upstream = Upstream::in_turn([hold(), hold(), ok("charged")]);
    let stripe = "{ provider: stripe, queue: {} }";
    let policy = Policy::api(&upstream, stripe).upstream("plain", &upstream, QUEUED);
    let mut seawall = policy.start().await;
    let charge = enqueue(seawall.charge()).await;
    let first = upstream.held().await;
    let order = enqueue(seawall.post("/plain/orders")).await;
    let _held = upstream.held().await;

    seawall.restart().await;
    assert_eq!(reaches(seawall.get(&order), "dead").await["reason"], "outcome_unknown");
    reaches(seawall.get(&charge), "done").await;
    let key = first.request.header("idempotency-key").unwrap();
    assert_eq!((upstream.count(), upstream.last().header("idempotency-key")), (3, Some(key)));
}

#[tokio::test]
async fn a_crash_costs_nothing_to_the_calls_that_were_in_line() {
    let upstream = Upstream::in_turn([hold(), ok("")]);
    let mut seawall = Seawall::before(&upstream, "{ queue: {}, concurrency: { max: 1 } }").await;
    for _ in 0..10 {
        enqueue(seawall.post("/api/orders")).await;
    }
    let _held = upstream.held().await;
    seawall.metric_reaches("seawall_waiting", 9).await;
    seawall.restart().await;
    upstream.has_seen(10).await;
    seawall.metric_reaches("seawall_dead_letters", 1).await;
    seawall.metric_reaches("seawall_queue_depth", 0).await;
    assert_eq!(upstream.count(), 10);
}

#[tokio::test]
async fn a_crash_costs_nothing_to_the_calls_that_wait_between_sends() {
    let cases = [
        ("a pause", 10, status(429).header("retry-after", 25), "{}"),
        ("a rate limit", 1, twilio_error(503, 20503), "rate_limit: { requests: 3/m, burst: 1 }"),
        ("a backoff", 10, twilio_error(503, 20503), "retry: { base_delay: 20s }"),
    ];
    for (wait, texts, refusal, settings) in cases {
        let upstream = Upstream::always(refusal);
        let plain = "
            { provider: twilio, queue: {}, breaker: off, timeout: { total: 5m },
              retry: { base_delay: 1ms, budget: off } }";
        let policy = Policy::api(&upstream, plain).upstream("api", &upstream, settings);
        let mut seawall = policy.start().await;
        let mut locations = Vec::new();
        for to in 0..texts {
            locations.push(enqueue(seawall.text_message("+1", &format!("+{to}"))).await);
        }
        upstream.has_seen(1).await;
        seawall.metric_reaches("seawall_waiting", locations.len() as u32).await;

        seawall.kill().await;
        let before = upstream.count();
        upstream.now([status(201)]);
        seawall.restart().await;
        for location in &locations {
            reaches(seawall.get(location), "done").await;
        }
        assert_eq!(upstream.count() - before, locations.len(), "{wait}");
    }
}

#[tokio::test]
async fn a_shutdown_finishes_sends_and_leaves_the_rest_queued() {
    let upstream = Upstream::in_turn([hold(), ok("")]);
    let settings = "{ queue: { base_delay: 10ms }, concurrency: { max: 1 } }";
    let mut seawall = Seawall::before(&upstream, settings).await;
    let sending = enqueue(seawall.post("/api/sending")).await;
    let held = upstream.held().await;
    let waiting = enqueue(seawall.post("/api/waiting")).await;
    seawall.metric_reaches("seawall_waiting", 1).await;
    seawall.signal("TERM").await;
    seawall.metric_reaches("seawall_waiting", 0).await;
    held.send(ok(""));
    assert!(seawall.exited().await.success());
    assert_eq!(upstream.count(), 1);

    seawall.restart().await;
    reaches(seawall.get(&sending), "done").await;
    reaches(seawall.get(&waiting), "done").await;
    assert_eq!(upstream.targets(), ["/sending", "/waiting"]);
}

#[tokio::test]
async fn a_repeated_enqueue_is_one_job() {
    let upstream = Upstream::always(ok("done"));
    let policy = Policy::api(&upstream, QUEUED).upstream("api", &upstream, "dedupe: {}");
    let seawall = policy.start().await;
    for call in [write(&seawall, "k"), seawall.post("/api/no-key")] {
        let answers = together(vec![later(call.clone()); 20]).await;
        let location = answers[0].header("location").unwrap();
        assert!(
            answers.iter().all(|it| (it.status, it.header("location")) == (202, Some(location)))
        );
        reaches(seawall.get(location), "done").await;
        assert_eq!(later(call.clone()).await.json()["state"], "done");
        // A caller that did not ask for a 202 would take it for the provider's answer.
        let waiting = call.await;
        assert_eq!((waiting.text(), waiting.source()), ("done", Some("replay")));
    }
    later(write(&seawall, "k").body("other")).await.assert_error(422, "idempotency_conflict");

    write(&seawall, "live").await;
    assert_eq!(later(write(&seawall, "live")).await.text(), "done");
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn a_default_answer_is_no_delivery() {
    let upstream = Upstream::down();
    let settings = "
        queue: { base_delay: 10ms, max_delay: 50ms, rounds: 999 }
        breaker: off
        routes: [{ name: orders, match: POST /orders, fallback: { respond: { body: default } } }]
    ";
    let seawall = Seawall::before(&upstream, settings).await;
    let location = enqueue(seawall.post("/api/orders")).await;
    let tried = async || seawall.get(&location).await.json()["history"][0].is_object();
    eventually("a first round", tried).await;
    upstream.come_up();
    reaches(seawall.get(&location), "done").await;
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_call_that_is_redirected_has_not_been_delivered() {
    let upstream = Upstream::with(|seen| status(seen.target[1..].parse().unwrap()));
    let seawall = Seawall::before(&upstream, QUEUED).await;
    for (code, state) in [(301, "dead"), (307, "dead"), (308, "dead"), (303, "done")] {
        let location = enqueue(seawall.post(&format!("/api/{code}"))).await;
        assert_eq!(reaches(seawall.get(&location), state).await["response"]["status"], code);
    }
    assert_eq!(upstream.count(), 4);
}

#[tokio::test]
async fn a_call_in_the_default_store_does_not_go_to_another_policys_namesake() {
    let (own, namesake) = (Upstream::down(), Upstream::always(ok("")));
    let settings = "{ queue: { base_delay: 100ms, rounds: 999 }, retry: off, breaker: off }";
    let mut seawall = Seawall::before(&own, settings).await;
    let location = enqueue(seawall.post("/api/orders")).await;
    seawall.stop().await;

    seawall.write_policy(&Policy::api(&namesake, settings).yaml());
    seawall.restart().await;
    let turned_back = async || seawall.get(&location).await.text().contains("unknown_upstream");
    eventually("a round to be turned back", turned_back).await;

    own.come_up();
    seawall.reload(&Policy::api(&own, settings)).await;
    reaches(seawall.get(&location), "done").await;
    assert_eq!((own.count(), namesake.count()), (1, 0));
}
