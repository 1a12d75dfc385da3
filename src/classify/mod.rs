//! Request and answer in, verdict out. Nothing here does I/O or reads a clock.
//!
//! What a provider means lives in its preset. This module only knows how to read: fields out of
//! JSON, XML and forms, times out of headers, events out of a stream. Whatever cannot be read is
//! absent, and then the status decides.

mod caller;
mod content;
mod decode;
mod effect;
mod ending;
mod event;
mod evidence;
mod form;
mod framer;
mod frames;
mod json;
mod marker;
mod members;
mod opening;
mod rate_limit_header;
mod records;
mod request;
mod scanner;
mod skip;
mod template;
#[cfg(test)]
mod tests;
mod tokens;
mod usage;
mod verdict;
mod wait;
mod xml;

pub use crate::util::{SECRET_WORDS, sounds_secret};
pub use decode::{Decoded, StreamDecoder, whole as decode_whole};
pub use evidence::error_words;
pub use frames::exception as exception_frame;
pub use json::Outline;
pub use marker::marked;
pub use opening::{JsonStart, is_padded_json, json_start, take_keep_alives};
pub use records::{Expected, Likeness, has_marker, records, stand_in};
pub use request::RequestView;
pub use scanner::EventScanner;
pub use template::TemplateValues;
pub use usage::{TokenKind, Usage, UsageReader};
pub use verdict::{Judgement, ResponseView, Verdict, classify, fields, judge_whole, needs_body};
pub use wait::{Allowance, allowances};

/// How much of an answer's body is read to classify it, before decoding and after.
pub const MAX_BODY: usize = 1 << 20;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// How a stream's events are told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Server-sent events.
    Text,
    Binary,
}

/// `None` for an answer that is not a stream of events.
pub fn framing(route: &crate::policy::Route, headers: &http::HeaderMap) -> Option<Framing> {
    if is_event_stream(headers) {
        return Some(Framing::Text);
    }
    let binary = route.dialect.stream.as_ref()?.binary_type.as_ref()?;
    is_type(headers.get(http::header::CONTENT_TYPE)?.as_bytes(), binary).then_some(Framing::Binary)
}

fn is_event_stream(headers: &http::HeaderMap) -> bool {
    let content_type = headers.get(http::header::CONTENT_TYPE);
    content_type.is_some_and(|value| is_type(value.as_bytes(), "text/event-stream"))
}

fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}

/// Whether a content type begins with `prefix`, in any letter case.
fn is_type(content_type: &[u8], prefix: &str) -> bool {
    content_type
        .get(..prefix.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}
