//! seawall's own last event of a stream that failed, in the form of the stream's API.

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::{Code, error};
use crate::{
    classify::{self, Framing, ResponseView},
    policy::Route,
};

const CUT: &str =
    "The provider's stream broke off, so the answer is incomplete. Make the call again.";
const NOT_A_STREAM: &str = "The call ended without the stream that it began with. Make it again.";

/// The one form on which the SDKs of chat completions and of messages all raise a typed error.
static USUAL: LazyLock<Value> = LazyLock::new(|| {
    let error = json!({ "type": "{type}", "code": "{code}", "message": "{message}", "correlationId": "{id}" });
    json!({ "type": "error", "error": error })
});

struct StreamError<'a> {
    status: StatusCode,
    kind: Option<&'a str>,
    code: &'a str,
    message: &'a str,
    /// How many events the caller has had.
    sequence: u64,
}

pub fn of_cut(route: &Route, framing: Framing, id: &HeaderValue, sequence: u64) -> Bytes {
    let (status, code) = (Code::StreamCut.status(), Code::StreamCut.into());
    StreamError { status, kind: None, code, message: CUT, sequence }.event(route, framing, id)
}

/// What an answer, the provider's or seawall's, would have told a caller that had no head yet.
pub fn of_answer(
    route: &Route,
    framing: Framing,
    id: &HeaderValue,
    answer: &ResponseView,
) -> Bytes {
    let words = classify::error_words(route, answer);
    let (status, unexplained) = match answer.status {
        status if status.as_u16() < 400 => (Code::UpstreamFailed.status(), NOT_A_STREAM.to_owned()),
        status => (status, format!("The provider answered {}.", status.as_u16())),
    };
    let error = StreamError {
        status,
        kind: words.kind.as_deref(),
        code: words.code.as_deref().unwrap_or(Code::UpstreamFailed.into()),
        message: words.message.as_deref().unwrap_or(&unexplained),
        sequence: 0,
    };
    error.event(route, framing, id)
}

impl StreamError<'_> {
    fn event(&self, route: &Route, framing: Framing, id: &HeaderValue) -> Bytes {
        let template = route.dialect.stream.as_ref().and_then(|stream| stream.own_error.as_ref());
        let values = [
            ("{status}", self.status.as_u16().into()),
            ("{sequence}", self.sequence.into()),
            ("{type}", self.kind.unwrap_or(error::kind_of(self.status)).into()),
            ("{code}", self.code.into()),
            ("{id}", id.to_str().unwrap_or_default().into()),
            ("{message}", self.message.into()),
        ];
        let data = error::fill(template.unwrap_or(&USUAL), &values);
        let name = data["type"].as_str().filter(|name| !name.contains(char::is_control));
        match (framing, name) {
            (Framing::Text, Some(name)) => format!("event: {name}\ndata: {data}\n\n").into(),
            (Framing::Text, None) => format!("data: {data}\n\n").into(),
            (Framing::Binary, name) => {
                classify::exception_frame(name.unwrap_or(self.code), data.to_string().as_bytes())
                    .into()
            }
        }
    }
}
