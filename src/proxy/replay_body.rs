//! A request's body: kept for resending where the limits allow, else streamed through once.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::{Sleep, sleep, timeout};

use super::{Code, LiveRoute, ProxyError, Stop};
use crate::{
    guard::Reserved,
    policy::Limits,
    upstream::{Fault, RequestBody, SendError},
};

/// A refused request's body is read and dropped for this long at most.
const MAX_DRAIN: Duration = Duration::from_secs(10);

pub struct ReplayBody(Content);

enum Content {
    Kept { bytes: Bytes, _reservation: Option<Reservation> },
    Streamed { upload: Arc<Mutex<Upload>>, why: Stop },
}

/// The caller's side of a body.
struct Upload {
    /// What was read before it turned out not to fit.
    start: Option<(Bytes, Reservation)>,
    rest: Option<Incoming>,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
    /// A piece has gone to the provider.
    is_spent: bool,
    failed: bool,
}

struct Reservation {
    route: Arc<LiveRoute>,
    held: Reserved,
}

#[derive(Clone, Copy)]
pub(super) struct BodyLimits {
    replay: usize,
    slow_caller: Duration,
}

impl From<&Limits> for BodyLimits {
    fn from(&Limits { replay, slow_caller, .. }: &Limits) -> Self {
        Self { replay, slow_caller }
    }
}

impl From<Bytes> for ReplayBody {
    fn from(bytes: Bytes) -> Self {
        Self(Content::Kept { bytes, _reservation: None })
    }
}

impl ReplayBody {
    pub(super) async fn read(
        body: Incoming,
        route: &Arc<LiveRoute>,
        limits: BodyLimits,
    ) -> Result<Self, ProxyError> {
        if body.is_end_stream() {
            return Ok(Bytes::new().into());
        }
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let mut upload = Upload::new(body, limits.slow_caller);
        let mut reservation = Reservation { route: Arc::clone(route), held: Reserved::default() };
        let mut gathered = Vec::new();
        let why = loop {
            if let Err(why) = reservation.grow_to(announced.max(gathered.len()), limits.replay) {
                break why;
            }
            let bytes = match poll_fn(|cx| upload.poll_piece(cx)).await.transpose()? {
                // Most bodies come in one piece, which needs no copy.
                Some(whole) if gathered.is_empty() && whole.len() == announced => whole,
                Some(piece) => {
                    gathered.reserve_exact(announced.saturating_sub(gathered.len()));
                    gathered.extend_from_slice(&piece);
                    continue;
                }
                None => gathered.into(),
            };
            return Ok(Self(Content::Kept { bytes, _reservation: Some(reservation) }));
        };
        upload.start = Some((gathered.into(), reservation));
        Ok(Self(Content::Streamed { upload: Arc::new(Mutex::new(upload)), why }))
    }

    /// `None` for a body that streams through.
    pub fn bytes(&self) -> Option<&Bytes> {
        match &self.0 {
            Content::Kept { bytes, .. } => Some(bytes),
            Content::Streamed { .. } => None,
        }
    }

    /// Why the body was not kept, if it was not.
    pub fn why_streamed(&self) -> Option<Stop> {
        match &self.0 {
            Content::Kept { .. } => None,
            Content::Streamed { why, .. } => Some(*why),
        }
    }

    /// Why the body cannot be sent again, if it cannot.
    pub(super) fn why_spent(&self) -> Option<Stop> {
        match &self.0 {
            Content::Kept { .. } => None,
            Content::Streamed { upload, why } => upload.lock().is_spent.then_some(*why),
        }
    }

    /// Lays a send's failure on the caller if its upload broke off, or kept the provider waiting.
    pub(super) fn assign_blame(&self, error: SendError) -> SendError {
        let Content::Streamed { upload, .. } = &self.0 else { return error };
        let upload = upload.lock();
        if upload.failed || (error.fault == Fault::Timeout && upload.stalled.is_some()) {
            return SendError { fault: Fault::CallerFailed, ..error };
        }
        error
    }

    pub(super) fn body(&self) -> RequestBody {
        match &self.0 {
            Content::Kept { bytes, .. } => RequestBody::Whole(bytes.clone()),
            Content::Streamed { upload, .. } => {
                RequestBody::Streamed(Through(Arc::clone(upload)).boxed_unsync())
            }
        }
    }

    /// Without this, hyper would send a GET of unknown length with no body at all, and an empty
    /// POST with no length, which some servers refuse with 411.
    pub(super) fn frame(&self, method: &Method, headers: &mut HeaderMap) {
        let takes_body = || matches!(*method, Method::POST | Method::PUT | Method::PATCH);
        let (name, value) = match self.bytes() {
            None => (TRANSFER_ENCODING, "chunked"),
            Some(bytes) if bytes.is_empty() && takes_body() => (CONTENT_LENGTH, "0"),
            Some(_) => return,
        };
        if !headers.contains_key(CONTENT_LENGTH) {
            headers.insert(name, HeaderValue::from_static(value));
        }
    }

    /// Takes back what the provider has not read, so that it can be drained.
    pub(super) fn take_unread(&self) -> Option<Incoming> {
        match &self.0 {
            Content::Kept { .. } => None,
            Content::Streamed { upload, .. } => upload.lock().rest.take(),
        }
    }
}

/// An SDK that is still uploading does not read an answer: closing on it loses the answer.
pub(super) async fn drain(mut body: Incoming) {
    let _ = timeout(MAX_DRAIN, async { while let Some(Ok(_)) = body.frame().await {} }).await;
}

impl Upload {
    fn new(rest: Incoming, patience: Duration) -> Self {
        Self {
            start: None,
            rest: Some(rest),
            patience,
            stalled: None,
            is_spent: false,
            failed: false,
        }
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, ProxyError>>> {
        let broken = || Code::BadRequest.because("The request's body broke off or was malformed.");
        let Some(rest) = &mut self.rest else { return Poll::Ready(Some(Err(broken()))) };
        let Poll::Ready(frame) = Pin::new(rest).poll_frame(cx) else {
            let stalled = self.stalled.get_or_insert_with(|| Box::pin(sleep(self.patience)));
            ready!(stalled.as_mut().poll(cx));
            self.rest = None;
            let slow = "The request's body stalled for longer than limits.slow_caller.";
            return Poll::Ready(Some(Err(Code::SlowCaller.because(slow))));
        };
        self.stalled = None;
        Poll::Ready(match frame {
            Some(Ok(frame)) => frame.into_data().ok().map(Ok),
            Some(Err(_)) => Some(Err(broken())),
            None => None,
        })
    }
}

struct Through(Arc<Mutex<Upload>>);

impl Body for Through {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, io::Error>>> {
        let mut upload = self.0.lock();
        let piece = match upload.start.take() {
            Some((start, _)) => Some(Ok(start)),
            None => ready!(upload.poll_piece(cx)),
        };
        upload.is_spent = true;
        upload.failed = matches!(piece, Some(Err(_)));
        Poll::Ready(
            piece.map(|piece| piece.map(Frame::data).map_err(|e| io::Error::other(e.message))),
        )
    }

    fn is_end_stream(&self) -> bool {
        let upload = self.0.lock();
        upload.start.is_none() && upload.rest.as_ref().is_some_and(Incoming::is_end_stream)
    }
}

impl Reservation {
    fn grow_to(&mut self, bytes: usize, replay_limit: usize) -> Result<(), Stop> {
        if bytes > replay_limit {
            return Err(Stop::BodyTooLarge);
        }
        let more = bytes.saturating_sub(self.held.bytes());
        let LiveRoute { state, buffer_limits, .. } = &*self.route;
        if more > 0 && !state.buffer.try_reserve(&mut self.held, more, *buffer_limits) {
            return Err(Stop::BufferFull);
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.route.state.buffer.release(std::mem::take(&mut self.held));
    }
}
