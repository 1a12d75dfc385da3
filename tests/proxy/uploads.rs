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
