//! Request and answer in, verdict out. Nothing here does I/O or reads a clock.
//!
//! What a provider means lives in its preset. This module only knows how to read: fields out of
//! JSON, XML and forms, times out of headers, events out of a stream. Whatever cannot be read is
//! absent, and then the status decides.

mod decode;
mod digest;
mod events;
mod evidence;
mod explain;
mod form;
mod json;
mod request;
mod tokens;
mod verdict;
mod wait;
mod xml;

pub use digest::Digest;
pub use events::{EventScanner, is_event_stream};
pub use explain::{Explanation, explain};
pub use request::RequestView;
pub use verdict::{Answer, Verdict, classify, needs_body, repeat_is_harmless};
pub use wait::{Allowance, Allowances, allowances};

/// How much of an answer's body is read to classify it, before decoding and after.
pub const MAX_BODY: usize = 1 << 20;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}

/// Whether the content type begins with `prefix`, in any letter case.
fn has_type(headers: &http::HeaderMap, prefix: &str) -> bool {
    let start = headers.get(http::header::CONTENT_TYPE).map(http::HeaderValue::as_bytes);
    start
        .and_then(|value| value.get(..prefix.len()))
        .is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

/// Stands in until the policy has routing of its own, whose methods then take precedence.
#[allow(dead_code)]
trait Unrouted {
    fn route_index(&self, _: &http::Method, _: &str) -> usize {
        0
    }

    fn path_part<'p>(&self, _: &str, _: &'p str) -> Option<&'p str> {
        None
    }
}

impl Unrouted for crate::policy::Upstream {}
impl Unrouted for crate::policy::Route {}
