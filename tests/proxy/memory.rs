//! `limits.memory`. The full loads are in `benches/memory.py`.

use crate::support::*;

/// So little that memory is short from the first measurement on.
const ALWAYS_SHORT: &str = "limits: { memory: 32MiB, buffer: 32MiB }";

fn keyed(seawall: &Seawall, number: usize) -> Call {
    seawall.post("/api/x").header("idempotency-key", number).body("{}")
}

/// Holds 18 MiB in a call that is never answered, until seawall closes connections to save memory.
async fn short_of_memory(policy: Policy) -> (Seawall, impl Sized) {
    let (ballast, probe) = (Upstream::always(hold()), Upstream::always(ok(noise(2 * MIB))));
    let policy = policy.upstream("ballast", &ballast, "").upstream("probe", &probe, "");
    let seawall = policy.set(ALWAYS_SHORT).start().await;
    let call = seawall.post("/ballast/x").body(noise(18 * MIB)).spawn();
    ballast.has_seen(1).await;
    let closes = async || seawall.get("/probe/x").await.header("connection") == Some("close");
    eventually("memory to be short", closes).await;
    (seawall, (ballast, probe, call))
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn large_answers_to_many_keyed_writes_are_all_kept_within_the_limit() {
    let answer = noise(2 * MIB);
    let upstream = Upstream::always(ok(answer.clone()));
    let seawall =
        Policy::api(&upstream, "idempotency: on").set("limits: { memory: 128MiB }").start().await;

    for got in together((0..60).map(|number| keyed(&seawall, number))).await {
        assert!(got.body == answer);
    }
    for number in 0..60 {
        assert!(keyed(&seawall, number).await.body == answer);
    }
    assert_eq!(upstream.count(), 60);
    assert!(seawall.peak_memory() < 128 * MIB, "{} MiB", seawall.peak_memory() / MIB);
}

#[tokio::test]
async fn answers_of_unknown_length_that_each_hold_some_room_all_finish() {
    let piece = || chunk(noise(MIB));
    let upstream = Upstream::always(chunked(200).then(piece()).then(piece()).then(end()));
    let (seawall, _ballast) = short_of_memory(Policy::api(&upstream, "idempotency: on")).await;

    for _ in 0..2 {
        let writes = (0..12).map(|number| keyed(&seawall, number).bearer(&number.to_string()));
        assert!(together(writes).await.iter().all(|answer| answer.body.len() == 2 * MIB));
    }
    assert_eq!(upstream.count(), 12);
}

#[tokio::test]
async fn when_memory_is_short_a_stuck_credential_holds_up_only_its_own_calls() {
    let is_stuck = |seen: &Seen| seen.header("authorization") == Some("Bearer stuck");
    let upstream = Upstream::with(move |seen| if is_stuck(seen) { hold() } else { ok("") });
    let (seawall, _ballast) = short_of_memory(Policy::api(&upstream, "idempotency: on")).await;
    let stuck = seawall.post("/api/x").bearer("stuck").body(noise(100 * KIB));
    let calls = Vec::from_iter((0..50).map(|_| stuck.clone().spawn()));
    let arrived = async || {
        let waiting = seawall.metric("seawall_waiting").await as usize;
        waiting > 0 && waiting + upstream.count() == calls.len()
    };
    eventually("every call to be sent or to wait", arrived).await;

    assert_eq!(seawall.post("/api/x").bearer("well").await.status, 200);
    assert_eq!(seawall.get("/probe/x").bearer("stuck").await.status, 200);
    let hasty = stuck.clone().header("seawall-timeout", "100ms").body(noise(5 * MIB));
    hasty.await.assert_error(503, "overloaded");

    for _ in 0..calls.len() {
        upstream.held().await.send(ok(""));
    }
    for call in calls {
        assert_eq!(call.await.status, 200);
    }
    assert_eq!(upstream.count(), 51);
}

#[tokio::test]
async fn a_keyed_write_waits_for_room_in_the_buffer() {
    let upstream = Upstream::in_turn([hold(), ok("")]);
    let seawall =
        Policy::api(&upstream, "idempotency: on").set("limits: { buffer: 1MiB }").start().await;
    let write = |number| keyed(&seawall, number).body(noise(700 * KIB));
    let first = write(1).spawn();
    let held = upstream.held().await;

    write(2).header("seawall-timeout", "100ms").await.assert_error(503, "overloaded");
    let sized = seawall.line_up(write(3)).await;
    held.send(ok(""));
    assert_eq!((first.await.status, sized.await.status, upstream.count()), (200, 200, 2));
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn keyed_uploads_that_each_hold_part_of_the_buffer_do_not_wait_for_each_other() {
    let upstream = Upstream::always(ok(""));
    let seawall =
        Policy::api(&upstream, "idempotency: on").set("limits: { buffer: 1MiB }").start().await;
    let writes = (0..8).map(|number| keyed(&seawall, number).body(noise(700 * KIB)).chunked());

    let sent = together(writes).await.iter().filter(|answer| answer.status == 200).count();
    assert!(sent > 0 && sent == upstream.count());
    seawall.comes_to_rest().await;
}
