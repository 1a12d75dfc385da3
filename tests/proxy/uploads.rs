//! An upload that is moving is not cut, and one that has stalled is.

use std::time::Duration;

use crate::support::*;

const SHORT: &str = "timeout: { attempt: 2s, total: 2s }";

#[tokio::test(start_paused = true)]
async fn a_slow_upload_has_all_of_its_time_left_when_it_ends() {
    for (method, size) in [("POST", 24 * MIB), ("PUT", 24 * MIB), ("PUT", 34 * MIB)] {
        let answer_late = |reply| wait(ms(800)).then(reply);
        let upstream = Upstream::in_turn([answer_late(status(429)), answer_late(ok(""))]);
        upstream.read_at(600_000);
        let call = InProcess::before(&upstream, SHORT).call(method, "/api/x").body(noise(size));
        let (mut wire, started) = (call.connect().await, Instant::now());
        call.write(&mut wire).await.unwrap();

        // Above the replay limit, there is no second send.
        let expected = if size < 32 * MIB { 200 } else { 429 };
        assert_eq!(wire.late_answer().await.status, expected, "{method} {size}");
        assert!(started.elapsed() > Duration::from_secs(40));
        assert!(upstream.last().body == call.body.unwrap());
    }
}

#[tokio::test]
async fn no_buffer_on_the_way_hides_that_an_upload_is_moving() {
    let upload = async |tls: bool, http2: bool| {
        let (authority, upstream) = (Authority::new(), Upstream::always(ok("")));
        let upstream = if http2 { upstream.http2(10) } else { upstream };
        let upstream =
            if tls { upstream.tls(authority.issue("127.0.0.1").server()) } else { upstream };
        upstream.read_at(MIB);
        let ca = if tls { "tls: { ca_file: ca.pem }" } else { "" };
        let policy = Policy::api(&upstream, &format!("{{ {SHORT}, http2: {http2}, {ca} }}"));
        let seawall = policy.file("ca.pem", &authority.pem).start().await;

        let answer = seawall.post("/api/x").body(noise(5 * MIB)).chunked().await;
        assert_eq!((answer.status, upstream.count()), (200, 1), "tls {tls}, http2 {http2}");
        assert!(upstream.last().body == noise(5 * MIB));
    };
    tokio::join!(upload(false, false), upload(true, false), upload(false, true));
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_has_stalled_is_cut_by_the_attempt_timeout() {
    let upstream = Upstream::always(ok(""));
    upstream.set_reading(false);
    let call = InProcess::before(&upstream, "").post("/api/x").body(noise(4 * MIB));
    let (mut wire, started) = (call.connect().await, Instant::now());
    call.write(&mut wire).await.unwrap();

    wire.late_answer().await.assert_error(502, "outcome_unknown");
    assert_eq!(started.elapsed().as_secs(), 30);
}

/// A caller's chunked request that has sent `start`, and the provider's end once that has come.
async fn two_way(settings: &str, start: &str) -> (Seawall, Wire, Wire) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let url = format!("upstreams: {{ api: {{ url: 'http://{address}' }} }}");
    let seawall = Policy::new().set(&url).set(settings).start().await;
    let mut caller = Wire::connect(seawall.address).await;
    caller.write(seawall.post("/api/talk").chunked().head()).await.unwrap();
    caller.write(encode_chunk(start.as_bytes())).await.unwrap();

    let mut provider = Wire::new(Box::new(soon("the call", listener.accept()).await.unwrap().0));
    provider.head().await.unwrap();
    provider.framing = Framing::Chunked;
    assert_eq!(provider.piece().await.unwrap().unwrap(), start);
    (seawall, caller, provider)
}

#[tokio::test]
async fn a_two_way_stream_takes_turns_and_may_fall_silent() {
    let (_seawall, mut caller, mut provider) = two_way("limits: { slow_caller: 2s }", "ping").await;
    provider.write("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n").await.unwrap();
    assert_eq!(caller.answer_head("POST").await.unwrap().status, 200);
    sleep(ms(2200)).await;
    for _ in 0..3 {
        provider.write(encode_chunk(b"pong")).await.unwrap();
        assert_eq!(soon("a pong", caller.piece()).await.unwrap().unwrap(), "pong");
        caller.write(encode_chunk(b"ping")).await.unwrap();
        assert_eq!(soon("a ping", provider.piece()).await.unwrap().unwrap(), "ping");
    }
    caller.write(encode_chunk(b"")).await.unwrap();
    assert_eq!(soon("the request's end", provider.piece()).await.unwrap(), None);
    provider.write(encode_chunk(b"")).await.unwrap();
    assert_eq!(soon("the answer's end", caller.piece()).await.unwrap(), None);
}

/// Sends the pieces a second apart.
async fn haltingly(call: Call, pieces: &[&[u8]]) -> Answer {
    let mut wire = call.connect().await;
    wire.write(call.chunked().head()).await.unwrap();
    for piece in pieces {
        wire.write(encode_chunk(piece)).await.unwrap();
        sleep(ms(1000)).await;
    }
    wire.write(encode_chunk(b"")).await.unwrap();
    wire.late_answer().await
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_pauses_is_still_resent_if_it_fits() {
    for (limit, expected, sends) in [("1MiB", 200, 2), ("64KiB", 503, 1)] {
        let upstream = Upstream::in_turn([status(503), ok("")]);
        let policy = Policy::api(&upstream, "").set(&format!("limits: {{ replay: {limit} }}"));
        let (call, body) = (InProcess::start(&policy, &upstream).call("PUT", "/api/x"), noise(MIB));

        let answer = haltingly(call, &[&body[..9], &body[9..200_000], &body[200_000..]]).await;
        assert_eq!((answer.status, upstream.count()), (expected, sends));
        assert!(upstream.seen().iter().all(|seen| seen.body == body));
    }
}

#[tokio::test(start_paused = true)]
async fn a_document_that_pauses_is_read_whole_before_it_is_sent() {
    for (settings, target, kind) in [
        ("", "/api/x", "application/json; charset=utf-8"),
        ("", "/api/x", "application/x-www-form-urlencoded"),
        (OPENAI, "/api/v1/chat/completions", "text/plain"),
    ] {
        let (upstream, started) = (Upstream::always(ok("")), Instant::now());
        let call = InProcess::before(&upstream, settings).post(target).header("content-type", kind);
        assert_eq!(haltingly(call, &[br#"{"model":"#, br#""m"}"#]).await.status, 200);
        assert!(upstream.last().at - started >= ms(2000), "{kind}");
    }
}
