//! An HTTP/1.1 connection, driven by the call that is using it.
//!
//! It has no task of its own: that saves two hand-offs a call, and dropping the call closes it.

use std::{
    pin::Pin,
    sync::Weak,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1},
};
use hyper_util::rt::TokioIo;
use tokio::time::Instant;

use super::{
    Io, RequestBody, ResponseBody, SendError,
    pool::{Pool, SendFailure},
};

/// Bounds what a body that streams through holds in memory, in each direction.
const BUFFER: usize = 128 << 10;
/// In one head, or in trailers. Above hyper's own 100, each head costs two unfilled allocations.
pub const MAX_HEADERS: usize = 500;
/// Below the 60 s after which common load balancers close an idle connection.
const MAX_IDLE: Duration = Duration::from_secs(50);

pub(super) struct Http1 {
    sender: http1::SendRequest<RequestBody>,
    /// `None` once the connection has ended.
    io: Option<BoxFuture<'static, hyper::Result<()>>>,
    pool: Weak<Pool>,
    pub opened: Instant,
    pub idle_since: Instant,
    /// Half of the server's stated keep-alive timeout, for a safe margin.
    pub idle_limit: Duration,
}

type Answered = Result<Response<Incoming>, TrySendError<Request<RequestBody>>>;

pin_project_lite::pin_project! {
    pub struct Sending<F> {
        #[pin]
        answer: F,
        connection: Option<Box<Http1>>,
    }
}

impl<F: Future<Output = Answered>> Future for Sending<F> {
    type Output = Result<Response<ResponseBody>, SendFailure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let Some(mut connection) = this.connection.take() else { return Poll::Pending };
        let Poll::Ready(answered) = connection.drive(cx, |cx| this.answer.as_mut().poll(cx)) else {
            *this.connection = Some(connection);
            return Poll::Pending;
        };
        let response = answered?;
        if connection.idle_since == connection.opened {
            connection.idle_limit = idle_limit(response.headers()).unwrap_or(MAX_IDLE);
        }
        Poll::Ready(Ok(response.map(|incoming| ResponseBody::over_http1(incoming, connection))))
    }
}

impl Http1 {
    pub async fn handshake(io: Box<dyn Io>, pool: Weak<Pool>) -> hyper::Result<Box<Self>> {
        let mut builder = http1::Builder::new();
        // A proxy must repair these two faults and forward the response (RFC 9112, sections 5.1 and
        // 5.2).
        builder
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_buf_size(BUFFER);
        let (sender, connection) = builder.handshake(TokioIo::new(io)).await?;
        let now = Instant::now();
        Ok(Box::new(Self {
            sender,
            io: Some(Box::pin(connection.with_upgrades())),
            pool,
            opened: now,
            idle_since: now,
            idle_limit: MAX_IDLE,
        }))
    }

    /// Not an `async fn`, whose future would carry the whole request for as long as it waits.
    pub fn send(
        mut self: Box<Self>,
        request: Request<RequestBody>,
    ) -> Sending<impl Future<Output = Answered> + use<>> {
        Sending { answer: self.sender.try_send_request(request), connection: Some(self) }
    }

    /// Polls something that only this connection's I/O can make ready.
    pub fn drive<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        poll_io(&mut self.io, cx);
        poll(cx)
    }

    /// Polls the idle connection once, to notice if the server has closed it.
    pub fn is_usable(&mut self) -> bool {
        poll_io(&mut self.io, &mut Context::from_waker(Waker::noop()));
        self.io.is_some() && self.sender.is_ready()
    }

    pub fn return_to_pool(mut self: Box<Self>) {
        if let Some(pool) = self.pool.upgrade()
            && (self.sender.is_ready() || self.is_usable())
        {
            self.idle_since = Instant::now();
            pool.keep(self);
        }
    }
}

impl From<TrySendError<Request<RequestBody>>> for SendFailure {
    fn from(error: TrySendError<Request<RequestBody>>) -> Self {
        match error.message() {
            Some(_) => Self::Closed,
            None => Self::Failed(SendError::of_request(error.error())),
        }
    }
}

/// An error here reaches the request or its body too, which is where it is reported.
fn poll_io(io: &mut Option<BoxFuture<'static, hyper::Result<()>>>, cx: &mut Context<'_>) {
    io.take_if(|io| Pin::new(io).poll(cx).is_ready());
}

/// Reads `Keep-Alive: timeout=5, max=100`.
fn idle_limit(headers: &HeaderMap) -> Option<Duration> {
    let mut parameters = headers.get("keep-alive")?.to_str().ok()?.split(',');
    let seconds = parameters.find_map(|p| p.trim().strip_prefix("timeout=")?.parse().ok())?;
    Some(MAX_IDLE.min(Duration::from_secs(seconds) / 2))
}
