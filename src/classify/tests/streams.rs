use bytes::Bytes;
use proptest::{prelude::*, sample::Index};

use super::{super::framer::MAX_EVENT, *};

const DELTA: &str = "data: {\"text\":\"an \\\"error\\\", then [DONE]\",\"error\":null}\n\n";
const ERROR: &str = "event: error\ndata: {\"error\":\ndata: {\"code\":\"slow_down\"}}\n\n";
const DONE: &str = "data:[DONE]\n\n";
const PING: &str = ": ping\n\n";

fn chat() -> Arc<Route> {
    route("provider: openai", "/v1/chat/completions")
}

fn scanned(route: &Arc<Route>, text: &str) -> (EventScanner, Bytes) {
    let mut scanner = EventScanner::new(Arc::clone(route), &HeaderMap::new());
    let forwarded = scanner.push(text.to_owned().into());
    (scanner, forwarded)
}

fn pieces(bytes: &[u8], cuts: &[Index]) -> Vec<Bytes> {
    let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(bytes.len() + 1)).collect();
    cuts.extend([0, bytes.len()]);
    cuts.sort_unstable();
    cuts.windows(2).map(|ends| Bytes::copy_from_slice(&bytes[ends[0]..ends[1]])).collect()
}

fn any_events() -> impl Strategy<Value = Vec<&'static str>> {
    prop::collection::vec(prop::sample::select(&[DELTA, ERROR, DONE, PING][..]), 0..6)
}

fn assert_outcome(scanner: &mut EventScanner, blocks: &[&str]) {
    let first = blocks.iter().find(|&&block| block != PING);
    let (failed, is_first) = (blocks.contains(&ERROR), first == Some(&ERROR));
    assert_eq!(scanner.has_content(), first.is_some() && !is_first);
    let failure = scanner.failure().map(|it| (it.class, it.retryable, it.processed));
    assert_eq!(failure, failed.then_some((Class::Throttled, is_first, !is_first)));
    let end = scanner.finish();
    assert_eq!((end.is_complete, &end.rest[..]), (failed || blocks.contains(&DONE), &[][..]));
}

/// One event for each piece of data.
fn of_data(data: &[&str]) -> String {
    data.iter().map(|data| format!("data: {data}\n\n")).collect()
}

#[test]
fn any_split_with_any_line_ending_releases_each_event_whole_and_at_once() {
    let route = chat();
    let ending = prop::sample::select(&["\n", "\r", "\r\n"][..]);
    let cuts = prop::collection::vec(any::<Index>(), 0..60);
    proptest!(seeded(), |(blocks in any_events(), ending in ending, mark: bool, cuts in cuts)| {
        let mut text = String::from(if mark && !blocks.is_empty() { "\u{feff}" } else { "" });
        // Each event is over at the first byte of its last line ending.
        let mut events = Vec::new();
        for block in &blocks {
            let start = text.len();
            text += &block.replace('\n', ending);
            if *block != PING {
                events.push((start, text.len() - ending.len() + 1));
            }
        }
        let mut scanner = EventScanner::new(Arc::clone(&route), &HeaderMap::new());
        let (mut received, mut forwarded) = (0, Vec::new());
        for piece in pieces(text.as_bytes(), &cuts) {
            received += piece.len();
            forwarded.extend(scanner.push(piece));
            for &(start, end) in &events {
                let length = forwarded.len();
                let is_right = if received < end { length <= start } else { length >= end };
                prop_assert!(is_right);
            }
            prop_assert!(scanner.can_append());
        }
        prop_assert_eq!(forwarded, text.as_bytes());
        assert_outcome(&mut scanner, &blocks);
    });
}

#[test]
fn a_compressed_stream_passes_at_once_and_is_read_all_the_same() {
    let route = chat();
    let encoding = prop::sample::select(&ENCODINGS[..]);
    let cuts = prop::collection::vec(any::<Index>(), 0..10);
    proptest!(seeded(), |(blocks in any_events(), encoding in encoding, cuts in cuts)| {
        let headers = headers(&[("content-encoding", encoding)]);
        let mut scanner = EventScanner::new(Arc::clone(&route), &headers);
        for piece in pieces(&compress(encoding, blocks.concat().as_bytes()), &cuts) {
            prop_assert_eq!(scanner.push(piece.clone()), piece);
        }
        assert_outcome(&mut scanner, &blocks);
        prop_assert!(!scanner.can_append());
    });
}

#[test]
fn a_flushed_event_is_seen_before_its_compressed_stream_ends() {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    let mut zstd = zstd::Encoder::new(Vec::new(), 1).unwrap();
    for encoder in [&mut gzip as &mut dyn Write, &mut zstd] {
        encoder.write_all(ERROR.as_bytes()).and_then(|()| encoder.flush()).unwrap();
    }
    let mut brotli = compress("br", ERROR.as_bytes());
    brotli.pop();
    for (encoding, start) in [("gzip", gzip.get_ref()), ("zstd", zstd.get_ref()), ("br", &brotli)] {
        let mut scanner = EventScanner::new(chat(), &headers(&[("content-encoding", encoding)]));
        scanner.push(start.clone().into());
        assert!(scanner.failure().is_some(), "{encoding}");
    }
}

#[test]
fn a_stream_that_cannot_be_read_is_let_through_and_trusted() {
    let bomb = compress("zstd", &vec![b'x'; 16 << 20]);
    for (encoding, body) in [("gzip", DELTA.into()), ("compress", DELTA.into()), ("zstd", bomb)] {
        let mut scanner = EventScanner::new(chat(), &headers(&[("content-encoding", encoding)]));
        assert_eq!(scanner.push(body.clone().into()), body);
        assert!(scanner.has_content() && scanner.finish().is_complete && !scanner.can_append());
    }
}

#[test]
fn whole_events_are_not_copied() {
    let chunk = Bytes::from(DELTA.repeat(3));
    let forwarded = EventScanner::new(chat(), &HeaderMap::new()).push(chunk.clone());
    assert_eq!(forwarded.as_ptr_range(), chunk.as_ptr_range());
}

#[test]
fn a_keepalive_passes_without_a_blank_line_and_is_no_event() {
    let (scanner, forwarded) = scanned(&chat(), ": ping\nretry: 100\n\n:ping\ndata: {");
    assert_eq!(forwarded, ": ping\nretry: 100\n\n:ping\n");
    assert_eq!(scanner.count(), 0);
}

#[test]
fn an_event_too_long_to_hold_flows_through_and_can_still_close_the_stream() {
    let start =
        format!("data: {{\"type\":\"response.completed\",\"a\":\"{}", "x".repeat(MAX_EVENT));
    let (mut scanner, forwarded) = scanned(&route("provider: openai", "/v1/responses"), &start);
    assert_eq!(forwarded.len(), start.len());
    assert_eq!(scanner.push("xx".into()), "xx");
    assert!(!scanner.is_closed() && !scanner.can_append());
    assert_eq!(scanner.push("\"}\n\n: pi".into()), "\"}\n\n");
    assert!(scanner.is_closed() && scanner.can_append());
}

#[test]
fn a_last_event_may_lack_its_blank_line_but_not_its_end() {
    let is_complete = |route: &Arc<Route>, tail: &str| {
        let (mut scanner, _) = scanned(route, &format!("{DELTA}{tail}"));
        let end = scanner.finish();
        assert_eq!(end.rest, if end.is_complete { tail } else { "" });
        end.is_complete
    };
    assert!(is_complete(&chat(), "data: [DONE]"));
    assert!(!is_complete(&chat(), "data: [DON"));
    assert!(!is_complete(&chat(), ""));
    assert!(is_complete(&chat(), r#"data: {"choices":[{"finish_reason":"stop"}]}"#));
    assert!(!is_complete(&chat(), r#"data: {"choices":[{"finish_reason":"stop"}"#));

    let messages = route("provider: anthropic", "/v1/messages");
    assert!(is_complete(&messages, "event: message_stop\ndata: {}\n"));
    assert!(!is_complete(&messages, "event: message_stop\ndata: {"));

    let with_no_closing_event = route("provider: gemini", "/");
    assert!(is_complete(&with_no_closing_event, ""));
    assert!(!is_complete(&with_no_closing_event, "data: {\"text\":\"a"));
}

#[test]
fn a_plain_services_events_are_its_own_business() {
    let (mut scanner, _) = scanned(&route("", "/"), &format!("{ERROR}data: unfinished"));
    assert!(scanner.has_content() && scanner.finish().is_complete && scanner.failure().is_none());
}

#[test]
fn only_what_is_known_to_hold_nothing_is_preamble() {
    let responses = route("provider: openai", "/v1/responses");
    let messages = route("provider: anthropic", "/v1/messages");
    let gemini = route("provider: gemini", "/v1beta/models/m:streamGenerateContent");
    let chat = chat();
    for (route, is_content, data) in [
        (
            &chat,
            false,
            r#"{"id":"a","choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}"#,
        ),
        (&chat, false, r#"{"choices":[],"prompt_filter_results":[{"prompt_index":0}]}"#),
        (
            &chat,
            false,
            r#"{"choices":[{"delta":{"tool_calls":[],"refusal":null},"finish_reason":null}]}"#,
        ),
        (&chat, true, r#"{"choices":[{"delta":{"role":"assistant","content":" "}}]}"#),
        (&chat, true, r#"{"choices":[{"delta":{"thoughts_of_a_new_kind":"a"}}]}"#),
        (&chat, true, r#"{"choices":[{"delta":{"tool_calls":[{"index":0,"id":"a"}]}}]}"#),
        (&chat, true, r#"{"choices":[{"delta":{},"finish_reason":"stop"}]}"#),
        (&chat, true, r#"{"token":"a"}"#),
        (&chat, true, "[DONE]"),
        (&responses, false, r#"{"type":"response.in_progress","response":{"id":"a"}}"#),
        (
            &responses,
            false,
            r#"{"item":{"id":"a","type":"message","role":"assistant","content":[]}}"#,
        ),
        (&responses, false, r#"{"part":{"type":"output_text","text":"","annotations":[]}}"#),
        (&responses, true, r#"{"item":{"id":"a","type":"function_call","name":"f"}}"#),
        (&responses, true, r#"{"type":"response.of_a_new_kind"}"#),
        (&messages, false, r#"{"type":"ping"}"#),
        (&messages, false, r#"{"content_block":{"type":"thinking","thinking":""}}"#),
        (&messages, true, r#"{"content_block":{"type":"tool_use","name":"f"}}"#),
        (&gemini, false, r#"{"candidates":[{"content":{"role":"model","parts":[{"text":""}]}}]}"#),
        (&gemini, true, r#"{"candidates":[{"content":{"parts":[{"text":"a"}]}}]}"#),
    ] {
        assert_eq!(scanned(route, &of_data(&[data])).0.has_content(), is_content, "{data}");
    }
}

#[test]
fn a_field_ends_a_stream_once_every_choice_has_it() {
    let first = r#"{"choices":[{"index":0,"delta":{"content":"a"},"finish_reason":null}]}"#;
    let second = r#"{"choices":[{"index": 1,"delta":{"content":"a"},"finish_reason":""}]}"#;
    let quoted = r#"{"choices":[{"delta":{"content":"\"finish_reason\":\"stop\""}}]}"#;
    let tool = r#"{"choices":[{"index":0,"delta":{"tool_calls":[{"index":1}]}}]}"#;
    let first_ends = r#"{"choices":[{"index":0,"finish_reason" : "stop"}]}"#;
    let second_ends = r#"{"choices":[{"finish_reason":"length","index":1}]}"#;
    let usage = r#"{"choices":[],"usage":{"total_tokens":9}}"#;
    for (is_complete, data) in [
        (true, &[first, tool, first_ends, usage][..]),
        (true, &[first, second, first_ends, second, second_ends]),
        (false, &[first, quoted, usage]),
        (false, &[first, second, first_ends]),
        (false, &[first, second, second_ends]),
    ] {
        assert_eq!(
            scanned(&chat(), &of_data(data)).0.finish().is_complete,
            is_complete,
            "{data:?}"
        );
    }
    let unchecked =
        route("provider: openai, stream: { closing_events: [] }", "/v1/chat/completions");
    assert!(scanned(&unchecked, &of_data(&[first])).0.finish().is_complete);
}

#[test]
fn an_error_whose_code_is_a_status_is_read_as_that_status() {
    for (event, class) in [
        (r#"data: {"error":{"type":"BadRequestError","code":400}}"#, Class::Permanent),
        (r#"data: {"error":{"code":"401"}}"#, Class::Critical),
        (r#"data: {"error":{"code":429}}"#, Class::Throttled),
        (r#"data: {"error":{"code":429,"type":"insufficient_quota"}}"#, Class::Critical),
        (r#"data: {"error":{"code":503,"message":"Request too large"}}"#, Class::Transient),
        (r#"data: {"error":{"code":200}}"#, Class::Transient),
        (r#"data: {"error":{"code":4001}}"#, Class::Transient),
        (r#"error: {"code":400,"message":"Too long."}"#, Class::Permanent),
    ] {
        let (scanner, _) = scanned(&chat(), &format!("{event}\n\n"));
        assert_eq!(scanner.failure().map(|it| it.class), Some(class), "{event}");
    }
}

#[test]
fn a_json_answer_is_an_error_only_if_it_is_nothing_else() {
    let json = [("content-type", "application/json")];
    for (route, body, class) in [
        (chat(), "\n \n{\"error\":{\"code\":502}}", Class::Transient),
        (chat(), r#"{"id":"a","error":{"code":400},"choices":[]}"#, Class::Permanent),
        (chat(), r#"{"error":{"code":0},"choices":[{"message":{"content":"a"}}]}"#, Class::Success),
        (chat(), r#"{"error":null,"usage":{"error":1}}"#, Class::Success),
        (chat(), r#"{"error":{"code":0},"choi"#, Class::Success),
        (route("provider: openai", "/v1/batches"), r#"{"error":{"code":502}}"#, Class::Success),
    ] {
        assert_eq!(judge(&route, 200, &json, body).class, class, "{body}");
    }
}

#[test]
fn keep_alives_are_sifted_from_the_preamble_with_any_split_and_line_ending() {
    const START: &str = "event: message_start\n: inside\ndata: {}\n\n";
    const PING_EVENT: &str = "event: ping\ndata: {}\n\n";
    let route = route("provider: anthropic", "/v1/messages");
    let blocks = prop::sample::select(&[START, PING_EVENT, PING, "id: 1\n\n"][..]);
    let ending = prop::sample::select(&["\n", "\r", "\r\n"][..]);
    let cuts = prop::collection::vec(any::<Index>(), 0..40);
    proptest!(seeded(), |(blocks in prop::collection::vec(blocks, 0..6), ending in ending, cuts in cuts)| {
        let mut scanner = EventScanner::new(Arc::clone(&route), &HeaderMap::new());
        let (mut held, mut passed) = (Vec::new(), Vec::new());
        for piece in pieces(blocks.concat().replace('\n', ending).as_bytes(), &cuts) {
            let sifted = held.len();
            held.extend(scanner.push(piece));
            passed.extend(take_keep_alives(&mut held, sifted, &route));
        }
        let (pings, others): (Vec<&str>, Vec<&str>) = blocks.iter().partition(|it| it.contains("ping"));
        prop_assert_eq!(String::from_utf8(held).unwrap(), others.concat().replace('\n', ending));
        prop_assert_eq!(String::from_utf8(passed).unwrap(), pings.concat().replace('\n', ending));
    });
}

fn binary_scanner() -> EventScanner {
    let keys = "stream: { binary_type: application/x-frames, preamble_events: start, closing_events: stop }, \
        rules: [{ name: busy, when: { code: slowDown }, class: throttled }]";
    EventScanner::new(route(keys, "/"), &headers(&[("content-type", "application/x-frames")]))
}

fn binary_event(name: &str, payload: &[u8]) -> Vec<u8> {
    frames::frame(&[(":message-type", "event"), (":event-type", name)], payload)
}

#[test]
fn binary_frames_pass_whole_however_they_are_split_and_wherever_they_are_cut() {
    let frames = ["start", "delta", "stop"].map(|name| binary_event(name, b"{}"));
    let ends = [0, 1, 2, 3].map(|count| frames[..count].concat().len());
    let cuts = prop::collection::vec(any::<Index>(), 0..30);
    proptest!(seeded(), |(length in 0..=ends[3], cuts in cuts)| {
        let (mut scanner, text) = (binary_scanner(), &frames.concat()[..length]);
        let forwarded = Vec::from_iter(pieces(text, &cuts).into_iter().flat_map(|it| scanner.push(it)));
        prop_assert_eq!(&forwarded[..], &text[..ends.into_iter().rfind(|&end| end <= length).unwrap()]);
        prop_assert_eq!(scanner.has_content(), length >= ends[2]);
        prop_assert_eq!(scanner.finish().is_complete, length == ends[3]);
        prop_assert!(scanner.can_append());
    });
}

#[test]
fn a_binary_exception_is_an_error_event_and_what_cannot_be_held_or_read_flows_through() {
    let mut scanner = binary_scanner();
    scanner
        .push([binary_event("start", b"{}"), exception_frame("slowDown", b"{}")].concat().into());
    assert_eq!(
        scanner.failure().map(|it| (it.class, it.retryable)),
        Some((Class::Throttled, true))
    );

    let (mut scanner, huge) = (binary_scanner(), binary_event("delta", &vec![0; MAX_EVENT]));
    assert_eq!(scanner.push(huge[..99].to_vec().into()).len(), 99);
    assert!(scanner.has_content() && !scanner.can_append());
    let rest = [&huge[99..], &binary_event("stop", b"")].concat();
    assert!(scanner.push(rest.clone().into()) == rest && scanner.is_closed());

    let mut scanner = binary_scanner();
    assert_eq!(
        [scanner.push("no ".into()), scanner.push("frames at all".into())],
        ["", "no frames at all"]
    );
    assert!(scanner.has_content() && scanner.finish().is_complete);
}
