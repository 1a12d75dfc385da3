//! `limits.memory`. The full loads are in `benches/memory.py`.

use futures_util::future::join_all;

use crate::support::*;

fn keyed(seawall: &Seawall, number: usize) -> Call {
    seawall.post("/api/x").header("idempotency-key", number).body("{}")
}

/// A seawall whose memory the test can fill.
async fn with_ballast(policy: Policy) -> (Seawall, [Upstream; 2]) {
    let (ballast, probe) = (Upstream::always(hold()), Upstream::always(ok(noise(2 * MIB))));
    let policy = policy.upstream("ballast", &ballast, "").upstream("probe", &probe, "");
    let limits = "limits: { memory: 64MiB, buffer: 128MiB, replay: 64MiB }";
    (policy.set(limits).start().await, [ballast, probe])
}

/// Holds 48 MiB in a call that is never answered, until seawall closes connections to save memory.
async fn fill(seawall: &Seawall, [ballast, _]: &[Upstream; 2]) -> Pending {
    let call = seawall.post("/ballast/x").body(vec![0; 48 * MIB]).spawn();
    ballast.has_seen(1).await;
    let closes = async || seawall.get("/probe/x").await.header("connection") == Some("close");
    eventually("memory to be short", closes).await;
    call
}

async fn short_of_memory(policy: Policy) -> (Seawall, impl Sized) {
    let (seawall, ballast) = with_ballast(policy).await;
    let call = fill(&seawall, &ballast).await;
    (seawall, (ballast, call))
}

/// Waits until some of the calls stand in line, and the provider has the rest.
async fn some_wait(seawall: &Seawall, upstream: &Upstream, calls: usize) {
    let arrived = async || {
        let waiting = seawall.metric("seawall_waiting").await as usize;
        waiting > 0 && waiting + upstream.count() == calls
    };
    eventually("every call to be sent or to wait", arrived).await;
}

async fn answer_all(upstream: &Upstream, calls: usize) {
    for _ in 0..calls {
        upstream.held().await.send(ok(""));
    }
}

async fn tunnel(seawall: &Seawall) -> Wire {
    let mut wire = Wire::connect(seawall.address).await;
    wire.write("CONNECT api.invalid:80 HTTP/1.1\r\n\r\n").await.unwrap();
    let head = wire.answer_head("HEAD").await.unwrap();
    assert_eq!((head.status, head.header("connection")), (200, None));
    wire
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn large_answers_to_many_keyed_writes_are_all_kept_and_replayed_within_the_limit() {
    let answer = noise(2 * MIB);
    let upstream = Upstream::always(ok(answer.clone()));
    let seawall =
        Policy::api(&upstream, "idempotency: on").set("limits: { memory: 128MiB }").start().await;

    for _ in 0..2 {
        let answers = together((0..60).map(|number| keyed(&seawall, number))).await;
        assert!(answers.iter().all(|got| got.body == answer));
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
    some_wait(&seawall, &upstream, calls.len()).await;

    assert_eq!(seawall.post("/api/x").bearer("well").await.status, 200);
    assert_eq!(seawall.get("/probe/x").bearer("stuck").await.status, 200);
    let hasty = stuck.clone().header("seawall-timeout", "100ms").body(noise(5 * MIB));
    hasty.await.assert_error(503, "overloaded");

    answer_all(&upstream, calls.len()).await;
    for call in calls {
        assert_eq!(call.await.status, 200);
    }
    assert_eq!(upstream.count(), 51);
}

#[tokio::test]
async fn calls_on_open_connections_and_in_open_tunnels_wait_in_line_too() {
    for is_tunnel in [false, true] {
        let upstream = Upstream::always(hold());
        let policy = Policy::api(&upstream, "intercept: [api.invalid]");
        let (seawall, ballast) = with_ballast(policy).await;
        let mut wires = Vec::new();
        for _ in 0..50 {
            let mut wire = Wire::connect(seawall.address).await;
            seawall.get("/nobody").on(&mut wire).await.unwrap();
            wires.push(if is_tunnel { tunnel(&seawall).await } else { wire });
        }
        let _full = fill(&seawall, &ballast).await;
        let call = seawall.post(if is_tunnel { "/x" } else { "/api/x" }).body(noise(100 * KIB));

        let calls = join_all(wires.iter_mut().map(|wire| call.clone().on(wire)));
        let (answers, ()) = tokio::join!(calls, async {
            some_wait(&seawall, &upstream, 50).await;
            answer_all(&upstream, 50).await;
        });
        assert!(answers.into_iter().all(|answer| answer.unwrap().status == 200));
    }
}

#[tokio::test]
async fn a_tunnel_that_opens_while_memory_is_short_serves_one_call() {
    let upstream = Upstream::always(ok(""));
    let (seawall, _full) =
        short_of_memory(Policy::api(&upstream, "intercept: [api.invalid]")).await;
    let answer = seawall.post("/x").on(&mut tunnel(&seawall).await).await.unwrap();
    assert_eq!((answer.status, answer.header("connection")), (200, Some("close")));
}

#[tokio::test]
async fn http2_calls_wait_in_line_and_leave_the_connection_its_window() {
    let is_stuck = |seen: &Seen| seen.header("authorization") == Some("Bearer stuck");
    let upstream = Upstream::with(move |seen| if is_stuck(seen) { hold() } else { ok("") });
    let (seawall, _full) = short_of_memory(Policy::api(&upstream, "")).await;
    let client = Http2::connect(seawall.address).await;
    let call = |key| client.clone().send(seawall.post("/api/x").bearer(key).body(noise(100 * KIB)));

    let (answers, ()) = tokio::join!(join_all((0..60).map(|_| call("stuck"))), async {
        some_wait(&seawall, &upstream, 60).await;
        assert_eq!(soon("an answer", call("well")).await.unwrap().status, 200);
        answer_all(&upstream, 60).await;
    });
    assert!(answers.into_iter().all(|answer| answer.unwrap().status == 200));
}

#[tokio::test]
async fn long_streams_that_fit_a_small_limit_all_run_at_once_as_with_no_proxy() {
    let upstream = Upstream::always(chunked(200).then(chunk("a")).then(hold()));
    let seawall = Policy::api(&upstream, "").set("limits: { memory: 80MiB }").start().await;
    for call in [upstream.post("/x"), seawall.post("/api/x")] {
        let mut streams = join_all((0..200).map(|_| call.clone().open())).await;
        join_all(streams.iter_mut().map(|stream| stream.expect("a"))).await;
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_find_the_buffer_full_during_a_pause_keep_their_retries() {
    let mut seen = std::collections::HashSet::new();
    let upstream = Upstream::with(move |request| match seen.insert(request.target.clone()) {
        true => throttle(1000),
        false => ok(""),
    });
    let policy = Policy::api(&upstream, "throttle: off");
    let proxy = InProcess::start(&policy.set("limits: { buffer: 1MiB }"), &upstream);
    let prompts =
        (0..40).map(|number| proxy.post(&format!("/api/{number}")).body(noise(100 * KIB)));

    let answers = together(prompts).await;
    assert!(answers.iter().all(|answer| (answer.status, answer.attempts()) == (200, 2)));
}

#[tokio::test(start_paused = true)]
async fn a_buffer_full_of_slow_or_of_anothers_calls_holds_a_call_for_five_seconds_at_most() {
    let upstream = Upstream::with(|seen| match seen.header("authorization") {
        Some("Bearer stuck") => throttle(25_000),
        _ => wait(ms(10_000)).then(ok("")),
    });
    let policy = Policy::api(&upstream, PAUSES).set("limits: { buffer: 1MiB }");
    let proxy = InProcess::start(&policy, &upstream);
    let prompt = |front: &dyn Front, key| front.post("/api/x").bearer(key).body(noise(100 * KIB));
    let _stuck = Vec::from_iter((0..20).map(|_| prompt(&proxy, "stuck").spawn()));
    tokio::time::sleep(ms(100)).await;

    for front in [&upstream as &dyn Front, &proxy] {
        let began = Instant::now();
        let answers = together((0..40).map(|_| prompt(front, "well"))).await;
        assert!(answers.iter().all(|answer| answer.status == 200));
        assert!(began.elapsed() < ms(15_500), "{:?}", began.elapsed());
    }
}

#[tokio::test]
async fn a_write_whose_caller_left_while_it_waited_for_the_buffer_is_not_sent() {
    let upstream = Upstream::in_turn([hold(), ok("")]);
    let seawall =
        Policy::api(&upstream, "idempotency: on").set("limits: { buffer: 64KiB }").start().await;
    let write = |number| keyed(&seawall, number).body(noise(40 * KIB));
    let first = write(1).spawn();
    let held = upstream.held().await;

    seawall.line_up(write(2)).await.hang_up().await;
    held.send(ok(""));
    first.await;
    seawall.comes_to_rest().await;
    assert_eq!(upstream.count(), 1);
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
