//! Requests are kept for resending, within a budget.

use crate::support::*;

#[tokio::test]
async fn a_body_is_resent_identically_whether_sized_or_chunked() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "throttle: off").await;
    for size in [100 * KIB, 5 * MIB] {
        let call = seawall.post("/api/upload").body(noise(size));
        for call in [call.clone(), call.chunked()] {
            upstream.now([throttle(1), ok("")]);
            assert_eq!(call.await.attempts(), 2);
            assert!(upstream.seen().iter().rev().take(2).all(|seen| seen.body == noise(size)));
        }
    }
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn a_body_above_the_replay_limit_gets_one_attempt_and_a_visible_reason() {
    let upstream = Upstream::always(status(503));
    let seawall = Policy::api(&upstream, PLAIN).set("limits: { replay: 1MiB }").start().await;
    let upload = |size| seawall.call("PUT", "/api/upload").body(noise(size));

    assert_eq!(upload(MIB).await.attempts(), 3);
    for call in [upload(MIB + 1), upload(MIB + 1).chunked()] {
        let answer = call.await;
        assert_eq!((answer.status, answer.attempts()), (503, 1));
        assert_eq!(answer.header("seawall-stopped"), Some("body_too_large"));
        assert!(upstream.last().body == noise(MIB + 1));
    }
    assert_eq!(
        seawall.metric("seawall_retries_stopped_total{reason=\"body_too_large\"}").await,
        2.0
    );
}

#[tokio::test]
async fn many_large_uploads_to_a_slow_reader_stay_within_one_budget() {
    let upstream = Upstream::always(ok(""));
    upstream.set_reading(false);
    let policy = Policy::api(&upstream, "").set("limits: { replay: 16MiB, buffer: 32MiB }");
    let seawall = policy.start().await;
    let upload = seawall.post("/api/upload").body(noise(10 * MIB));
    // Many more would fill the kernel's socket buffers, and stall the tests beside this one.
    let uploads = Vec::from_iter((0..50).map(|n| match n % 2 {
        0 => upload.clone().spawn(),
        _ => upload.clone().chunked().spawn(),
    }));

    seawall.metric_reaches("seawall_in_flight", 50).await;
    assert!(seawall.metric("seawall_buffered_bytes").await <= (32 * MIB) as f64);
    #[cfg(target_os = "linux")]
    assert!(seawall.peak_memory() < 160 * MIB, "{} MiB", seawall.peak_memory() / MIB);

    for upload in uploads {
        upload.hang_up().await;
    }
    upstream.set_reading(true);
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn paused_prompts_that_fill_the_budget_leave_other_upstreams_their_retries() {
    let (llm, stripe) =
        (Upstream::always(throttle(25_000)), Upstream::in_turn([status(503), ok("{}")]));
    let policy = Policy::api(&stripe, STRIPE).upstream("llm", &llm, PAUSES);
    let seawall = policy.set("limits: { replay: 1MiB, buffer: 4MiB }").start().await;
    seawall.get("/llm/x").header("seawall-timeout", "10s").await;
    let mut prompts = Vec::new();
    for size in (8..=19).rev().flat_map(|power| [1 << power; 8]) {
        prompts.push(seawall.line_up(seawall.post("/llm/x").body(noise(size))).await);
    }

    let answer = seawall.charge().body(noise(KIB)).await;
    assert_eq!((answer.status, answer.attempts()), (200, 2));
}

#[tokio::test]
async fn one_credentials_paused_prompts_leave_room_for_anothers_keyed_write() {
    let upstream = Upstream::in_turn([throttle(25_000), ok("{}")]);
    let policy = Policy::api(&upstream, PAUSES).set("upstreams: { api: { idempotency: on } }");
    let seawall = policy.set("limits: { replay: 1MiB, buffer: 4MiB }").start().await;
    seawall.get("/api/x").bearer("a").header("seawall-timeout", "10s").await;
    let mut prompts = Vec::new();
    for size in (0..=19).rev().flat_map(|power| [1 << power; 8]) {
        prompts.push(seawall.line_up(seawall.post("/api/x").bearer("a").body(noise(size))).await);
    }

    let write = seawall.post("/api/x").bearer("b").header("idempotency-key", "k").body("{}");
    assert_eq!(write.await.status, 200);
}

#[tokio::test]
async fn a_caller_that_sends_everything_before_reading_still_gets_the_refusal() {
    let upstream = Upstream::always(ok(""));
    let policy = Policy::api(&upstream, "rate_limit: { requests: 1/h }");
    let seawall = policy.set("limits: { replay: 1MiB }").start().await;
    seawall.get("/api/x").await;
    let upload = seawall.post("/api/x").body(noise(20 * MIB));

    upload.clone().await.assert_error(429, "rate_limited");
    upload.clone().chunked().await.assert_error(429, "rate_limited");
    Call { target: "/nobody".into(), ..upload }.await.assert_error(404, "unknown_upstream");
}

#[tokio::test]
async fn a_provider_that_refuses_an_upload_early_is_heard() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url =
        format!("upstreams: {{ api: {{ url: 'http://{}' }} }}", listener.local_addr().unwrap());
    let seawall = Policy::new().set(&url).set("limits: { replay: 24MiB }").start().await;
    for (size, closes) in [(20 * MIB, false), (20 * MIB, true), (30 * MIB, false), (30 * MIB, true)]
    {
        let upload = seawall.post("/api/x").body(noise(size)).spawn();
        let mut wire = Wire::new(Box::new(soon("the upload", listener.accept()).await.unwrap().0));
        wire.head().await.unwrap();
        wire.perform(status(413).body("too big").0.remove(0)).await.unwrap();
        let _still_open = (!closes).then_some(wire);

        let answer = upload.await;
        assert_eq!((answer.status, answer.text()), (413, "too big"), "{size} {closes}");
    }
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn a_body_that_streams_through_is_still_retried_while_none_of_it_has_left() {
    let upstream = Upstream::down();
    let policy = Policy::api(&upstream, "retry: { attempts: 10 }");
    let seawall = policy.set("limits: { replay: 64KiB }").start().await;
    let upload = seawall.post("/api/upload").body(noise(5 * MIB)).chunked().spawn();
    seawall.logged(|line| line["rule"] == "unreachable").await;
    upstream.come_up();

    assert_eq!(upload.await.status, 200);
    assert!(upstream.last().body == noise(5 * MIB));
}
