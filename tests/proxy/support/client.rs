//! A plain client. It sends what it is given, on a connection of its own unless handed one.

use std::{io, net::SocketAddr};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use tokio::task::JoinHandle;

use super::*;

/// Awaiting a call sends it and reads the whole answer.
#[derive(Clone)]
pub struct Call {
    pub address: SocketAddr,
    /// Takes the place of the address, for a proxy inside the test.
    pub pipe: Option<Connect>,
    pub method: String,
    pub host: String,
    pub target: String,
    pub headers: Fields,
    pub body: Option<Bytes>,
    pub chunked: bool,
}

impl Call {
    pub fn new(address: SocketAddr, method: &str, target: &str) -> Self {
        let (method, host, target) = (method.into(), address.to_string(), target.into());
        let headers = Vec::new();
        Self { address, pipe: None, method, host, target, headers, body: None, chunked: false }
    }

    pub fn host(self, host: &str) -> Self {
        Self { host: host.into(), ..self }
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    pub fn bearer(self, key: &str) -> Self {
        self.header("authorization", format!("Bearer {key}"))
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: Some(body.into()), ..self }
    }

    pub fn json(self, value: Value) -> Self {
        self.header("content-type", "application/json").body(value.to_string())
    }

    pub fn form(self, fields: &[(&str, &str)]) -> Self {
        let body = serde_urlencoded::to_string(fields).unwrap();
        self.header("content-type", "application/x-www-form-urlencoded").body(body)
    }

    pub fn chunked(self) -> Self {
        Self { chunked: true, ..self }
    }

    /// Sends the call in the background.
    pub fn spawn(self) -> Pending {
        Pending(tokio::spawn(self.into_future()))
    }

    /// Sends the call, and reads no further than the answer's head.
    pub async fn open(self) -> Open {
        let mut wire = self.connect().await;
        self.write(&mut wire).await.expect("the request was cut off");
        let head = wire.answer_head(&self.method).await.expect("no answer came");
        Open { head, wire }
    }

    /// Sends the call on a connection that the test keeps.
    pub async fn on(self, wire: &mut Wire) -> io::Result<Answer> {
        self.write(wire).await?;
        wire.answer(&self.method).await
    }

    pub async fn connect(&self) -> Wire {
        match &self.pipe {
            Some(connect) => connect(),
            None => Wire::connect(self.address).await,
        }
    }

    pub fn head(&self) -> String {
        let mut headers = vec![("host".into(), self.host.clone())];
        headers.extend(self.headers.iter().cloned());
        if self.chunked {
            headers.push(("transfer-encoding".into(), "chunked".into()));
        } else if let Some(body) = &self.body {
            headers.push(("content-length".into(), body.len().to_string()));
        }
        encode_head(&format!("{} {} HTTP/1.1", self.method, self.target), &headers)
    }

    pub async fn write(&self, wire: &mut Wire) -> io::Result<()> {
        wire.write(self.head()).await?;
        let body = self.body.clone().unwrap_or_default();
        if !self.chunked {
            return wire.write(body).await;
        }
        for piece in body.chunks(48 * KIB) {
            wire.write(encode_chunk(piece)).await?;
        }
        wire.write(encode_chunk(b"")).await
    }
}

impl IntoFuture for Call {
    type Output = Answer;
    type IntoFuture = BoxFuture<'static, Answer>;

    fn into_future(self) -> Self::IntoFuture {
        let exchange = async {
            let mut wire = self.connect().await;
            self.on(&mut wire).await.expect("no whole answer came")
        };
        soon("an answer", exchange).boxed()
    }
}

/// The proxy's port, whether seawall is a process or runs inside the test.
pub trait Front {
    fn call(&self, method: &str, target: &str) -> Call;

    fn get(&self, target: &str) -> Call {
        self.call("GET", target)
    }

    fn post(&self, target: &str) -> Call {
        self.call("POST", target).body("")
    }
}

/// Sends the calls at once, and returns their answers in the same order.
pub async fn together(calls: impl IntoIterator<Item = Call>) -> Vec<Answer> {
    futures_util::future::join_all(calls.into_iter().map(Call::into_future)).await
}

impl Wire {
    pub async fn answer_head(&mut self, method: &str) -> io::Result<Answer> {
        soon("the head of an answer", self.answer_head_whenever(method)).await
    }

    /// For paused time, in which an answer may take hours.
    pub async fn late_answer(&mut self) -> Answer {
        let head = tokio::time::timeout(1000 * PATIENCE, self.answer_head_whenever("POST")).await;
        Answer { body: self.body().await.unwrap(), ..head.unwrap().unwrap() }
    }

    pub async fn answer_head_whenever(&mut self, method: &str) -> io::Result<Answer> {
        let (line, headers) = self.head().await?;
        let status = line.split(' ').nth(1).unwrap().parse().unwrap();
        self.framing = if method == "HEAD" || matches!(status, 100..200 | 204 | 304) {
            Framing::Length(0)
        } else {
            Framing::of(&headers).unwrap_or(Framing::UntilClose)
        };
        Ok(Answer { status, headers, body: Bytes::new(), trailers: HeaderMap::new() })
    }

    pub async fn answer(&mut self, method: &str) -> io::Result<Answer> {
        let head = self.answer_head(method).await?;
        let body = soon("the end of an answer", self.body()).await?;
        Ok(Answer { body, trailers: std::mem::take(&mut self.trailers), ..head })
    }
}

/// A call under way in the background. Await it for the answer.
pub struct Pending(JoinHandle<Answer>);

impl Pending {
    pub fn is_answered(&self) -> bool {
        self.0.is_finished()
    }

    pub async fn hang_up(self) {
        self.0.abort();
        let _ = self.0.await;
    }
}

impl IntoFuture for Pending {
    type Output = Answer;
    type IntoFuture = BoxFuture<'static, Answer>;

    fn into_future(self) -> Self::IntoFuture {
        self.0.map(Result::unwrap).boxed()
    }
}

/// An answer whose body is still to be read. Dropping it hangs up.
pub struct Open {
    pub head: Answer,
    pub wire: Wire,
}

impl Open {
    /// Waits until exactly this text has come.
    pub async fn expect(&mut self, text: &str) {
        let mut got = Vec::new();
        while got.len() < text.len() {
            let piece = soon(text, self.wire.piece()).await.expect("the body broke off");
            got.extend(piece.expect("the body ended"));
        }
        assert_eq!(String::from_utf8_lossy(&got), text);
    }

    /// The rest of the body, and whether it ended properly.
    pub async fn whatever_comes(mut self) -> (String, bool) {
        let mut text = String::new();
        loop {
            match soon("the end of an answer", self.wire.piece()).await {
                Ok(Some(piece)) => text += &String::from_utf8_lossy(&piece),
                end => return (text, end.is_ok()),
            }
        }
    }

    /// The rest of the body, or an error if it breaks off.
    pub async fn rest(mut self) -> io::Result<String> {
        let body = soon("the end of an answer", self.wire.body()).await?;
        Ok(String::from_utf8_lossy(&body).into_owned())
    }
}

#[derive(Clone, Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        only(&self.headers, name)
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn class(&self) -> &str {
        self.header("seawall-class").unwrap_or_else(|| panic!("no class: {self:?}"))
    }

    pub fn attempts(&self) -> u32 {
        self.header("seawall-attempts").unwrap().parse().unwrap()
    }

    pub fn source(&self) -> Option<&str> {
        self.header("seawall-source")
    }

    pub fn retry_after(&self) -> u64 {
        self.header("retry-after").expect("no Retry-After").parse().unwrap()
    }

    pub fn is_outcome_unknown(&self) -> bool {
        self.header("seawall-outcome") == Some("unknown")
    }

    /// Asserts that this is one of seawall's own errors.
    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str) {
        assert_eq!((self.status, self.source()), (status, Some("proxy")), "{self:?}");
        assert_eq!(self.json()["error"]["code"], code, "{self:?}");
    }
}
