//! What a scripted upstream does with a request, such as `events().then(chunk("…")).then(reset())`.

use std::time::Duration;

use bytes::Bytes;

pub type Fields = Vec<(String, String)>;

#[derive(Clone)]
pub enum Step {
    /// With no body, chunks follow.
    Head {
        status: u16,
        headers: Fields,
        body: Option<Bytes>,
    },
    Chunk(Bytes),
    End {
        trailers: Fields,
    },
    Raw(Bytes),
    Wait(Duration),
    Hold,
    Echo,
    Close,
    Reset,
}

#[derive(Clone)]
pub struct Reply(pub Vec<Step>);

impl Reply {
    pub fn then(mut self, next: Reply) -> Self {
        self.0.extend(next.0);
        self
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        match &mut self.0[0] {
            Step::Head { headers: fields, .. } | Step::End { trailers: fields } => {
                fields.push((name.into(), value.to_string()));
            }
            _ => panic!("this reply starts with no head"),
        }
        self
    }

    pub fn body(mut self, bytes: impl Into<Bytes>) -> Self {
        let Step::Head { body, .. } = &mut self.0[0] else { panic!("this reply has no head") };
        *body = Some(bytes.into());
        self
    }

    pub fn json(self, value: serde_json::Value) -> Self {
        self.header("content-type", "application/json").body(value.to_string())
    }
}

/// A whole answer, so far with an empty body.
pub fn status(status: u16) -> Reply {
    chunked(status).body("")
}

pub fn ok(body: impl Into<Bytes>) -> Reply {
    status(200).body(body)
}

/// The head of an answer whose body follows by [`chunk`] and [`end`].
pub fn chunked(status: u16) -> Reply {
    Reply(vec![Step::Head { status, headers: Vec::new(), body: None }])
}

/// The head of an event stream.
pub fn events() -> Reply {
    chunked(200).header("content-type", "text/event-stream")
}

pub fn chunk(data: impl Into<Bytes>) -> Reply {
    Reply(vec![Step::Chunk(data.into())])
}

/// The proper end of a chunked body. Its headers are trailers.
pub fn end() -> Reply {
    Reply(vec![Step::End { trailers: Vec::new() }])
}

/// Bytes as they are. HTTP/1.1 only.
pub fn raw(bytes: impl Into<Bytes>) -> Reply {
    Reply(vec![Step::Raw(bytes.into())])
}

pub fn wait(time: Duration) -> Reply {
    Reply(vec![Step::Wait(time)])
}

/// Hangs, unless the test takes over through `Upstream::held`.
pub fn hold() -> Reply {
    Reply(vec![Step::Hold])
}

/// Sends back every byte, as after an upgrade. HTTP/1.1 only.
pub fn echo() -> Reply {
    Reply(vec![Step::Echo])
}

/// Closes the connection. In HTTP/2, refuses the stream.
pub fn close() -> Reply {
    Reply(vec![Step::Close])
}

/// Resets the connection, or in HTTP/2 the stream.
pub fn reset() -> Reply {
    Reply(vec![Step::Reset])
}
