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

fn assert_outcome(scanner: &EventScanner, blocks: &[&str]) {
    let first = blocks.iter().find(|&&block| block != PING);
    let failed = blocks.contains(&ERROR);
    assert_eq!(scanner.has_event(), first.is_some());
    assert_eq!(scanner.failed_first(), first == Some(&ERROR));
    assert_eq!(scanner.is_complete(), failed || blocks.contains(&DONE));
    let failure = scanner.failure().map(|it| (it.class, it.retryable, it.processed));
    let is_first = first == Some(&ERROR);
    assert_eq!(failure, failed.then_some((Class::Throttled, is_first, !is_first)));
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
        assert_outcome(&scanner, &blocks);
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
        assert_outcome(&scanner, &blocks);
        prop_assert!(!scanner.can_append() && scanner.take_rest().is_empty());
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
        assert!(scanner.failed_first(), "{encoding}");
    }
}

#[test]
fn a_stream_that_cannot_be_read_is_let_through_and_trusted() {
    let bomb = compress("zstd", &vec![b'x'; 16 << 20]);
    for (encoding, body) in [("gzip", DELTA.into()), ("compress", DELTA.into()), ("zstd", bomb)] {
        let mut scanner = EventScanner::new(chat(), &headers(&[("content-encoding", encoding)]));
        assert_eq!(scanner.push(body.clone().into()), body);
        assert!(scanner.has_event() && scanner.is_complete() && !scanner.can_append());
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
    assert!(!scanner.has_event());
}

#[test]
fn an_event_too_long_to_hold_flows_through_and_can_still_close_the_stream() {
    let start =
        format!("data: {{\"type\":\"response.completed\",\"a\":\"{}", "x".repeat(MAX_EVENT));
    let (mut scanner, forwarded) = scanned(&route("provider: openai", "/v1/responses"), &start);
    assert_eq!(forwarded.len(), start.len());
    assert_eq!(scanner.push("xx".into()), "xx");
    assert!(!scanner.is_complete() && !scanner.can_append());
    assert_eq!(scanner.push("\"}\n\n: pi".into()), "\"}\n\n");
    assert!(scanner.is_complete() && scanner.can_append());
}

#[test]
fn a_last_event_may_lack_its_blank_line_but_not_its_end() {
    let is_complete = |route: &Arc<Route>, tail: &str| {
        let (mut scanner, _) = scanned(route, &format!("{DELTA}{tail}"));
        let is_complete = scanner.is_complete();
        assert_eq!(scanner.take_rest(), tail);
        is_complete
    };
    assert!(is_complete(&chat(), "data: [DONE]"));
    assert!(!is_complete(&chat(), "data: [DON"));
    assert!(!is_complete(&chat(), ""));

    let messages = route("provider: anthropic", "/v1/messages");
    assert!(is_complete(&messages, "event: message_stop\ndata: {}\n"));
    assert!(!is_complete(&messages, "event: message_stop\ndata: {"));

    let with_no_closing_event = route("provider: gemini", "/");
    assert!(is_complete(&with_no_closing_event, ""));
    assert!(!is_complete(&with_no_closing_event, "data: {\"text\":\"a"));
}

#[test]
fn a_plain_services_events_are_its_own_business() {
    let (scanner, _) = scanned(&route("", "/"), &format!("{ERROR}data: unfinished"));
    assert!(scanner.has_event() && scanner.is_complete() && scanner.failure().is_none());
}
