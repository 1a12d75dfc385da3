//! Refusals of an HTTP/1 head that never became a request, written straight to the socket.

use std::io::ErrorKind;

use http::{HeaderMap, Response};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};

use crate::{
    proxy::{Body, Code, MAX_DRAIN, ProxyError, response},
    upstream::MAX_HEADERS,
};

/// What follows the status line in hyper's own refusal, but for the date.
const BARE_FIELDS: &str = "connection: close\r\ncontent-length: 0\r\ndate: ";
const DATE_AND_END: usize = "Thu, 01 Jan 1970 00:00:00 GMT\r\n\r\n".len();

pub fn of_slow_head() -> Vec<u8> {
    of(Code::SlowCaller.because("The request's head took longer than limits.slow_caller."))
}

/// hyper answers a head that it cannot parse with a bare status, and has no hook for that. If
/// `written` is such an answer, gives one that names the cause.
pub fn in_place_of(written: &[u8]) -> Option<Vec<u8>> {
    let status = written.strip_prefix(b"HTTP/1.1 4")?;
    let (status, fields) = status.split_at(memchr::memchr(b'\n', status)? + 1);
    if fields.strip_prefix(BARE_FIELDS.as_bytes())?.len() != DATE_AND_END {
        return None;
    }
    Some(of(match status {
        [b'0', b'0', ..] => Code::BadRequest.because(
            "The request's head is malformed: check its header names and its framing, and \
             percent-encode any space, \", < or > in its path and query.",
        ),
        _ => Code::HeadTooLarge.because(format!(
            "The request's head is over limits.head, or has over {MAX_HEADERS} headers."
        )),
    }))
}

/// Closing on a caller that is still sending would lose the answer.
pub async fn write_and_drain(stream: &mut TcpStream, answer: Vec<u8>) {
    let finish = async {
        stream.write_all(&answer).await?;
        drop(answer);
        loop {
            stream.readable().await?;
            let read = stream.try_read(&mut [0; 16 << 10]);
            match read {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                _ => tokio::task::coop::consume_budget().await,
            }
        }
    };
    let _ = timeout(MAX_DRAIN, finish).await;
}

fn of(refusal: ProxyError) -> Vec<u8> {
    encode(&response::error_response(None, &mut HeaderMap::new(), refusal))
}

pub fn encode(response: &Response<Body>) -> Vec<u8> {
    let body = response.body().in_hand();
    let mut head = format!("HTTP/1.1 {}\r\n", response.status());
    for (name, value) in response.headers() {
        head += &format!("{name}: {}\r\n", value.to_str().unwrap_or_default());
    }
    head += &format!("connection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}
