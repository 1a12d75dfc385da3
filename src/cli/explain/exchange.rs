//! Saved exchanges: JSON lines, or the output of `curl -i`.

use std::{borrow::Cow, str::FromStr};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
    uri::PathAndQuery,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::policy::{Canned, ExampleRequest};

const MAX_HEADERS: usize = 1000;

pub struct Exchange {
    pub request: Option<RequestLine>,
    pub response: Canned,
}

/// All of a request that has a bearing on the verdict.
#[derive(Clone, Debug, PartialEq)]
pub struct RequestLine {
    method: Method,
    path: PathAndQuery,
}

/// A write, so that a resend is never called safe on a guess.
impl Default for RequestLine {
    fn default() -> Self {
        Self { method: Method::POST, path: PathAndQuery::from_static("/") }
    }
}

impl FromStr for RequestLine {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let parse = || {
            let (method, target) = text.trim().split_once(' ')?;
            let path = target.trim().parse::<Uri>().ok()?.into_parts().path_and_query?;
            Some(Self { method: method.to_ascii_uppercase().parse().ok()?, path })
        };
        parse().context("expected a method and a path, such as \"POST /v1/charges\"")
    }
}

impl RequestLine {
    pub fn into_request(self) -> ExampleRequest {
        let Self { method, path } = self;
        ExampleRequest { method, path, headers: HeaderMap::new(), body: Bytes::new() }
    }
}

pub fn parse(bytes: &[u8]) -> anyhow::Result<Vec<Exchange>> {
    // Without a byte order mark the bytes stay as they are, since a body may be compressed.
    let text = encoding_rs::Encoding::for_bom(bytes).map(|(encoding, _)| encoding.decode(bytes).0);
    let bytes = text.as_deref().map_or(bytes, str::as_bytes).trim_ascii_start();
    if bytes.starts_with(b"HTTP/") {
        Ok(vec![Exchange { request: None, response: last_answer(bytes)? }])
    } else if bytes.starts_with(b"{") {
        let cases = serde_json::Deserializer::from_slice(bytes).into_iter::<Case>();
        let exchanges = cases.enumerate().map(|(index, case)| {
            let case =
                case.context("expected JSON with a `response`, or the output of `curl -i`")?;
            case.into_exchange().with_context(|| format!("exchange {}", index + 1))
        });
        exchanges.collect()
    } else {
        bail!("expected the output of `curl -si`, which begins with HTTP/, or JSON lines")
    }
}

/// curl also prints the heads of `100 Continue`, of a proxy's tunnel and of redirects.
fn last_answer(bytes: &[u8]) -> anyhow::Result<Canned> {
    // A head that was pasted alone may lack its closing blank line.
    let has_end = |end: &[u8]| memchr::memmem::find(bytes, end).is_some();
    let bytes: Cow<[u8]> = if has_end(b"\n\n") || has_end(b"\n\r\n") {
        bytes.into()
    } else {
        [bytes.trim_ascii_end(), b"\n\n"].concat().into()
    };
    let (mut status, mut headers, mut body) = head(&bytes)?;
    while body.starts_with(b"HTTP/")
        && let Ok(next) = head(body)
    {
        (status, headers, body) = next;
    }
    ensure!(status != StatusCode::CONTINUE, "no final answer follows the 100 Continue");
    Ok(answer(status, headers, body.to_vec()))
}

fn head(bytes: &[u8]) -> anyhow::Result<(StatusCode, HeaderMap, &[u8])> {
    // httparse takes no `HTTP/2` in a status line.
    let (line, rest) = bytes.split_at(memchr::memchr(b'\n', bytes).map_or(0, |end| end + 1));
    let status = line.split(u8::is_ascii_whitespace).nth(1).unwrap_or_default();
    let status = StatusCode::from_bytes(status).ok().context("the first line has no status")?;
    let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let parsed = httparse::parse_headers(rest, &mut slots)
        .context("cannot read the headers; a blank line must come before the body")?;
    let httparse::Status::Complete((length, fields)) = parsed else {
        bail!("no blank line ends the headers");
    };
    let mut headers = HeaderMap::new();
    for field in fields {
        headers.try_append(field.name.parse::<HeaderName>()?, field.value.try_into()?)?;
    }
    Ok((status, headers, &rest[length..]))
}

fn answer(status: StatusCode, mut headers: HeaderMap, body: Vec<u8>) -> Canned {
    // `curl --compressed` decodes the body and leaves the header.
    if str::from_utf8(&body).is_ok() {
        headers.remove(CONTENT_ENCODING);
    }
    Canned { status, headers, body: body.into() }
}

#[derive(Deserialize)]
struct Case {
    request: Option<CaseRequest>,
    response: CaseResponse,
}

#[derive(Deserialize)]
struct CaseRequest {
    method: String,
    path: String,
}

#[derive(Deserialize)]
struct CaseResponse {
    status: Value,
    headers: Option<Map<String, Value>>,
    /// Text, or the JSON itself.
    body: Option<Value>,
}

fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

impl Case {
    fn into_exchange(self) -> anyhow::Result<Exchange> {
        let CaseResponse { status, headers: written, body } = self.response;
        let mut headers = HeaderMap::new();
        for (name, value) in written.unwrap_or_default() {
            let name: HeaderName = name.parse()?;
            let values = if let Value::Array(values) = value { values } else { vec![value] };
            for value in values {
                headers.try_append(&name, text_of(value).try_into()?)?;
            }
        }
        if body.as_ref().is_some_and(|body| !body.is_string()) {
            headers
                .try_entry(CONTENT_TYPE)?
                .or_insert(HeaderValue::from_static("application/json"));
        }
        let request = self.request.map(|r| format!("{} {}", r.method, r.path).parse());
        let body = body.map(text_of).unwrap_or_default();
        Ok(Exchange {
            request: request.transpose()?,
            response: answer(text_of(status).parse()?, headers, body.into()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only(bytes: impl AsRef<[u8]>) -> Canned {
        let mut exchanges = parse(bytes.as_ref()).unwrap();
        assert_eq!(exchanges.len(), 1);
        exchanges.remove(0).response
    }

    #[test]
    fn curl_output_reads_the_same_in_every_form() {
        let plain = "HTTP/1.1 429 Too Many Requests\r\nRetry-After: 2\r\n\r\n{}";
        let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let forms: [Vec<u8>; 7] = [
            plain.into(),
            plain.replace('\r', "").into(),
            "HTTP/2 429 \r\nretry-after: 2\r\n\r\n{}".into(),
            "HTTP/2 429\r\nretry-after: 2\r\ncontent-encoding: gzip\r\n\r\n{}".into(),
            format!("HTTP/1.1 100 Continue\r\n\r\n{plain}").into(),
            format!("\nHTTP/1.1 200 Connection established\r\nvia: p\r\n\r\n{plain}").into(),
            utf16,
        ];
        for form in forms {
            let answer = only(form);
            assert_eq!((answer.status.as_u16(), &*answer.body), (429, &b"{}"[..]));
            assert_eq!(format!("{:?}", answer.headers), r#"{"retry-after": "2"}"#);
        }
    }

    #[test]
    fn a_head_alone_is_an_answer() {
        assert_eq!(only("HTTP/2 503").status, 503);
        assert_eq!(only("HTTP/2 503\nretry-after: 1\n").headers["retry-after"], "1");
    }

    #[test]
    fn a_compressed_body_keeps_its_bytes_and_its_header() {
        let answer = only(b"HTTP/2 500\ncontent-encoding: gzip\n\n\x1f\x8b\x08\n");
        assert_eq!(answer.headers["content-encoding"], "gzip");
        assert_eq!(&*answer.body, b"\x1f\x8b\x08\n");
    }

    #[test]
    fn json_takes_numbers_as_headers_and_json_as_a_body() {
        let answer =
            only(r#"{"response":{"status":429,"headers":{"Retry-After":2},"body":{"a":1}}}"#);
        assert_eq!(answer.headers["retry-after"], "2");
        assert_eq!(&*answer.body, br#"{"a":1}"#);
    }

    #[test]
    fn what_is_not_an_exchange_is_refused_with_the_cause() {
        for (input, cause) in [
            ("", "curl -si"),
            (r#"{"error":"a body alone"}"#, "`response`"),
            ("HTTP/1.1 100 Continue\r\n\r\n", "no final answer"),
            ("HTTP/1.1 OK\n\n", "no status"),
            ("HTTP/2 500\n{\"error\": 1}", "blank line"),
        ] {
            let error = format!("{:#}", parse(input.as_bytes()).err().unwrap());
            assert!(error.contains(cause), "{input}: {error}");
        }
    }
}
