//! Refusals of an HTTP/1 head that never became a request, written straight to the socket.

use http::HeaderMap;

use crate::{
    proxy::{Code, ProxyError, response},
    upstream::MAX_HEADERS,
};

/// What follows the status line in hyper's own refusal, but for the date.
const BARE_FIELDS: &str = "connection: close\r\ncontent-length: 0\r\ndate: ";
const DATE_AND_END: usize = "Thu, 01 Jan 1970 00:00:00 GMT\r\n\r\n".len();

pub fn of_slow_head() -> Vec<u8> {
    encode(Code::SlowCaller.because("The request's head took longer than limits.slow_caller."))
}

/// hyper answers a head that it cannot parse with a bare status, and has no hook for that. If
/// `written` is such an answer, gives one that names the cause.
pub fn in_place_of(written: &[u8]) -> Option<Vec<u8>> {
    let status = written.strip_prefix(b"HTTP/1.1 4")?;
    let (status, fields) = status.split_at(memchr::memchr(b'\n', status)? + 1);
    if fields.strip_prefix(BARE_FIELDS.as_bytes())?.len() != DATE_AND_END {
        return None;
    }
    Some(encode(match status {
        [b'0', b'0', ..] => Code::BadRequest.because(
            "The request's head is malformed: check its header names and its framing, and \
             percent-encode any space, \", < or > in its path and query.",
        ),
        _ => Code::HeadTooLarge.because(format!(
            "The request's head is over limits.head, or has over {MAX_HEADERS} headers."
        )),
    }))
}

fn encode(refusal: ProxyError) -> Vec<u8> {
    let response = response::error_response(None, &mut HeaderMap::new(), refusal);
    let body = response.body().in_hand();
    let mut head = format!("HTTP/1.1 {}\r\n", response.status());
    for (name, value) in response.headers() {
        head += &format!("{name}: {}\r\n", value.to_str().unwrap_or_default());
    }
    head += &format!("connection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}
