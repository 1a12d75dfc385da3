//! What comes before a stream's first content: keep-alives, and events that only announce it.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderMap, header::CONTENT_TYPE};
use serde_json::Value;

use super::{decode, ending, event::Event, framer::Framer, is_type, json};
use crate::policy::{Route, StreamRules};

/// An error in a JSON answer is no longer than this, blank lines apart.
const MAX_ERROR: usize = 16 << 10;

/// `Some(true)` if the event's content fields hold anything, and `None` if it has none of them.
pub(super) fn holds_content(data: &[u8], stream: &StreamRules) -> Option<bool> {
    let mut holds = None;
    for field in &stream.content_fields {
        json::find_strictly(data, field, &mut |text| {
            let is_blank = |value: Value| is_blank(&value, &stream.preamble_keys);
            holds = holds.max(Some(!serde_json::from_slice(text).is_ok_and(is_blank)));
            Some(())
        })?;
    }
    holds
}

fn is_blank(value: &Value, ignored: &[String]) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(|item| is_blank(item, ignored)),
        Value::Object(fields) => {
            fields.iter().all(|(key, value)| ignored.contains(key) || is_blank(value, ignored))
        }
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Takes the keep-alives out of the whole events in `held[from..]`.
pub fn take_keep_alives(held: &mut Vec<u8>, from: usize, route: &Route) -> Vec<u8> {
    let names = route.dialect.stream.as_ref().map_or(&[][..], |it| &it.keep_alive_events);
    let ends_line = held[..from].ends_with(b"\r") && held[from..].starts_with(b"\n");
    let text = Bytes::from(held.split_off(from + usize::from(ends_line)));
    let (mut keep_alives, mut at) = (Vec::new(), 0);
    Framer::default().push(text.clone(), |event| {
        let is_comment = |line: &[u8]| matches!(line, [] | [b':', ..]);
        let stays = match Event::parse(event) {
            Some(event) => !event.is_named(names),
            None => !event.split(|byte| b"\r\n".contains(byte)).all(is_comment),
        };
        if stays {
            let start = event.as_ptr().addr() - text.as_ptr().addr();
            let end = start + event.len();
            let end = end + usize::from(event.ends_with(b"\r") && text[end..].starts_with(b"\n"));
            keep_alives.extend_from_slice(&text[at..start]);
            held.extend_from_slice(&text[start..end]);
            at = end;
        }
    });
    keep_alives.extend_from_slice(&text[at..]);
    keep_alives
}

/// Whether an answer with these headers may open with blank lines, and then be an error.
pub fn is_padded_json(route: &Route, headers: &HeaderMap) -> bool {
    route.dialect.stream.as_ref().is_some_and(|stream| stream.in_json)
        && headers.get(CONTENT_TYPE).is_some_and(|it| is_type(it.as_bytes(), "application/json"))
}

/// How far such an answer has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JsonStart {
    Blank,
    /// It opens as an error does, and the rest is yet to come.
    Undecided,
    Decided,
}

pub fn json_start(headers: &HeaderMap, received: &[u8]) -> JsonStart {
    const ERROR_KEY: &[u8] = b"\"error\"";
    let Some(text) = short_text(headers, received) else { return JsonStart::Decided };
    let inside = match text.trim_ascii_start() {
        [] => return JsonStart::Blank,
        [b'{', inside @ ..] => inside.trim_ascii_start(),
        _ => return JsonStart::Decided,
    };
    let may_be_error = inside.iter().zip(ERROR_KEY).all(|(byte, wanted)| byte == wanted);
    if may_be_error && !json::is_whole(&text) { JsonStart::Undecided } else { JsonStart::Decided }
}

/// Whether such an answer is an error and nothing else, or has an ending that reports a failure.
pub(super) fn is_json_error(route: &Route, headers: &HeaderMap, received: &[u8]) -> bool {
    let stream = route.dialect.stream.as_ref().filter(|_| is_padded_json(route, headers));
    stream.and_then(|it| Some((it, short_text(headers, received)?))).is_some_and(
        |(stream, text)| {
            let is_bare_error =
                Event::of_data(&text).has_error_key() && holds_content(&text, stream) != Some(true);
            (is_bare_error || ending::is_failed(&text, stream)) && json::is_whole(&text)
        },
    )
}

/// `None` if it is too long to be an error, or cannot be decoded.
fn short_text<'b>(headers: &HeaderMap, received: &'b [u8]) -> Option<Cow<'b, [u8]>> {
    let text = decode::within(headers, received, 2 * MAX_ERROR)?;
    (text.trim_ascii_start().len() <= MAX_ERROR).then_some(text)
}
