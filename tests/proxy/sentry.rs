//! Sentry gets what needs a person, once, and cannot hold up a call.

use crate::support::*;

fn dsn(sentry: &Upstream) -> String {
    format!("http://public@{}/prefix/42", sentry.address)
}

fn reporting(upstream: &Upstream, sentry: &Upstream) -> Policy {
    Policy::api(upstream, OPENAI).env("SENTRY_DSN", &dsn(sentry))
}

fn titles(sentry: &Upstream) -> Vec<Value> {
    sentry.seen().iter().map(|envelope| event(envelope)["message"]["formatted"].take()).collect()
}

fn event(envelope: &Seen) -> Value {
    let lines = Vec::from_iter(envelope.text().lines());
    let [head, item, event] = [0, 1, 2].map(|at| serde_json::from_str::<Value>(lines[at]).unwrap());
    assert_eq!(item, json!({ "type": "event", "length": lines[2].len() }));
    assert_eq!(head["event_id"], event["event_id"]);
    event
}

#[tokio::test]
async fn twelve_thousand_failures_make_a_handful_of_events() {
    let mut replies =
        [status(400), status(404), error(429, "insufficient_quota", "")].into_iter().cycle();
    let upstream = Upstream::with(move |_| replies.next().unwrap());
    let (down, sentry) = (Upstream::down(), Upstream::always(ok("{}")));
    let policy = reporting(&upstream, &sentry);
    let mut seawall = policy.upstream("down", &down, "retry: { attempts: 1 }").start().await;

    let mut wire = Wire::connect(seawall.address).await;
    for number in 0..12_000 {
        let path = if number % 20 == 0 { "api" } else { "down" };
        seawall.get(&format!("/{path}/{number}")).on(&mut wire).await.unwrap();
    }
    seawall.stop().await;
    assert_eq!(titles(&sentry), ["down: breaker opened", "api: critical error no_credit"]);
}

#[tokio::test]
async fn an_event_names_the_call_and_holds_no_secret() {
    let upstream =
        Upstream::always(error(401, "invalid_api_key", "MARKER").header("x-request-id", "req_1"));
    let sentry = Upstream::always(ok("{}"));
    let settings =
        format!("{{ sentry: {{ dsn: '{}' }}, log: {{ user_id_header: x-user }} }}", dsn(&sentry));
    let policy = Policy::api(&upstream, OPENAI).set(&settings).env("SENTRY_ENVIRONMENT", "staging");
    let seawall = policy.start().await;
    let call = seawall.post("/api/MARKER?MARKER").bearer("MARKER").body("MARKER");
    call.header("x-user", "MARKER").header("x-correlation-id", "call-1").await;
    sentry.has_seen(1).await;

    let envelope = sentry.last();
    assert_eq!((&*envelope.method, &*envelope.target), ("POST", "/prefix/api/42/envelope/"));
    assert!(envelope.header("x-sentry-auth").unwrap().contains("sentry_key=public"));
    let sent = event(&envelope);
    assert_eq!([&sent["level"], &sent["environment"]], ["error", "staging"]);
    assert_eq!(sent["fingerprint"], json!(["attempt failed", "api", "bad_key"]));
    assert_eq!([&sent["tags"]["correlation_id"], &sent["tags"]["request_id"]], ["call-1", "req_1"]);

    seawall.write_policy("MARKER: MARKER");
    sentry.has_seen(2).await;
    assert_eq!(titles(&sentry)[1], "seawall: policy refused, the old one still serves");
    assert!(sentry.seen().iter().all(|envelope| !envelope.text().contains("MARKER")));
}

#[tokio::test]
async fn a_store_that_fails_is_reported() {
    let (upstream, sentry) = (Upstream::always(ok("")), Upstream::always(ok("{}")));
    let policy = Policy::api(&upstream, TWILIO).env("SENTRY_DSN", &dsn(&sentry));
    let mut seawall =
        policy.file("state", "a file, where the store's folder should be").start().await;
    let call = seawall.text_message("+1", "+2").header("idempotency-key", "k");
    call.await.assert_error(503, "store_unavailable");
    seawall.stop().await;
    assert_eq!(titles(&sentry), ["seawall: the store cannot be opened"]);
}

#[tokio::test]
async fn nothing_is_sent_while_sentry_asks_for_a_pause() {
    let upstream = Upstream::in_turn([
        error(401, "invalid_api_key", ""),
        error(429, "insufficient_quota", ""),
    ]);
    let sentry = Upstream::always(status(429).header("retry-after", 600));
    let mut seawall = reporting(&upstream, &sentry).start().await;
    for _ in 0..2 {
        assert_eq!(seawall.chat("m").await.class(), "critical");
    }
    seawall.stop().await;
    assert_eq!(titles(&sentry), ["api: critical error bad_key"]);
}

#[tokio::test]
async fn an_event_outlasts_a_blip_in_sentry() {
    let upstream = Upstream::always(error(401, "invalid_api_key", ""));
    let sentry = Upstream::in_turn([status(503), ok("{}")]);
    let seawall = reporting(&upstream, &sentry).start().await;
    seawall.chat("m").await;
    sentry.has_seen(2).await;
    assert_eq!(sentry.seen()[0].body, sentry.last().body);
}

#[tokio::test]
async fn a_sentry_that_hangs_holds_up_neither_calls_nor_the_exit() {
    let upstream = Upstream::in_turn([
        error(401, "invalid_api_key", ""),
        error(429, "insufficient_quota", ""),
    ]);
    let sentry = Upstream::always(hold());
    let mut seawall = reporting(&upstream, &sentry).start().await;
    seawall.chat("m").await;
    sentry.has_seen(1).await;
    assert_eq!(seawall.chat("m").await.class(), "critical");
    seawall.stop().await;
    assert_eq!(sentry.count(), 1);
}

#[tokio::test]
async fn a_bad_dsn_in_the_environment_is_reported_and_calls_go_on() {
    let upstream = Upstream::always(ok(""));
    let seawall =
        Policy::api(&upstream, "").env("SENTRY_DSN", "https://MARKER@localhost").start().await;
    let line = seawall.logged(|line| line["message"] == "Sentry is off").await.to_string();
    assert!(line.contains("names no project") && !line.contains("MARKER"), "{line}");
    assert_eq!(seawall.get("/api/x").await.status, 200);
}
