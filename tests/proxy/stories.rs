//! Each call has one story, is found by any of its ids, and is counted once, by its end.

use crate::{
    idempotency::{KEYED, write},
    queue::{QUEUED, enqueue, reaches},
    support::*,
};

async fn api(seawall: &Seawall, path: &str) -> Value {
    seawall.admin_call("GET", &format!("/api/{path}")).await.json()
}

async fn calls(seawall: &Seawall, id: &str) -> Vec<Value> {
    api(seawall, &format!("calls?id={id}")).await["calls"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_call_that_is_queued_held_and_delivered_is_one_success() {
    let upstream = Upstream::always(ok("sent"));
    let seawall = Seawall::before(&upstream, QUEUED).await;
    seawall.command("breaker open api").await.unwrap();
    let job = enqueue(write(&seawall, "k-1").header("x-correlation-id", "c-1")).await;
    let history = async || seawall.get(&job).await.json()["history"][0].clone();
    eventually("a round", async || !history().await.is_null()).await;
    let first = history().await;
    eventually("another", async || history().await != first).await;
    assert_eq!(seawall.metric("seawall_requests_total").await, 0.0);

    seawall.command("breaker auto api").await.unwrap();
    seawall.metric_reaches(r#"seawall_requests_total{class="success"}"#, 1).await;
    assert_eq!(seawall.metric("seawall_requests_total").await, 1.0);
    assert_eq!(seawall.metric("seawall_shielded_total").await, 0.0);
    for id in ["c-1", "k-1", job.rsplit('/').next().unwrap()] {
        let [call] = &calls(&seawall, id).await[..] else { panic!("not one story for {id}") };
        assert_eq!(call["record"]["stage"], "delivered");
        assert_eq!(call["record"]["history"][0]["error"], "switched_off");
    }
    let failures = api(&seawall, "failures").await;
    assert_eq!(
        (&failures["total"], &failures["failures"][0]["class"]),
        (&json!(1), &json!("success"))
    );
}

#[tokio::test]
async fn queued_calls_that_die_have_failed_and_are_found_after_a_restart() {
    let upstream = Upstream::always(status(400).header("x-request-id", "req-9"));
    let mut seawall = Seawall::before(&upstream, QUEUED).await;
    let job = enqueue(write(&seawall, "k-1").header("x-correlation-id", "c-1")).await;
    reaches(seawall.get(&job), "dead").await;
    seawall.metric_reaches(r#"seawall_requests_total{class="permanent"}"#, 1).await;
    assert_eq!(seawall.metric("seawall_requests_total").await, 1.0);
    assert_eq!(seawall.metric("seawall_queue_dead_total").await, 1.0);
    let status = api(&seawall, "status").await["upstreams"][0].clone();
    assert_eq!((&status["health"], &status["traffic"]["failed"]), (&json!("failing"), &json!(1)));

    seawall.restart().await;
    for id in ["c-1", "k-1", "req-9", job.rsplit('/').next().unwrap()] {
        assert_eq!(calls(&seawall, id).await[0]["record"]["stage"], "dead", "{id}");
        assert!(seawall.command(&format!("dlq show {id}")).await.unwrap().contains("one order"));
    }
    assert!(calls(&seawall, "c-2").await.is_empty());
}

#[tokio::test]
async fn what_the_kill_switch_refuses_is_no_failure() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "").await;
    seawall.command("breaker open api").await.unwrap();
    seawall.get("/api/x").await.assert_error(503, "circuit_open");
    seawall.command("breaker auto api").await.unwrap();

    let status = api(&seawall, "status").await["upstreams"][0].clone();
    assert_eq!(status["health"], "healthy");
    assert_eq!(status["doing"], json!(["1 call refused while an operator had it switched off."]));
    assert_eq!(seawall.metric("seawall_requests_total").await, 0.0);
    assert_eq!(seawall.metric(r#"seawall_shielded_total{reason="switched_off"}"#).await, 1.0);
}

#[tokio::test]
async fn a_keyed_write_whose_caller_left_is_followed_to_its_end() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, KEYED).await;
    let pending = write(&seawall, "k").spawn();
    let held = upstream.held().await;
    pending.hang_up().await;
    seawall.metric_reaches("seawall_cancelled_total", 1).await;
    held.send(status(201));
    let ends = async || {
        Vec::from_iter(calls(&seawall, "k").await.iter().map(|it| it["recent"]["status"].clone()))
    };
    eventually("its end", async || ends().await == [201]).await;
    assert_eq!(seawall.metric("seawall_unknown_outcomes").await, 0.0);
}
