//! An app cannot tell seawall from the provider.

use crate::support::*;

#[tokio::test]
async fn a_call_and_its_answer_pass_byte_for_byte() {
    let reply = status(201).header("set-cookie", "a=1").header("set-cookie", "b=2");
    let upstream = Upstream::always(reply.body(noise(300 * KIB)));
    let seawall = Seawall::before(&upstream, "").await;

    let call = seawall.call("PATCH", "/api/x").header("x-tag", "one").header("x-tag", "two");
    let answer = call.bearer("key").body(noise(200 * KIB)).await;

    let seen = upstream.last();
    assert_eq!((&*seen.method, seen.header("authorization")), ("PATCH", Some("Bearer key")));
    assert_eq!(Vec::from_iter(seen.headers.get_all("x-tag")), ["one", "two"]);
    assert!(seen.body == noise(200 * KIB) && answer.body == noise(300 * KIB));
    assert_eq!(Vec::from_iter(answer.headers.get_all("set-cookie")), ["a=1", "b=2"]);
    assert_eq!(answer.header("content-length"), Some("307200"));
    assert_eq!((answer.status, answer.class(), answer.attempts()), (201, "success", 1));
    assert_eq!((answer.source(), answer.header("seawall-rule")), (None, None));
}

#[tokio::test]
async fn hop_by_hop_headers_stop_at_seawall() {
    let hops = [("connection", "keep-alive, X-Hop"), ("x-hop", "1"), ("keep-alive", "timeout=7")];
    let reply = hops.iter().fold(ok(""), |reply, (name, value)| reply.header(name, value));
    let upstream = Upstream::always(reply.header("proxy-authenticate", "Basic"));
    let seawall = Seawall::before(&upstream, "").await;

    let call = hops.iter().fold(seawall.get("/api/x"), |call, (name, v)| call.header(name, v));
    let call = call.header("proxy-authorization", "Basic eDp5").header("proxy-connection", "close");
    let answer = call.header("te", "gzip").await;

    for name in ["x-hop", "keep-alive", "proxy-authorization", "proxy-connection", "te"] {
        assert_eq!(upstream.last().header(name), None, "{name}");
    }
    assert_eq!((answer.header("x-hop"), answer.header("proxy-authenticate")), (None, None));
    assert_ne!(answer.header("keep-alive"), Some("timeout=7"));
}

#[tokio::test]
async fn seawall_headers_neither_leave_nor_can_be_forged() {
    let forged = ok("").header("seawall-class", "critical").header("seawall-outcome", "unknown");
    let upstream = Upstream::always(forged.header("seawall-source", "memory"));
    let seawall = Seawall::before(&upstream, "").await;

    let call = seawall.get("/api/x").header("seawall-timeout", "30s");
    let answer = call.header("seawall-priority", "high").header("Seawall-Anything", "1").await;

    assert!(!upstream.last().headers.keys().any(|name| name.as_str().starts_with("seawall-")));
    assert_eq!((answer.class(), answer.source()), ("success", None));
    assert!(!answer.is_outcome_unknown());
}

#[tokio::test]
async fn the_policys_headers_replace_the_callers() {
    let upstream = Upstream::always(ok(""));
    let policy = Policy::api(&upstream, "headers: { x-team: '${TEAM}' }").env("TEAM", "billing");
    let seawall = policy.start().await;
    seawall.get("/api/x").header("x-team", "forged").await;
    assert_eq!(upstream.last().header("x-team"), Some("billing"));
    seawall.get("/api/x").header("connection", "x-team").await;
    assert_eq!(upstream.last().header("x-team"), Some("billing"));
}

#[tokio::test]
async fn answers_with_no_body_leave_both_connections_usable() {
    let upstream = Upstream::in_turn([
        raw("HTTP/1.1 200 OK\r\ncontent-length: 1234\r\n\r\n"),
        raw("HTTP/1.1 404 Not Found\r\ncontent-length: 56\r\n\r\n"),
        raw("HTTP/1.1 204 No Content\r\n\r\n"),
        raw("HTTP/1.1 304 Not Modified\r\netag: \"v1\"\r\n\r\n"),
        ok("last"),
    ]);
    let seawall = Seawall::before(&upstream, "").await;
    let mut wire = Wire::connect(seawall.address).await;
    let mut call = async |method| seawall.call(method, "/api/x").on(&mut wire).await.unwrap();

    assert_eq!(call("HEAD").await.header("content-length"), Some("1234"));
    assert_eq!(call("HEAD").await.header("content-length"), Some("56"));
    let deleted = call("DELETE").await;
    assert_eq!((deleted.status, deleted.header("transfer-encoding")), (204, None));
    let unchanged = call("GET").await;
    assert_eq!((unchanged.status, unchanged.class()), (304, "success"));
    assert_eq!(call("GET").await.text(), "last");
    assert_eq!(upstream.connections(), 1);
}

#[tokio::test]
async fn an_empty_post_keeps_its_length_and_a_get_gains_none() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "").await;
    seawall.post("/api/x").await;
    assert_eq!(upstream.last().header("content-length"), Some("0"));
    seawall.get("/api/x").await;
    assert!(Framing::of(&upstream.last().headers).is_none());
}

#[tokio::test]
async fn an_answer_that_ends_with_its_connection_arrives_whole() {
    let upstream = Upstream::always(raw("HTTP/1.0 200 OK\r\n\r\nold school").then(close()));
    let seawall = Seawall::before(&upstream, "").await;
    assert_eq!(seawall.get("/api/x").await.text(), "old school");
}

#[tokio::test]
async fn trailers_reach_a_caller_that_asks_for_them() {
    let head = chunked(200).header("trailer", "x-checksum");
    let upstream = Upstream::always(head.then(chunk("data")).then(end().header("x-checksum", "7")));
    let seawall = Seawall::before(&upstream, "").await;
    let call = seawall.get("/api/x").header("te", "trailers");

    let over_http2 = Http2::connect(seawall.address).await.send(call.clone()).await.unwrap();
    for answer in [call.await, over_http2] {
        assert_eq!((answer.text(), only(&answer.trailers, "x-checksum")), ("data", Some("7")));
    }
}

#[tokio::test]
async fn a_caller_that_expects_100_continue_gets_it() {
    let interim = raw("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\n");
    let upstream = Upstream::always(interim.then(ok("stored")));
    let seawall = Seawall::before(&upstream, "").await;
    let call = seawall.post("/api/x").header("expect", "100-continue").body("upload");

    let mut wire = Wire::connect(seawall.address).await;
    wire.write(call.head()).await.unwrap();
    assert_eq!(wire.answer("POST").await.unwrap().status, 100);
    wire.write("upload").await.unwrap();
    assert_eq!(wire.answer("POST").await.unwrap().text(), "stored");
    assert_eq!(upstream.last().text(), "upload");
}

#[tokio::test]
async fn pipelined_calls_are_answered_in_order() {
    let upstream = Upstream::with(|seen| ok(seen.target.clone()));
    let seawall = Seawall::before(&upstream, "").await;
    let mut wire = Wire::connect(seawall.address).await;
    wire.write(seawall.get("/api/1").head() + &seawall.get("/api/2").head()).await.unwrap();
    assert_eq!(wire.answer("GET").await.unwrap().text(), "/1");
    assert_eq!(wire.answer("GET").await.unwrap().text(), "/2");
}

#[tokio::test]
async fn http2_callers_share_a_connection_and_do_not_wait_for_each_other() {
    let upstream = Upstream::in_turn([hold(), status(503), ok(noise(MIB))]);
    let seawall = Seawall::before(&upstream, PLAIN).await;
    let connection = Http2::connect(seawall.address).await;
    let slow = tokio::spawn(connection.clone().send(seawall.get("/api/slow")));
    let held = upstream.held().await;

    let call = seawall.call("PUT", "/api/quick?x=1").body(noise(500 * KIB));
    let call = call.header("cookie", "a=1").header("cookie", "b=2");
    let quick = soon("the quick call", connection.send(call)).await.unwrap();
    assert!(quick.body == noise(MIB) && upstream.last().body == noise(500 * KIB));
    assert_eq!((quick.attempts(), &*upstream.last().target), (2, "/quick?x=1"));
    // HTTP/2 may split cookies, and HTTP/1.1 may not (RFC 9113, 8.2.3).
    assert_eq!(upstream.last().header("cookie"), Some("a=1; b=2"));

    held.send(ok("slow"));
    assert_eq!(slow.await.unwrap().unwrap().text(), "slow");
}

fn websocket(seawall: &Seawall) -> Call {
    let call = seawall.get("/api/realtime").header("connection", "Upgrade");
    call.header("upgrade", "websocket").header("sec-websocket-key", "a2V5")
}

const SWITCHING: &str = "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\n\
    upgrade: websocket\r\nsec-websocket-accept: b2s=\r\n\r\nhello";

#[tokio::test]
async fn a_websocket_carries_bytes_both_ways_until_one_side_leaves() {
    let upstream = Upstream::in_turn([status(503), raw(SWITCHING).then(echo())]);
    let seawall = Seawall::before(&upstream, PLAIN).await;

    let Open { head, mut wire } = websocket(&seawall).open().await;
    assert_eq!((head.status, head.header("upgrade")), (101, Some("websocket")));
    assert_eq!(head.header("sec-websocket-accept"), Some("b2s="));
    assert_eq!(upstream.last().header("upgrade"), Some("websocket"));
    assert_eq!(upstream.last().header("sec-websocket-key"), Some("a2V5"));

    wire.write("ping").await.unwrap();
    assert_eq!(soon("the echo", wire.exactly(9)).await.unwrap(), "helloping");
    upstream.disconnect().await;
    soon("the socket to close", wire.closed()).await;
    drop(wire);
    seawall.comes_to_rest().await;
}

#[tokio::test]
async fn a_refused_upgrade_is_an_ordinary_answer() {
    let upstream = Upstream::always(status(401).body("no key"));
    let seawall = Seawall::before(&upstream, "").await;
    let answer = websocket(&seawall).await;
    assert_eq!((answer.status, answer.text(), answer.class()), (401, "no key", "permanent"));
}

#[tokio::test]
async fn an_offer_of_h2c_opens_no_tunnel_around_the_policy() {
    let upstream = Upstream::always(ok("plain"));
    let seawall = Seawall::before(&upstream, "").await;
    let call = seawall.get("/api/x").header("connection", "Upgrade, HTTP2-Settings");
    assert_eq!(call.header("upgrade", "h2c").header("http2-settings", "").await.text(), "plain");
    assert_eq!(upstream.last().header("upgrade"), None);
}

#[tokio::test]
async fn trailers_pass_even_after_an_empty_body() {
    let whole = "HTTP/1.1 200 OK\r\ntrailer: x-status\r\ntransfer-encoding: chunked\r\n\r\n\
        0\r\nx-status: 5\r\n\r\n";
    let upstream = Upstream::always(raw(whole));
    let answer = Seawall::before(&upstream, "").await.get("/api/x").header("te", "trailers").await;
    assert_eq!(only(&answer.trailers, "x-status"), Some("5"));
}

#[tokio::test]
async fn an_empty_write_states_its_length_however_it_came() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "").await;
    seawall.post("/api/x").chunked().await;
    assert_eq!(upstream.last().header("content-length"), Some("0"));
    seawall.get("/api/x").await;
    assert_eq!(upstream.last().header("content-length"), None);
}

#[tokio::test]
async fn an_answer_with_old_fashioned_headers_is_mended() {
    let head = "HTTP/1.1 201 Created\r\nx-a : 1\r\nx-b: 2\r\n 3\r\ncontent-length: 0\r\n\r\n";
    let upstream = Upstream::always(raw(head));
    let seawall = Seawall::before(&upstream, "").await;
    let answer = seawall.post("/api/x").await;
    assert_eq!(answer.status, 201);
    assert_eq!((answer.header("x-a"), answer.header("x-b")), (Some("1"), Some("2 3")));
}

#[tokio::test]
async fn a_large_head_passes_over_http2_too() {
    let policy = "p".repeat(20 * KIB);
    let upstream = Upstream::always(ok("").header("x-policy", &policy)).http2(10);
    let seawall = Seawall::before(&upstream, "http2: true").await;
    assert_eq!(seawall.post("/api/x").await.header("x-policy"), Some(&*policy));
}

#[tokio::test]
async fn a_caller_that_has_only_finished_sending_is_answered() {
    let large = noise(8 * MIB);
    let in_pieces = chunked(200).then(wait(ms(50))).then(chunk("late")).then(end());
    let cases = [
        (ok("soon"), "soon".into()),
        (wait(ms(1200)).then(in_pieces), "late".into()),
        (ok(large.clone()), large),
    ];
    for (reply, expected) in cases {
        let upstream = Upstream::always(wait(ms(200)).then(reply));
        let seawall = Seawall::before(&upstream, "").await;
        let mut wire = Wire::connect(seawall.address).await;
        seawall.post("/api/x").body("x").write(&mut wire).await.unwrap();
        wire.half_close().await;

        assert_eq!(soon("the answer", wire.exactly(13)).await.unwrap(), "HTTP/1.1 200 ");
        let (_, headers) = wire.head().await.unwrap();
        wire.framing = Framing::of(&headers).unwrap();
        assert!(wire.body().await.unwrap() == expected);
        soon("the connection to close", wire.closed()).await;
    }
}

#[tokio::test]
async fn a_caller_that_finishes_sending_and_later_leaves_is_noticed() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, "").await;
    let mut wire = Wire::connect(seawall.address).await;
    seawall.get("/api/x").write(&mut wire).await.unwrap();
    wire.half_close().await;
    let held = upstream.held().await;
    soon("a probe", wire.exactly(1)).await.unwrap();
    drop(wire);

    held.abandoned().await;
    seawall.metric_reaches("seawall_cancelled_total", 1).await;
}

#[tokio::test]
async fn a_requests_trailers_go_with_every_send() {
    let cases = [(9, false, false), (9, true, false), (0, false, false), (MIB, false, true)];
    for (size, http2, streams_through) in cases {
        let upstream = Upstream::in_turn([status(503), ok("")]);
        let upstream = if http2 { upstream.http2(10) } else { upstream };
        let policy = Policy::api(&upstream, &format!("http2: {http2}"));
        let seawall = policy.set("limits: { replay: 64KiB }").start().await;
        let call = seawall.call("PUT", "/api/x").header("content-type", "multipart/form-data");
        let call = if streams_through { call.header("trailer", "x-sum") } else { call };
        let chunks = Vec::from_iter(noise(size).chunks(48 * KIB).flat_map(encode_chunk));
        let mut wire = Wire::connect(seawall.address).await;
        let request =
            [call.chunked().head().as_bytes(), &chunks, b"0\r\nx-sum: 7\r\n\r\n"].concat();
        wire.write(request).await.unwrap();
        wire.answer("PUT").await.unwrap();

        assert_eq!(upstream.count(), if streams_through { 1 } else { 2 });
        for seen in upstream.seen() {
            assert_eq!(only(&seen.trailers, "x-sum"), Some("7"), "{size} {http2}");
            assert!(seen.body == noise(size));
        }
    }
}

#[tokio::test]
async fn many_headers_pass_both_ways() {
    let names = || (0..150).map(|number| format!("x-field-{number}"));
    let upstream = Upstream::always(names().fold(ok(""), |reply, name| reply.header(&name, 1)));
    let seawall = Seawall::before(&upstream, "").await;
    let answer = names().fold(seawall.get("/api/x"), |call, name| call.header(&name, 2)).await;
    assert!(names().all(|name| answer.header(&name) == Some("1")));
    assert!(names().all(|name| upstream.last().header(&name) == Some("2")));
}
