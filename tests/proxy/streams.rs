//! Events pass as they arrive, and a broken answer never looks whole.

use crate::support::*;

const DELTA: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}]}\n\n";
const DONE: &str = "data: [DONE]\n\n";
const OVERLOADED: &str =
    "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n";
const START: &str = "event: message_start\ndata: {\"type\":\"message_start\"}\n\n";
const TEXT: &str = "event: content_block_delta\ndata: {\"delta\":{\"text\":\"Hi\"}}\n\n";
const STOP: &str = "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n";
const FAILED: &str = r#"seawall_requests_total{class="transient"}"#;

#[track_caller]
fn assert_is_cut_notice(text: &str) {
    let data = text.strip_prefix("event: error\ndata: ").and_then(|s| s.strip_suffix("\n\n"));
    let data: Value = serde_json::from_str(data.expect(text)).unwrap();
    assert_eq!(data["error"]["code"], "stream_cut");
}

/// A chat stream that has delivered one event.
async fn streaming(seawall: &Seawall, upstream: &Upstream) -> (Open, Held) {
    upstream.now([events().then(chunk(DELTA)).then(hold())]);
    let mut stream = seawall.chat("m").header("accept", "application/json").open().await;
    stream.expect(DELTA).await;
    (stream, upstream.held().await)
}

#[tokio::test]
async fn each_event_arrives_before_the_next_is_sent() {
    for settings in [OPENAI, PLAIN] {
        let upstream = Upstream::always(hold());
        let seawall = Seawall::before(&upstream, settings).await;
        let (mut stream, held) = streaming(&seawall, &upstream).await;
        for event in [DELTA, ": still here\n\n", "data: {}\r\n\r\n", DONE] {
            held.send(chunk(event));
            stream.expect(event).await;
        }
        held.send(end());
        assert_eq!(stream.rest().await.unwrap(), "");
        seawall.metric_reaches(r#"seawall_requests_total{class="success"}"#, 1).await;
    }
}

#[tokio::test]
async fn any_chunked_answer_passes_as_it_arrives() {
    let head = chunked(200).header("content-type", "application/x-ndjson");
    let upstream = Upstream::always(head.then(chunk("{}\n")).then(hold()));
    let seawall = Seawall::before(&upstream, OPENAI).await;
    seawall.chat("m").open().await.expect("{}\n").await;
}

#[tokio::test]
async fn a_cut_stream_ends_with_an_error_event_and_is_not_retried() {
    let half = || chunk("data: {\"choi");
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, OPENAI).await;
    let ended = [end(), half().then(end())].map(|cut| (cut, true));
    let broken = [reset(), close(), half().then(close())].map(|cut| (cut, false));
    for (cuts, (cut, has_proper_end)) in (1..).zip(ended.into_iter().chain(broken)) {
        let (stream, held) = streaming(&seawall, &upstream).await;
        held.send(cut);
        let (notice, is_whole) = stream.whatever_comes().await;
        assert_is_cut_notice(&notice);
        assert_eq!(is_whole, has_proper_end, "the connection must end as the provider's did");
        seawall.metric_reaches(FAILED, cuts).await;
        assert_eq!(upstream.count(), cuts as usize);
    }
    assert_eq!(seawall.metric(r#"seawall_requests_total{class="success"}"#).await, 0.0);
    assert_eq!(seawall.metric("seawall_breaker_opened_total").await, 1.0);
}

#[tokio::test]
async fn the_error_event_has_the_form_of_its_api() {
    let cut = |event: &'static str| events().then(chunk(event)).then(chunk(event)).then(end());
    let upstream = Upstream::always(cut("data: {\"type\":\"response.output_text.delta\"}\n\n"));
    let policy = Policy::api(&upstream, OPENAI).upstream("gemini", &upstream, "provider: gemini");
    let seawall = policy.start().await;
    let answer = seawall.post("/api/v1/responses").await;
    let (_, data) = answer.text().split_once("event: error\ndata: ").unwrap();
    let data: Value = serde_json::from_str(data).unwrap();
    assert_eq!((&data["sequence_number"], &data["code"]), (&json!(2), &json!("stream_cut")));
    assert_eq!(data["error"]["message"], data["message"]);

    upstream
        .now([cut("data: {\"candidates\":[{\"content\":{\"parts\":[{\"text\":\"a\"}]}}]}\n\n")]);
    let answer = seawall.post("/gemini/v1beta/models/m:streamGenerateContent?alt=sse").await;
    let (_, data) = answer.text().rsplit_once("\n\ndata: ").unwrap();
    assert_eq!(serde_json::from_str::<Value>(data).unwrap()["error"]["code"], 502);
}

#[tokio::test]
async fn a_stream_that_ends_on_its_finish_reason_is_whole() {
    let text = format!(
        "{DELTA}data: {{\"choices\":[{{\"finish_reason\":\"stop\"}}]}}\n\ndata: {{\"usage\":{{}}}}\n\n"
    );
    let upstream = Upstream::always(events().then(chunk(text.clone())).then(end()));
    let seawall = Seawall::before(&upstream, OPENAI).await;
    assert_eq!(seawall.chat("m").await.text(), text);
    seawall.metric_reaches(r#"seawall_requests_total{class="success"}"#, 1).await;
}

#[tokio::test]
async fn a_cut_stream_that_can_take_no_notice_is_aborted() {
    let compressed = events().header("content-encoding", "gzip").then(chunk(gzip(DELTA)));
    let upstream = Upstream::always(compressed.then(hold()));
    let seawall = Seawall::before(&upstream, OPENAI).await;
    for cut in [close(), end()] {
        let stream = seawall.chat("m").open().await;
        upstream.held().await.send(cut);
        assert!(stream.rest().await.is_err());
    }
}

#[tokio::test]
async fn a_body_that_breaks_off_never_looks_whole() {
    let sized = raw("HTTP/1.1 200 OK\r\ncontent-length: 1000000\r\n\r\npart");
    for start in [sized, chunked(200).then(chunk("part"))] {
        let upstream = Upstream::always(start.then(hold()));
        let seawall = Seawall::before(&upstream, PLAIN).await;
        let mut answer = seawall.get("/api/x").open().await;
        answer.expect("part").await;
        upstream.held().await.send(close());
        assert!(answer.rest().await.is_err());
        seawall.metric_reaches(FAILED, 1).await;

        let over_http2 = Http2::connect(seawall.address).await.send(seawall.get("/api/x"));
        let over_http2 = tokio::spawn(over_http2);
        upstream.held().await.send(wait(ms(50)).then(close()));
        upstream.now([status(503)]);
        let answer = soon("the cut", over_http2).await.unwrap();
        assert!(!answer.is_ok_and(|answer| answer.status == 200));
    }
}

#[tokio::test]
async fn a_small_answer_that_breaks_off_is_retried_unseen() {
    let cut = raw("HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\npart").then(close());
    let upstream = Upstream::in_turn([cut.clone(), ok("whole"), cut]);
    let seawall = Seawall::before(&upstream, PLAIN).await;
    assert_eq!(seawall.get("/api/x").await.text(), "whole");
    seawall.post("/api/x").await.assert_error(502, "outcome_unknown");
}

#[tokio::test]
async fn a_stream_that_fails_before_its_first_event_is_retried_unseen() {
    let failures = [
        chunk(OVERLOADED).then(end()),
        chunk(": ping\n\n")
            .then(chunk(&OVERLOADED[..20]))
            .then(chunk(&OVERLOADED[20..]))
            .then(hold()),
        close(),
        end(),
    ];
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, ANTHROPIC).await;
    for failure in failures {
        upstream.now([
            events().then(failure),
            events().then(chunk(START)).then(chunk(STOP)).then(end()),
        ]);
        let answer = seawall.anthropic_message().await;
        assert_eq!((answer.text(), answer.attempts()), (&*format!("{START}{STOP}"), 2));
    }
}

#[tokio::test]
async fn the_providers_own_error_event_is_passed_on_and_counted() {
    let upstream = Upstream::always(events().then(chunk(OVERLOADED)).then(end()));
    let seawall = Seawall::before(&upstream, ANTHROPIC).await;
    let answer = seawall.anthropic_message().await;
    assert_eq!((answer.text(), answer.class(), answer.attempts()), (OVERLOADED, "transient", 3));

    upstream.now([events().then(chunk(format!("{START}{TEXT}{OVERLOADED}"))).then(end())]);
    let answer = seawall.anthropic_message().await;
    assert_eq!((answer.text(), answer.attempts()), (&*format!("{START}{TEXT}{OVERLOADED}"), 1));
    seawall.metric_reaches(FAILED, 2).await;
}

#[tokio::test]
async fn a_steady_stream_outlives_the_timeouts_and_a_stalled_one_does_not() {
    let upstream = Upstream::always(hold());
    let settings = "{ provider: openai, timeout: { attempt: 1s, total: 1s, idle: 1s } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let (mut stream, held) = streaming(&seawall, &upstream).await;
    let (started, mut last_sent) = (Instant::now(), Instant::now());
    while started.elapsed() < ms(1500) {
        sleep(ms(50)).await;
        last_sent = Instant::now();
        held.send(chunk(DELTA));
        stream.expect(DELTA).await;
    }

    assert_is_cut_notice(&stream.whatever_comes().await.0);
    assert!(last_sent.elapsed() >= ms(1000));
    held.abandoned().await;
}

#[tokio::test]
async fn an_endless_body_ends_on_the_response_timeout() {
    let drip = (0..600).fold(chunked(200), |body, _| body.then(chunk(".")).then(wait(ms(50))));
    let upstream = Upstream::always(drip.then(end()));
    let settings = "timeout: { attempt: 1s, total: 1s, idle: 1s, response: 1200ms }";
    let seawall = Seawall::before(&upstream, settings).await;
    let started = Instant::now();
    assert!(seawall.get("/api/x").open().await.rest().await.is_err());
    assert!(started.elapsed() >= ms(1200));
}

#[tokio::test]
async fn a_caller_that_leaves_a_stream_ends_it_and_is_no_failure() {
    let upstream = Upstream::always(hold());
    let seawall =
        Seawall::before(&upstream, "{ provider: openai, breaker: { failures: 1 } }").await;
    let (stream, held) = streaming(&seawall, &upstream).await;
    drop(stream);
    held.abandoned().await;
    seawall.comes_to_rest().await;
    assert_eq!((seawall.metric(FAILED).await, seawall.breaker().await), (0.0, "closed"));
}

#[tokio::test]
async fn a_huge_event_passes_whole() {
    let text = format!("data: \"{}\"\n\n{DONE}", "x".repeat(5 * MIB));
    let upstream = Upstream::always(events().then(chunk(text.clone())).then(end()));
    let seawall = Seawall::before(&upstream, OPENAI).await;
    assert!(seawall.chat("m").await.text() == text);
}

#[tokio::test]
async fn the_response_timeout_holds_though_the_provider_never_keeps_seawall_waiting() {
    let piece = chunk(noise(MIB));
    let flood = (0..1000).fold(chunked(200), |body, _| body.then(piece.clone()));
    let upstream = Upstream::always(flood.then(end()));
    let settings = "timeout: { attempt: 1s, total: 1s, idle: 1s, response: 1s }";
    let seawall = Seawall::before(&upstream, settings).await;
    let mut answer = seawall.get("/api/x").open().await;
    eventually("the cut", async || answer.wire.exactly(256 * KIB).await.is_err()).await;
}

#[tokio::test]
async fn a_cut_body_does_not_look_whole_to_a_caller_that_knows_no_chunks() {
    let upstream = Upstream::always(chunked(200).then(chunk("part")).then(hold()));
    let seawall = Seawall::before(&upstream, "").await;
    for (ending, is_whole) in [(end(), true), (close(), false)] {
        let mut wire = Wire::connect(seawall.address).await;
        wire.write("GET /api/x HTTP/1.0\r\n\r\n").await.unwrap();
        wire.answer_head("GET").await.unwrap();
        upstream.held().await.send(ending);
        assert_eq!(soon("the end", wire.body()).await.is_ok(), is_whole);
    }
}
