//! `hold_repeats`: an app with no keys repeats a write that got no answer.

use std::time::Duration;

use crate::{queue::later, support::*};

const SLACK: &str = "{ provider: slack, breaker: off }";

fn post(seawall: &impl Front, text: &str) -> Call {
    seawall.post("/api/api/chat.postMessage").bearer("bot").form(&[("text", text)])
}

#[track_caller]
fn assert_held(answer: &Answer) {
    assert_eq!((answer.status, answer.attempts()), (502, 0), "{answer:?}");
    assert!(answer.is_outcome_unknown() && answer.text().contains("risk_duplicates"));
}

#[tokio::test]
async fn each_messaging_preset_stops_a_repeat_and_needs_no_store() {
    for provider in ["twilio", "postmark", "sendgrid", "slack", "github"] {
        let upstream = Upstream::in_turn([reset(), ok("twice")]);
        let seawall = Seawall::before(&upstream, &format!("provider: {provider}")).await;
        let call = seawall.post("/api/messages").body("Hi");
        assert!(call.clone().await.is_outcome_unknown());
        assert_held(&call.clone().header("x-request-id", "2").await);
        assert_held(&call.header("cookie", "lb=2").await);
        assert_eq!(upstream.count(), 1);
        assert!(!seawall.folder().join("state/seawall/store.db").exists());
    }
}

#[tokio::test(start_paused = true)]
async fn every_way_of_getting_no_answer_begins_a_hold() {
    let upstream = Upstream::always(ok(""));
    let settings = "{ hold_repeats: 90s, timeout: { attempt: 5s }, breaker: off }";
    let seawall = InProcess::before(&upstream, settings);
    let cut_short = raw("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{").then(close());
    for (text, reply) in [("timeout", hold()), ("cut short", cut_short)] {
        upstream.now([reply]);
        assert!(post(&seawall, text).await.is_outcome_unknown());
        assert_held(&post(&seawall, text).await);
    }

    upstream.now([chunked(200).then(chunk("{")).then(wait(ms(50))).then(reset())]);
    assert!(post(&seawall, "cut later").open().await.rest().await.is_err());
    assert_held(&post(&seawall, "cut later").await);

    upstream.now([chunked(200).then(chunk("{")).then(hold())]);
    let stalled = post(&seawall, "stalled").open().await;
    sleep(ms(3000)).await;
    drop(stalled);
    sleep(ms(1)).await;
    assert_held(&post(&seawall, "stalled").await);

    upstream.now([hold()]);
    let caller = post(&seawall, "left").spawn();
    upstream.has_seen(5).await;
    caller.hang_up().await;
    sleep(ms(1)).await;
    assert_held(&post(&seawall, "left").await);
    assert_eq!(upstream.count(), 5);
}

#[tokio::test(start_paused = true)]
async fn half_an_hour_of_backoff_is_stopped_and_a_later_write_is_not() {
    let upstream = Upstream::in_turn([reset(), reset(), ok("")]);
    let seawall = InProcess::before(&upstream, SLACK);
    for text in ["retried", "meant"] {
        post(&seawall, text).await;
    }
    for retry in 0..10 {
        sleep(Duration::from_secs(2 << retry)).await;
        assert_held(&post(&seawall, "retried").await);
        if retry == 5 {
            assert_eq!(post(&seawall, "meant").await.status, 200);
        }
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_repeat_after_an_answer_or_of_a_write_that_was_never_sent_is_sent() {
    let upstream = Upstream::in_turn([status(500), ok(""), ok(""), hold(), ok("")]);
    let seawall = InProcess::before(&upstream, "{ provider: slack, concurrency: { max: 1 } }");
    for status in [500, 200, 200] {
        assert_eq!(post(&seawall, "Hi").await.status, status);
    }
    let _slow = post(&seawall, "slow").spawn();
    let held = upstream.held().await;
    let in_line = post(&seawall, "Hi").spawn();
    eventually("it to wait", async || seawall.waiting() == 1).await;
    in_line.hang_up().await;
    eventually("it to leave", async || seawall.waiting() == 0).await;
    held.send(ok(""));
    assert_eq!((post(&seawall, "Hi").await.status, upstream.count()), (200, 5));
}

#[tokio::test(start_paused = true)]
async fn two_writes_whose_callers_both_wait_are_two_calls() {
    let upstream = Upstream::in_turn([hold(), ok("second")]);
    let seawall = InProcess::before(&upstream, "{ provider: slack, concurrency: { max: 1 } }");
    let _first = post(&seawall, "Hi").spawn();
    let held = upstream.held().await;
    let second = post(&seawall, "Hi").spawn();
    eventually("it to wait", async || seawall.waiting() == 1).await;
    held.send(reset());
    assert_eq!(second.await.text(), "second");
}

#[tokio::test]
async fn other_writes_a_key_and_an_operator_get_past_a_hold() {
    let upstream = Upstream::in_turn([reset(), ok("")]);
    let seawall = Seawall::before(&upstream, TWILIO).await;
    let text = || seawall.text_message("+1", "+2");
    text().bearer("old").await;
    assert_held(&text().bearer("rotated").await);

    let mut other_account = text().bearer("old");
    other_account.target = other_account.target.replace("AC1", "AC2");
    let keyed = text().bearer("old").header("idempotency-key", "k");
    for call in [other_account, seawall.text_message("+1", "+3").bearer("old"), keyed] {
        assert_eq!(call.await.status, 200);
    }
    let told = seawall.command("forget api").await.unwrap();
    assert_eq!(told, "Forgot 0 remembered refusals and 1 unanswered write.\n");
    assert_eq!(text().bearer("old").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn harmless_repeats_other_callers_and_accepted_risks_are_not_held() {
    let cases = [
        ("{ provider: github, retry: off }", "PUT", "/api/user/starred/a/b", "same"),
        ("{ provider: slack, retry: off }", "POST", "/api/api/users.list", "same"),
        ("provider: slack", "POST", "/api/api/chat.update", "same"),
        ("provider: slack", "POST", "/api/api/chat.postMessage", "other"),
        (
            "{ provider: slack, retry: { attempts: 1, risk_duplicates: true } }",
            "POST",
            "/api/x",
            "same",
        ),
        ("{}", "POST", "/api/orders", "same"),
    ];
    for (settings, method, target, token) in cases {
        let upstream = Upstream::in_turn([reset(), ok("")]);
        let seawall = InProcess::before(&upstream, settings);
        assert_eq!(seawall.call(method, target).bearer("same").await.status, 502);
        assert_eq!(seawall.call(method, target).bearer(token).await.status, 200, "{target}");
    }
}

#[tokio::test]
async fn a_repeat_is_neither_queued_nor_failed_over() {
    let (upstream, spare) = (Upstream::always(reset()), Upstream::always(reset()));
    let settings = "{ provider: slack, queue: {}, fallback: { upstream: spare } }";
    let seawall = Policy::api(&upstream, settings).upstream("spare", &spare, "{}").start().await;
    post(&seawall, "lost here").await;
    seawall.command("breaker open api").await.unwrap();
    assert!(post(&seawall, "lost there").await.is_outcome_unknown());
    for text in ["lost here", "lost there"] {
        assert_held(&post(&seawall, text).await);
        assert_held(&later(post(&seawall, text)).await);
    }
    assert_eq!((upstream.count(), spare.count()), (1, 1));
}

#[tokio::test]
async fn a_hold_outlives_restarts_until_it_is_ended() {
    for key in [None, Some("1".repeat(64))] {
        let upstream = Upstream::in_turn([reset(), ok("")]);
        let policy = Policy::api(&upstream, SLACK);
        let policy = key.iter().fold(policy, |policy, key| policy.env("SEAWALL_STORE_KEY", key));
        let mut seawall = policy.start().await;
        assert!(post(&seawall, "lost").await.is_outcome_unknown());
        assert_eq!(post(&seawall, "answered").await.status, 200);
        seawall.stop().await;
        for _ in 0..2 {
            seawall.restart().await;
            assert_held(&post(&seawall, "lost").await);
        }
        assert_eq!(post(&seawall, "answered").await.status, 200);
        seawall.restart().await;
        seawall.command("forget api").await.unwrap();
        seawall.restart().await;
        assert_eq!((post(&seawall, "lost").await.status, upstream.count()), (200, 4));
    }
}

#[tokio::test]
async fn a_write_that_was_on_the_wire_in_a_crash_is_held_and_listed_once() {
    let throttled = status(429).header("retry-after", "20");
    let upstream = Upstream::in_turn([hold(), throttled, ok("")]);
    let mut seawall = Seawall::before(&upstream, "{ hold_repeats: 90s }").await;
    let _sent = post(&seawall, "sent").spawn();
    let _held = upstream.held().await;
    let _waiting = seawall.line_up(post(&seawall, "throttled")).await;
    seawall.restart().await;

    assert_eq!(post(&seawall, "throttled").await.status, 200);
    for id in ["second", "third"] {
        assert_held(&post(&seawall, "sent").header("x-correlation-id", id).await);
    }
    assert_eq!(seawall.metric("seawall_unknown_outcomes").await, 1.0);
    seawall.command("unknown resolve second --did-not-happen").await.unwrap();
    seawall.restart().await;
    assert_eq!((post(&seawall, "sent").await.status, upstream.count()), (200, 4));
}

#[tokio::test]
async fn with_no_folder_to_write_in_calls_go_on_and_holds_are_in_memory() {
    let upstream = Upstream::in_turn([reset(), ok("")]);
    let seawall = Policy::api(&upstream, SLACK).file("state", "not a folder").start().await;
    post(&seawall, "lost").await;
    assert_held(&post(&seawall, "lost").await);
    assert_eq!(post(&seawall, "other").await.status, 200);
    seawall.logged(|line| line["message"].to_string().contains("cannot be saved")).await;
}

fn on_redis(upstream: &Upstream, address: impl std::fmt::Display) -> Policy {
    let store = format!("store: {{ redis: 'redis://{address}' }}");
    Policy::api(upstream, SLACK).set(&store).env("SEAWALL_STORE_KEY", &"1".repeat(64))
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_new_replica_gets_the_holds_that_still_stand() {
    let (upstream, folder) = (Upstream::always(reset()), tempfile::tempdir().unwrap());
    let (_server, address) = crate::old_stores::redis_server(folder.path()).await;
    let policy = on_redis(&upstream, address);
    let mut old = policy.start().await;
    post(&old, "forgotten").await;
    old.command("forget api").await.unwrap();
    post(&old, "resolved").header("x-correlation-id", "resolved").await;
    old.command("unknown resolve resolved --did-not-happen").await.unwrap();
    post(&old, "lost").await;
    old.stop().await;

    upstream.now([ok("")]);
    let new = policy.start().await;
    assert_held(&post(&new, "lost").await);
    for text in ["forgotten", "resolved"] {
        assert_eq!(post(&new, text).await.status, 200, "{text}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_share_their_holds() {
    let (upstream, folder) = (Upstream::always(reset()), tempfile::tempdir().unwrap());
    let (_server, address) = crate::old_stores::redis_server(folder.path()).await;
    let policy = on_redis(&upstream, address);
    let (one, other) = (policy.start().await, policy.start().await);
    // Only a repeat shows whether the other has heard, and one that it sends begins a hold there.
    let mut tries = 0;
    eventually("a hold to be shared", async || {
        tries += 1;
        post(&one, &tries.to_string()).await;
        sleep(ms(100)).await;
        post(&other, &tries.to_string()).await.attempts() == 0
    })
    .await;
    upstream.now([ok("")]);
    eventually("the other to forget", async || {
        one.command("forget api").await.unwrap();
        post(&other, &tries.to_string()).await.status == 200
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_graphql_mutation_is_held_and_a_query_is_not() {
    for (query, sends) in [("mutation { star }", 1), ("{ viewer { login } }", 2)] {
        let upstream = Upstream::in_turn([reset(), ok("{}")]);
        let seawall = InProcess::before(&upstream, "{ provider: github, retry: off }");
        for _ in 0..2 {
            seawall.post("/api/graphql").json(json!({ "query": query })).await;
        }
        assert_eq!(upstream.count(), sends, "{query}");
    }
}
