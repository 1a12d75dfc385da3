//! Peers that are broken, slow or greedy get a clear refusal, and others are still served.

use crate::support::*;

const IMPATIENT: &str = "limits: { slow_caller: 1s }";

async fn impatient(upstream: &Upstream) -> Seawall {
    Policy::api(upstream, "breaker: { failures: 1 }").set(IMPATIENT).start().await
}

#[tokio::test]
async fn a_request_with_unclear_framing_is_refused() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "").await;
    let tails = [
        "content-length: 4\r\ncontent-length: 5\r\n\r\nhello",
        "content-length: -1\r\n\r\n",
        "content-length: 99999999999999999999999\r\n\r\n",
        "content-length : 5\r\n\r\nhello",
        "transfer-encoding: chunked, identity\r\n\r\n0\r\n\r\n",
        "transfer-encoding: chunked\r\n\r\nzz\r\nhello\r\n0\r\n\r\n",
    ];
    for tail in tails {
        let mut wire = Wire::connect(seawall.address).await;
        wire.write(format!("POST /api/x HTTP/1.1\r\nhost: localhost\r\n{tail}")).await.unwrap();
        assert_eq!(wire.answer("POST").await.unwrap().status, 400, "{tail}");
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_request_with_two_framings_smuggles_nothing() {
    let upstream = Upstream::always(ok(""));
    let seawall = Policy::api(&upstream, "").set("limits: { replay: 1KiB }").start().await;
    let hidden = "GET /hidden HTTP/1.1\r\nhost: localhost\r\n\r\n";
    for body in [format!("x{hidden}"), format!("x{hidden}{}", " ".repeat(MIB))] {
        let call = seawall.post("/api/x").header("content-length", 1).body(body.clone()).chunked();
        if call.await.status == 200 {
            let seen = upstream.last();
            assert!(seen.text() == body && seen.header("content-length") != Some("1"));
        }
    }
    assert!(!upstream.targets().contains(&"/hidden".into()));
}

#[tokio::test]
async fn a_head_above_the_limit_is_refused() {
    let upstream = Upstream::always(ok(""));
    let seawall = Policy::api(&upstream, "").set("limits: { head: 16KiB }").start().await;
    let padded = |size| seawall.get("/api/x").header("x-padding", "x".repeat(size));
    assert_eq!(padded(15 * KIB).await.status, 200);
    assert_eq!(padded(17 * KIB).await.status, 431);

    let over_http2 = Http2::connect(seawall.address).await.send(padded(17 * KIB)).await;
    assert!(!over_http2.is_ok_and(|answer| answer.status != 431));
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_caller_that_dawdles_over_its_head_is_dropped() {
    let upstream = Upstream::always(ok(""));
    let seawall = impatient(&upstream).await;
    let stall_after = async |start: &[u8]| {
        let mut wire = Wire::connect(seawall.address).await;
        wire.write(start).await.unwrap();
        soon("a stalled head to be dropped", wire.closed()).await;
    };
    let drip = async {
        let mut wire = Wire::connect(seawall.address).await;
        wire.write("GET /api/x HTTP/1.1\r\nx-slow: ").await.unwrap();
        eventually("a dripping head to be dropped", async || wire.write("x").await.is_err()).await;
    };
    tokio::join!(
        stall_after(b""),
        stall_after(b"GET /api"),
        stall_after(&Frame::PREFACE[..9]),
        drip
    );
}

#[tokio::test]
async fn a_caller_that_stalls_in_its_body_is_dropped_and_blames_no_upstream() {
    let stall = async |promised: usize, http2: bool| {
        let upstream = Upstream::always(ok(""));
        let upstream = if http2 { upstream.http2(100) } else { upstream };
        let settings = format!("{{ http2: {http2}, breaker: {{ failures: 1 }} }}");
        let seawall = Policy::api(&upstream, &settings).set(IMPATIENT).start().await;
        let mut wire = Wire::connect(seawall.address).await;
        let head = seawall.call("POST", "/api/x").header("content-length", promised).head();
        wire.write(head + "only this").await.unwrap();

        soon("a stalled upload to be dropped", wire.closed()).await;
        seawall.comes_to_rest().await;
        assert_eq!((upstream.count(), seawall.breaker().await), (0, "closed"));
    };
    tokio::join!(stall(KIB, false), stall(100 * MIB, false), stall(100 * MIB, true));
}

#[tokio::test]
async fn a_caller_that_stops_reading_is_dropped_and_blames_no_upstream() {
    let piece = chunk(noise(MIB));
    let flood = (0..1000).fold(chunked(200), |body, _| body.then(piece.clone()));
    let upstream = Upstream::always(hold());
    let seawall = impatient(&upstream).await;
    let mut wire = Wire::connect(seawall.address).await;
    seawall.get("/api/x").write(&mut wire).await.unwrap();
    let held = upstream.held().await;
    held.send(flood);

    held.abandoned().await;
    seawall.comes_to_rest().await;
    assert_eq!(seawall.breaker().await, "closed");
    #[cfg(target_os = "linux")]
    assert!(seawall.peak_memory() < 256 * MIB);
}

/// So many events at once make the worker hold its writes, and then meet full sockets.
#[tokio::test]
async fn many_callers_that_read_late_get_every_byte_in_order() {
    let text = noise(6 * MIB);
    let pieces = text.chunks(1000).map(|piece| chunk(piece.to_vec()));
    let upstream = Upstream::always(pieces.fold(chunked(200), Reply::then).then(end()));
    let seawall = Policy::api(&upstream, "").set("workers: 1").start().await;
    let mut wires = Vec::new();
    for _ in 0..12 {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(8192).unwrap();
        let mut wire = Wire::new(Box::new(socket.connect(seawall.address).await.unwrap()));
        seawall.get("/api/x").write(&mut wire).await.unwrap();
        wires.push(wire);
    }
    upstream.has_seen(wires.len()).await;
    for mut wire in wires {
        assert!(wire.answer("GET").await.unwrap().body == text);
    }
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn a_caller_that_waits_for_a_slow_upstream_is_not_slow() {
    let upstream = Upstream::always(wait(ms(1500)).then(ok("worth the wait")));
    assert_eq!(impatient(&upstream).await.get("/api/x").await.text(), "worth the wait");
}

#[tokio::test]
async fn connections_above_the_limit_are_refused_until_one_closes() {
    let upstream = Upstream::always(ok(""));
    let seawall = Policy::api(&upstream, "").set("limits: { connections: 2 }").start().await;
    let wires = [Wire::connect(seawall.address).await, Wire::connect(seawall.address).await];
    seawall.metric_reaches("seawall_connections", 2).await;
    seawall.get("/api/x").await.assert_error(503, "overloaded");

    drop(wires);
    seawall.metric_reaches("seawall_connections", 0).await;
    assert_eq!(seawall.get("/api/x").await.status, 200);
}

async fn bare_http2(seawall: &Seawall) -> Wire {
    let mut wire = Wire::connect(seawall.address).await;
    wire.write([Frame::PREFACE, &Frame::encode(Frame::SETTINGS, 0, 0, &[])].concat())
        .await
        .unwrap();
    wire
}

/// `GET http://localhost/api/x`
fn bare_get(stream: u32) -> Vec<u8> {
    let fields = b"\x82\x86\x04\x06/api/x\x01\x09localhost";
    Frame::encode(Frame::HEADERS, Frame::END_HEADERS | Frame::END_STREAM, stream, fields)
}

#[tokio::test]
async fn a_flood_of_http2_resets_leaves_nothing_behind() {
    const CANCEL: [u8; 4] = 8u32.to_be_bytes();
    let upstream = Upstream::with(|seen| if seen.target == "/x" { hold() } else { ok("") });
    let seawall = Seawall::before(&upstream, "").await;
    let flood = (1..20_000).step_by(2).flat_map(|stream| {
        [bare_get(stream), Frame::encode(Frame::RST_STREAM, 0, stream, &CANCEL)].concat()
    });

    let mut wire = bare_http2(&seawall).await;
    let _ = wire.write(Vec::from_iter(flood)).await;
    soon("the flood to be cut off", wire.closed()).await;
    assert_eq!(seawall.get("/api/next").await.status, 200);
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn a_request_of_deep_or_broken_json_is_passed_on() {
    let upstream = Upstream::always(ok("{}"));
    let settings = "{ provider: openai, rate_limit: { tokens: 99999999/s, per: [json.a.b] } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let deep = format!(r#"{{"x":{}{},"model":"m"}}"#, "[".repeat(MIB), "]".repeat(MIB));
    let huge_number = r#"{"model":"m","max_tokens":1e999}"#;
    for body in [deep.into(), r#"{"a":"#.repeat(100_000).into(), huge_number.into(), noise(KIB)] {
        let body: bytes::Bytes = body;
        assert_eq!(seawall.chat("m").body(body.clone()).await.status, 200);
        assert!(upstream.last().body == body);
    }
}

#[tokio::test]
async fn a_malformed_answer_is_a_failure_and_reaches_no_caller() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "{ retry: off, breaker: off }").await;
    let answers = [
        "SSH-2.0-OpenSSH\r\n\r\n".into(),
        "HTTP/1.1 200 OK\r\ncontent-length: 2\r\ncontent-length: 3\r\n\r\nabc".into(),
        "HTTP/1.1 200 OK\r\nbad header\r\n\r\n".into(),
        "HTTP/1.1 101 Switching Protocols\r\nupgrade: unasked\r\n\r\n".into(),
        format!("HTTP/1.1 200 OK\r\nx-endless: {}", "x".repeat(5 * MIB)),
    ];
    for answer in answers {
        upstream.now([raw(answer)]);
        seawall.get("/api/x").await.assert_error(502, "upstream_failed");
    }
}

#[tokio::test]
async fn an_answer_with_two_framings_is_read_by_its_chunks_or_refused() {
    let head = chunked(200).header("content-length", 2);
    let upstream = Upstream::always(head.then(chunk("all of it")).then(end()));
    let answer = Seawall::before(&upstream, "retry: off").await.get("/api/x").await;
    let is_whole = answer.text() == "all of it" && answer.header("content-length") != Some("2");
    assert!(is_whole || answer.status == 502, "{answer:?}");
}

#[tokio::test]
async fn bytes_after_an_answer_never_reach_the_next_caller() {
    let twice = "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nfirst\
        HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nextra";
    let upstream = Upstream::in_turn([raw(twice), ok("second")]);
    let seawall = Seawall::before(&upstream, PLAIN).await;
    let mut wire = Wire::connect(seawall.address).await;
    for expected in ["first", "second"] {
        assert_eq!(seawall.get("/api/x").on(&mut wire).await.unwrap().text(), expected);
    }
}

#[tokio::test]
async fn a_policy_that_points_at_seawall_itself_does_not_loop() {
    let upstream = Upstream::always(ok(""));
    let policy = Policy::api(&upstream, PLAIN).set("limits: { connections: 200 }");
    let seawall = policy.start().await;
    let itself = format!("url: http://{}/mirror", seawall.address);
    seawall.reload(&policy.upstream("mirror", &upstream, &itself)).await;

    seawall.get("/mirror/x").await.assert_error(502, "upstream_unreachable");
    seawall.logged(|line| line["cause"] == "the upstream's address is seawall's own").await;
    assert_eq!(seawall.get("/api/x").await.status, 200);
}

#[tokio::test]
async fn an_http2_caller_that_grants_no_window_is_dropped_too() {
    let upstream = Upstream::always(chunked(200).then(chunk(noise(MIB))).then(hold()));
    let seawall = impatient(&upstream).await;
    let mut wire = bare_http2(&seawall).await;
    wire.write(bare_get(1)).await.unwrap();
    upstream.has_seen(1).await;
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn a_keyed_write_is_settled_though_its_http2_caller_grants_no_window() {
    let upstream = Upstream::always(chunked(200).then(chunk(noise(4 * MIB))).then(end()));
    let seawall = Policy::api(&upstream, "dedupe: {}").set(IMPATIENT).start().await;
    let mut wire = bare_http2(&seawall).await;
    let post = b"\x83\x86\x04\x06/api/x\x01\x09localhost";
    let flags = Frame::END_HEADERS | Frame::END_STREAM;
    wire.write(Frame::encode(Frame::HEADERS, flags, 1, post)).await.unwrap();
    upstream.has_seen(1).await;
    assert_eq!(seawall.post("/api/x").await.source(), Some("replay"));
}

#[tokio::test]
async fn it_recovers_from_running_out_of_descriptors() {
    let upstream = Upstream::always(ok(""));
    let policy = Policy::api(&upstream, "{ retry: off, breaker: { failures: 1, open_for: 1h } }");
    let seawall = policy.descriptors(64).start().await;
    let mut wires = Vec::new();
    for _ in 0..100 {
        wires.push(Wire::connect(seawall.address).await);
    }
    seawall.logged(|line| line["message"] == "cannot accept a connection").await;
    #[cfg(target_os = "linux")]
    assert!(seawall.cpu_time_in(ms(500)).await < ms(100), "it spins");
    // This call may find no descriptor for the upstream, which is not the upstream's fault.
    seawall.get("/api/x").on(&mut wires[0]).await.unwrap();

    drop(wires);
    eventually("a call to succeed", async || seawall.get("/api/x").await.status == 200).await;
}

#[tokio::test]
async fn an_attempt_that_times_out_waiting_for_an_upload_blames_no_upstream() {
    let upstream = Upstream::always(ok(""));
    let settings = "{ timeout: { attempt: 1s }, breaker: { failures: 1 } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let mut wire = Wire::connect(seawall.address).await;
    let head = seawall.call("POST", "/api/x").header("content-length", 100 * MIB).head();
    wire.write(head + "only this").await.unwrap();

    seawall.metric_reaches("seawall_attempts_total", 1).await;
    assert_eq!(seawall.breaker().await, "closed");
}

#[tokio::test]
async fn the_refusal_of_a_stalled_head_has_the_usual_headers() {
    let upstream = Upstream::always(ok(""));
    let seawall = impatient(&upstream).await;
    let mut wire = Wire::connect(seawall.address).await;
    wire.write("GET /api/x HTTP/1.1\r\n").await.unwrap();
    let answer = wire.answer("GET").await.unwrap();
    answer.assert_error(408, "slow_caller");
    assert_eq!((answer.class(), answer.attempts()), ("permanent", 0));
    assert!(answer.header("x-correlation-id").is_some());
}

#[tokio::test]
async fn a_head_that_cannot_be_parsed_is_refused_in_words() {
    let upstream = Upstream::always(status(400));
    let seawall = Seawall::before(&upstream, "").await;
    let crowded = (0..600).fold(seawall.get("/api/x"), |call, n| call.header(&format!("x{n}"), 1));
    for (call, status, code, words) in [
        (seawall.get("/api/x?q=\"a\""), 400, "bad_request", "percent-encode"),
        (seawall.get("/api/x?q=a<b"), 400, "bad_request", "percent-encode"),
        (crowded, 431, "head_too_large", "500 headers"),
    ] {
        let mut wire = Wire::connect(seawall.address).await;
        let providers = seawall.get("/api/x").on(&mut wire).await.unwrap();
        assert_eq!((providers.status, providers.text()), (400, ""));

        let answer = call.on(&mut wire).await.unwrap();
        answer.assert_error(status, code);
        assert!(answer.text().contains(words), "{answer:?}");
    }
}
