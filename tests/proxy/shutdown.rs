//! A sidecar must outlive the app beside it, but not for long.

use crate::support::*;

fn endless_stream() -> Reply {
    events().then(chunk("data: 1\n\n")).then(hold())
}

#[tokio::test]
async fn a_stream_and_the_apps_last_call_both_finish() {
    let upstream = Upstream::in_turn([endless_stream(), ok("last")]);
    let mut seawall = Policy::api(&upstream, "").set("shutdown: { drain: 3s }").start().await;
    assert_eq!(seawall.admin_call("GET", "/readyz").await.status, 200);
    let stream = seawall.get("/api/stream").open().await;
    let held = upstream.held().await;

    seawall.signal("TERM").await;
    eventually("it to be unready", async || {
        seawall.admin_call("GET", "/readyz").await.status == 503
    })
    .await;
    assert_eq!(seawall.admin_call("GET", "/healthz").await.status, 200);
    held.send(chunk("data: 2\n\n").then(end()));
    assert_eq!(stream.rest().await.unwrap(), "data: 1\n\ndata: 2\n\n");

    sleep(ms(300)).await;
    assert_eq!(seawall.get("/api/last").await.text(), "last");
    assert!(seawall.exited().await.success());
}

#[tokio::test]
async fn calls_under_way_outlast_the_drain_and_idle_connections_do_not() {
    let upstream = Upstream::in_turn([hold(), ok(noise(8 * MIB))]);
    let mut seawall = Seawall::before(&upstream, PLAIN).await;
    let _idle = (Wire::connect(seawall.address).await, Http2::connect(seawall.address).await);
    let call = seawall.get("/api/x").spawn();
    let held = upstream.held().await;

    seawall.signal("TERM").await;
    held.send(wait(ms(300)).then(status(503)));
    assert!(call.await.body == noise(8 * MIB));
    assert!(seawall.exited().await.success());
}

#[tokio::test]
async fn a_stream_that_outlasts_the_grace_period_does_not_look_whole() {
    let upstream = Upstream::always(endless_stream());
    let mut seawall = Policy::api(&upstream, "").set("shutdown: { grace: 500ms }").start().await;
    let stream = seawall.get("/api/stream").open().await;
    let started = Instant::now();
    seawall.signal("TERM").await;

    assert!(!stream.rest().await.is_ok_and(|text| !text.contains("stream_cut")));
    seawall.exited().await;
    assert!(started.elapsed() >= ms(400));
}
