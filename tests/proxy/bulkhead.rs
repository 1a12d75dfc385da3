//! Slots, and the line in front of them.

use crate::support::*;

const ONE_SLOT: &str = "concurrency: { max: 1 }";

#[tokio::test]
async fn a_hung_upstream_fills_its_own_line_and_starves_no_other() {
    let (hung, healthy) = (Upstream::always(hold()), Upstream::always(ok("")));
    let policy = Policy::api(&hung, "").upstream("healthy", &healthy, "");
    let seawall = policy.set("defaults: { concurrency: { max: 2, max_waiting: 3 } }").start().await;
    let calls = tokio::spawn(together(vec![seawall.get("/api/x"); 5]));
    let held = [hung.held().await, hung.held().await];
    seawall.metric_reaches("seawall_waiting", 3).await;

    seawall.get("/api/x").await.assert_error(503, "overloaded");
    assert_eq!(seawall.get("/healthy/x").await.status, 200);
    assert_eq!(seawall.metric(r#"seawall_in_flight{upstream="api"}"#).await, 2.0);
    assert_eq!(seawall.metric(r#"seawall_shielded_total{reason="overloaded"}"#).await, 1.0);
    assert_eq!(hung.count(), 2);

    hung.now([ok("")]);
    held.iter().for_each(|call| call.send(ok("")));
    assert!(calls.await.unwrap().iter().all(|answer| answer.status == 200));
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn a_stream_holds_its_slot_until_it_ends_in_whatever_way() {
    let upstream = Upstream::with(|seen| match &*seen.target {
        "/stream" => events().then(chunk("data: 1\n\n")).then(hold()),
        _ => ok(""),
    });
    let seawall = Seawall::before(&upstream, ONE_SLOT).await;
    for ending in [Some(end()), Some(reset()), Some(close()), None] {
        let stream = seawall.get("/api/stream").open().await;
        let held = upstream.held().await;
        let next = seawall.line_up(seawall.get("/api/next")).await;
        match ending {
            Some(ending) => held.send(ending),
            None => drop(stream),
        }
        assert_eq!(next.await.status, 200);
        seawall.comes_to_rest().await;
    }
}

#[tokio::test]
async fn a_stream_that_times_out_frees_its_slot() {
    let stalled = events().then(chunk("data: 1\n\n")).then(hold());
    let upstream = Upstream::in_turn([stalled, ok("")]);
    let settings = "{ concurrency: { max: 1 }, timeout: { idle: 1s } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let _stream = seawall.get("/api/stream").open().await;
    assert_eq!(seawall.get("/api/next").await.status, 200);
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn a_call_in_backoff_holds_no_slot() {
    let upstream = Upstream::in_turn([status(503).body("down"), ok("")]);
    let settings = "{ concurrency: { max: 1 }, retry: { base_delay: 30s } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let backing_off = seawall.get("/api/x").spawn();
    upstream.has_seen(1).await;
    assert_eq!(seawall.get("/api/x").await.status, 200);
    assert!(!backing_off.is_answered());
}

#[tokio::test]
async fn a_call_that_leaves_the_line_or_runs_out_of_time_is_never_sent() {
    let upstream = Upstream::in_turn([hold(), ok("")]);
    let seawall = Seawall::before(&upstream, ONE_SLOT).await;
    let _first = seawall.get("/api/first").spawn();
    let held = upstream.held().await;

    seawall.line_up(seawall.post("/api/left").body("order")).await.hang_up().await;
    let late = seawall.post("/api/late").header("seawall-timeout", "200ms").await;
    late.assert_error(503, "overloaded");
    assert!(!late.is_outcome_unknown());
    seawall.metric_reaches("seawall_waiting", 0).await;

    held.send(ok(""));
    seawall.get("/api/last").await;
    assert_eq!(upstream.targets(), ["/first", "/last"]);
}

/// The order in which calls of these priorities, lined up in turn, reach the upstream.
async fn served_in_order(priorities: &[&str]) -> Vec<String> {
    let upstream = Upstream::in_turn([hold(), ok("")]);
    let seawall = Seawall::before(&upstream, ONE_SLOT).await;
    let mut calls = vec![seawall.get("/api/first").spawn()];
    let held = upstream.held().await;
    for &priority in priorities {
        let call = seawall.get(&format!("/api/{priority}"));
        let call =
            if priority == "normal" { call } else { call.header("seawall-priority", priority) };
        calls.push(seawall.line_up(call).await);
    }
    held.send(ok(""));
    for call in calls {
        assert_eq!(call.await.status, 200);
    }
    upstream.targets().split_off(1)
}

#[tokio::test]
async fn an_interactive_call_passes_batch_calls() {
    assert_eq!(served_in_order(&["low", "normal", "high"]).await, ["/high", "/normal", "/low"]);
}

#[tokio::test]
async fn a_batch_call_is_not_starved() {
    let mut priorities = vec!["high"; 40];
    priorities[0] = "low";
    let order = served_in_order(&priorities).await;
    assert_eq!((&*order[0], &*order[39]), ("/high", "/high"));
}

#[tokio::test]
async fn a_call_leaves_the_line_while_there_is_still_time_for_an_answer() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, ONE_SLOT).await;
    let first = seawall.get("/api/first").spawn();
    let held = upstream.held().await;
    let _second = seawall.line_up(seawall.get("/api/second")).await;
    sleep(ms(800)).await;
    held.send(ok(""));
    first.await;

    // Answers take 800 ms, so a turn that comes with 400 ms left is of no use.
    let held = upstream.held().await;
    let late = seawall.line_up(seawall.get("/api/late").header("seawall-timeout", "2s")).await;
    sleep(ms(1600)).await;
    held.send(ok(""));
    late.await.assert_error(503, "overloaded");
    assert_eq!(upstream.count(), 2);
}
