//! Until its first content a stream can be replaced unseen, and its caller is not left in silence.

use crate::support::*;

const ROLE: &str =
    "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
const DELTA: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}]}\n\n";
const DONE: &str = "data: [DONE]\n\n";
const COMMENT: &str = ": keep-alive\n\n";
const OVERLOADED: &str = "data: {\"error\":{\"code\":\"server_is_overloaded\"}}\n\n";
const CREATED: &str = "event: response.created\ndata: {\"response\":{\"id\":\"r\"}}\n\n";
const COMPLETED: &str = "event: response.completed\ndata: {}\n\n";
const TIMED: &str =
    "{ provider: openai, retry: { base_delay: 1ms }, timeout: { first_token: 4s } }";

fn chat(front: &impl Front) -> Call {
    front.post("/api/v1/chat/completions").json(json!({ "model": "m", "stream": true }))
}

fn answer() -> String {
    [ROLE, DELTA, DONE].concat()
}

fn whole() -> Reply {
    events().then(chunk(answer())).then(end())
}

/// Sends `text` once a second.
fn dripping(head: Reply, text: &'static str, seconds: usize) -> Reply {
    (0..seconds).fold(head, |reply, _| reply.then(chunk(text)).then(wait(ms(1000))))
}

fn json_head() -> Reply {
    chunked(200).header("content-type", "application/json")
}

fn last_event(text: &str) -> Value {
    serde_json::from_str(text.rsplit_once("data: ").expect(text).1).unwrap()
}

#[tokio::test]
async fn a_failure_after_the_preamble_is_retried_unseen() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, OPENAI).await;
    let responses = seawall.post("/api/v1/responses").json(json!({ "model": "m" }));
    for (call, preamble, rest) in [(chat(&seawall), ROLE, DONE), (responses, CREATED, COMPLETED)] {
        for failure in [chunk(OVERLOADED).then(hold()), close(), end()] {
            let start = || events().then(chunk(preamble));
            upstream.now([start().then(failure), start().then(chunk(rest)).then(end())]);
            let answer = call.clone().await;
            assert_eq!((answer.text(), answer.attempts()), (&*[preamble, rest].concat(), 2));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_head_and_keep_alives_pass_while_the_content_is_awaited() {
    let slow = dripping(events().then(chunk(ROLE)), COMMENT, 11);
    let upstream = Upstream::always(slow.then(chunk([DELTA, DONE].concat())).then(end()));
    let (proxy, began) = (InProcess::before(&upstream, OPENAI), Instant::now());
    let mut stream = chat(&proxy).open().await;
    assert_eq!((began.elapsed().as_secs(), stream.head.class()), (2, "success"));
    stream.expect(&COMMENT.repeat(3)).await;
    for second in 3..11 {
        stream.expect(COMMENT).await;
        assert_eq!(began.elapsed().as_secs(), second);
    }
    assert_eq!(stream.rest().await.unwrap(), answer());
    assert_eq!(proxy.metric("seawall_first_token_seconds_sum").floor(), 11.0);
}

#[tokio::test(start_paused = true)]
async fn the_head_goes_within_the_time_that_the_caller_gave() {
    let upstream = Upstream::always(dripping(events(), COMMENT, 9));
    let proxy = InProcess::before(&upstream, OPENAI);
    for (name, value) in [("seawall-timeout", "0.6"), ("x-stainless-read-timeout", "1")] {
        let began = Instant::now();
        chat(&proxy).header(name, value).open().await.expect(COMMENT).await;
        assert!(began.elapsed() < ms(700), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_go_on_after_the_head_has_gone() {
    let stalled = |failure| dripping(events().then(chunk(ROLE)), COMMENT, 5).then(failure);
    let upstream = Upstream::always(hold());
    let proxy = InProcess::before(&upstream, OPENAI);
    let marked = events().then(chunk(format!("\u{feff}{}", answer()))).then(end());
    for (failure, good) in [(chunk(OVERLOADED), whole()), (close(), marked), (end(), whole())] {
        upstream.now([stalled(failure), status(503), good]);
        // The caller's patience is with silence, of which there has been none.
        let got = chat(&proxy).header("x-stainless-read-timeout", 3).await;
        assert_eq!(got.text(), COMMENT.repeat(5) + &answer());
    }
    assert_eq!(upstream.count(), 9);
    assert_eq!(proxy.metric(r#"seawall_requests_total{class="success"}"#), 3.0);
}

#[tokio::test(start_paused = true)]
async fn a_spare_takes_over_after_the_head_has_gone() {
    let upstream = Upstream::in_turn([dripping(events(), COMMENT, 4).then(close()), whole()]);
    let policy =
        Policy::api(&upstream, "{ provider: openai, retry: off, fallback: { upstream: spare } }");
    let proxy = InProcess::start(&policy.upstream("spare", &upstream, OPENAI), &upstream);
    assert_eq!(chat(&proxy).await.text(), COMMENT.repeat(4) + &answer());

    upstream.now([status(503), dripping(events(), COMMENT, 4).then(chunk(answer())).then(end())]);
    let got = chat(&proxy).await;
    assert_eq!((got.source(), got.attempts()), (Some("failover"), 2));
    assert_eq!(got.text(), COMMENT.repeat(4) + &answer());
}

#[tokio::test(start_paused = true)]
async fn a_pool_moves_on_from_a_member_that_never_begins() {
    let upstream = Upstream::in_turn([dripping(events(), COMMENT, 9), whole()]);
    let pool = "{ pool: [east, west], timeout: { first_token: 4500ms } }";
    let policy = Policy::new().set(&format!("upstreams: {{ api: {pool} }}"));
    let policy = policy.upstream("east", &upstream, OPENAI).upstream("west", &upstream, OPENAI);
    let got = chat(&InProcess::start(&policy, &upstream)).await;
    assert_eq!(got.text(), COMMENT.repeat(5) + &answer());
    assert!(got.source().is_none() && got.header("seawall-upstream").is_some());
}

#[tokio::test(start_paused = true)]
async fn a_call_that_fails_for_good_after_its_head_ends_with_the_error() {
    let stalled = || dripping(events(), COMMENT, 3).then(close());
    for (last, code, message) in [
        (
            error(400, "context_length_exceeded", "Too long."),
            "context_length_exceeded",
            "Too long.",
        ),
        (status(503), "upstream_failed", "The provider answered 503."),
        (reset(), "upstream_failed", "broke off"),
        (ok("{}"), "upstream_failed", "without the stream"),
    ] {
        let upstream = Upstream::in_turn([stalled(), last]);
        let proxy = InProcess::before(&upstream, OPENAI);
        let (text, is_whole) = chat(&proxy).open().await.whatever_comes().await;
        let error = &last_event(&text)["error"];
        assert!(text.starts_with(&COMMENT.repeat(3)) && !is_whole, "{text}");
        assert!(
            error["code"] == code && error["message"].as_str().unwrap().contains(message),
            "{text}"
        );
    }

    let refused = events().then(chunk([ROLE, OVERLOADED].concat())).then(end());
    let upstream = Upstream::in_turn([stalled(), refused]);
    let proxy = InProcess::before(&upstream, OPENAI);
    assert_eq!(chat(&proxy).await.text(), COMMENT.repeat(3) + ROLE + OVERLOADED);
    assert_eq!(proxy.metric(r#"seawall_requests_total{class="transient"}"#), 1.0);
}

#[tokio::test(start_paused = true)]
async fn under_a_head_that_went_early_compressed_streams_are_decoded() {
    let head = || events().header("content-encoding", "gzip");
    let slow = || head().then(chunk(gzip([COMMENT, ROLE].concat()))).then(wait(ms(3000)));
    let upstream = Upstream::always(hold());
    let proxy = InProcess::before(&upstream, OPENAI);
    for replies in [
        vec![slow().then(chunk(gzip([DELTA, DONE].concat()))).then(end())],
        vec![slow().then(close()), whole()],
        vec![slow().then(close()), head().body(gzip(answer()))],
    ] {
        upstream.now(replies);
        let got = chat(&proxy).await;
        assert_eq!(got.header("content-encoding"), None);
        assert_eq!(got.text(), COMMENT.to_owned() + &answer());
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_cannot_go_again_keeps_no_event_from_its_caller() {
    let upstream = Upstream::always(events().then(chunk(CREATED)).then(hold()));
    let proxy = InProcess::before(&upstream, OPENAI);
    let write = proxy.post("/api/v1/responses").json(json!({ "model": "m", "background": true }));
    write.clone().open().await.expect(CREATED).await;

    for failure in [end(), chunk("data: {\"error\":{\"code\":429}}\n\n").then(end())] {
        upstream.now([events().then(chunk(CREATED)).then(failure)]);
        let got = write.clone().await;
        assert!(got.text().starts_with(CREATED) && last_event(got.text())["error"].is_object());
    }

    upstream.now([dripping(events(), COMMENT, 3).then(close())]);
    let (text, _) = write.open().await.whatever_comes().await;
    assert_eq!(
        (last_event(&text)["code"].as_str(), upstream.count()),
        (Some("outcome_unknown"), 4)
    );
}

#[tokio::test]
async fn a_keyed_call_gets_its_head_early_and_only_its_last_attempt_is_kept() {
    let upstream =
        Upstream::in_turn([events().then(chunk([COMMENT, ROLE].concat())).then(hold()), whole()]);
    let settings = "{ provider: openai, retry: { base_delay: 1ms, risk_duplicates: true } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let write = json!({ "model": "m", "tools": [{ "type": "remote" }] });
    let keyed = || {
        seawall.post("/api/v1/chat/completions").json(write.clone()).header("idempotency-key", "k")
    };
    let mut stream = keyed().open().await;
    stream.expect(COMMENT).await;
    upstream.held().await.send(close());
    assert_eq!(stream.rest().await.unwrap(), answer());

    let repeat = keyed().await;
    assert_eq!((repeat.text(), repeat.source(), upstream.count()), (&*answer(), Some("replay"), 2));
}

#[tokio::test]
async fn a_caller_that_leaves_before_the_content_ends_the_call() {
    let upstream = Upstream::always(events().then(chunk(COMMENT)).then(hold()));
    let seawall = Seawall::before(&upstream, OPENAI).await;
    chat(&seawall).open().await.expect(COMMENT).await;
    upstream.held().await.abandoned().await;
    seawall.comes_to_rest().await;
    assert_eq!((seawall.metric("seawall_cancelled_total").await, upstream.count()), (1.0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_preamble_that_goes_on_keeps_the_connection_alive_and_is_let_go_in_the_end() {
    let upstream = Upstream::always(dripping(events(), ROLE, 100));
    let (proxy, began) = (InProcess::before(&upstream, OPENAI), Instant::now());
    let mut stream = chat(&proxy).open().await;
    loop {
        let piece = tokio::time::timeout(ms(3000), stream.wire.piece()).await.unwrap();
        if piece.unwrap().unwrap() != "\n" {
            break;
        }
    }
    assert_eq!(began.elapsed().as_secs(), 60);

    let flood = ROLE.repeat(2 * MIB / ROLE.len());
    upstream.now([events().then(chunk(flood.clone())).then(hold())]);
    let began = Instant::now();
    chat(&proxy).open().await.expect(&flood).await;
    assert!(began.elapsed() < ms(1000));
}

#[tokio::test(start_paused = true)]
async fn no_content_in_time_is_a_transient_failure_whatever_else_came() {
    for stall in
        [dripping(events(), COMMENT, 9), dripping(events(), ROLE, 9), events().then(hold()), hold()]
    {
        let upstream = Upstream::in_turn([stall, whole()]);
        let (proxy, began) = (InProcess::before(&upstream, TIMED), Instant::now());
        assert_eq!(chat(&proxy).await.text().replace(COMMENT, "").trim_start(), answer());
        assert_eq!(began.elapsed().as_secs(), 4);
        assert_eq!(
            proxy.metric(r#"seawall_attempts_total{class="transient",rule="timeout"}"#),
            1.0
        );
    }

    let upstream = Upstream::always(dripping(events(), COMMENT, 9));
    let proxy = InProcess::before(&upstream, TIMED);
    let (text, _) = chat(&proxy).open().await.whatever_comes().await;
    assert_eq!(
        (last_event(&text)["error"]["code"].as_str(), upstream.count()),
        (Some("upstream_timeout"), 3)
    );
}

#[tokio::test(start_paused = true)]
async fn first_token_limits_neither_the_rest_of_a_stream_nor_an_answer_in_one_piece() {
    let pause = || wait(ms(9000));
    let upstream = Upstream::in_turn([
        events().then(chunk(DELTA)).then(pause()).then(chunk(DONE)).then(end()),
        pause().then(ok("{}")),
        json_head().then(pause()).then(chunk("{}")).then(end()),
    ]);
    let proxy = InProcess::before(&upstream, TIMED);
    assert_eq!(chat(&proxy).await.text(), [DELTA, DONE].concat());
    for _ in 0..2 {
        let call = proxy.post("/api/v1/chat/completions").json(json!({ "stream": false }));
        assert_eq!(call.await.text(), "{}");
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn first_token_needs_no_preset_and_no_events() {
    let lines = || chunked(200).header("content-type", "application/x-ndjson");
    let settings = "{ timeout: { first_token: 4s }, stream: { asked_by: query.follow } }";
    let upstream =
        Upstream::in_turn([lines().then(hold()), lines().then(chunk("{}\n")).then(end())]);
    assert_eq!(InProcess::before(&upstream, settings).get("/api/x?follow=1").await.text(), "{}\n");

    upstream.now([events().then(hold()), whole()]);
    let proxy = InProcess::before(&upstream, "timeout: { first_token: 4s }");
    assert_eq!(proxy.get("/api/x").await.text(), answer());

    // No default cuts it short.
    upstream.now([wait(ms(70_000)).then(whole())]);
    let proxy = InProcess::before(&upstream, "{ retry: off, timeout: { first_token: 2m } }");
    let mut wire = proxy.get("/api/x").connect().await;
    proxy.get("/api/x").write(&mut wire).await.unwrap();
    assert_eq!(wire.late_answer().await.text(), answer());
}

#[tokio::test(start_paused = true)]
async fn blank_lines_and_then_an_error_in_a_json_answer_are_retried() {
    let failure =
        || chunk("{\"err").then(wait(ms(10))).then(chunk("or\":{\"code\":502}}")).then(end());
    let good = || ok(gzip("{}")).header("content-encoding", "gzip");
    let upstream = Upstream::in_turn([json_head().then(chunk("\n \n")).then(failure()), ok("{}")]);
    let proxy = InProcess::before(&upstream, OPENAI);
    let got = chat(&proxy).await;
    assert_eq!((got.text(), got.attempts()), ("{}", 2));

    for ending in [failure(), end(), close()] {
        upstream.now([dripping(json_head(), "\n", 5).then(ending), good()]);
        let (began, stream) = (Instant::now(), chat(&proxy).open().await);
        assert_eq!(began.elapsed().as_secs(), 2);
        assert_eq!(stream.rest().await.unwrap(), "\n\n\n\n\n{}");
    }

    upstream.now([dripping(json_head(), "\n", 3).then(close()), error(400, "bad", "No.")]);
    let (text, is_whole) = chat(&proxy).open().await.whatever_comes().await;
    assert!(text.contains("No.") && !is_whole, "{text}");
}
