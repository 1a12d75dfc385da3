//! A request's body: kept for resending where the limits allow, else streamed through once.
//!
//! A body is read whole before it is sent, unless its caller seems to wait for the provider's
//! first bytes. That one is sent as it comes, and copied meanwhile.

use std::{future::poll_fn, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{
    HeaderMap, HeaderValue, Method,
    header::{CONTENT_LENGTH, CONTENT_TYPE, TRAILER, TRANSFER_ENCODING},
};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use serde::de::IgnoredAny;
use tokio::time::timeout;

use super::{
    Call, ProxyError, Stop,
    upload::{Reservation, SharedUpload, Through, Upload},
};
use crate::{
    policy::{Handler, Limits},
    upstream::{Fault, RequestBody, SendError},
    util::Ticket,
};

/// A refused request's body is read and dropped for this long at most.
pub const MAX_DRAIN: Duration = Duration::from_secs(10);
/// A body of unknown length that pauses for this long may be one half of a two-way stream.
const PAUSE: Duration = Duration::from_millis(250);
/// JSON that pauses after more than this is taken for one document, without being parsed.
const MAX_OPENING_MESSAGE: usize = 64 << 10;

pub struct ReplayBody(Content);

enum Content {
    Kept { bytes: Bytes, trailers: Option<Box<HeaderMap>>, reservation: Option<Reservation> },
    Streamed(Arc<SharedUpload>),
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
        Self::new(bytes, None)
    }
}

impl ReplayBody {
    pub fn new(bytes: Bytes, trailers: Option<Box<HeaderMap>>) -> Self {
        let trailers = trailers.filter(|it| !it.is_empty());
        Self(Content::Kept { bytes, trailers, reservation: None })
    }

    pub(super) async fn read(
        body: Incoming,
        call: &Call,
        limits: BodyLimits,
    ) -> Result<Self, ProxyError> {
        if body.is_end_stream() {
            return Ok(Bytes::new().into());
        }
        let size = body.size_hint();
        let announced = usize::try_from(size.lower()).unwrap_or(usize::MAX);
        let reservation = Reservation::new(call, limits.replay);
        let mut upload = Upload::new(body, limits.slow_caller, reservation);
        let mut may_be_two_way =
            size.exact().is_none() && (call.is_observed() || !needs_whole_body(call));
        loop {
            let size = announced.max(upload.copy.len());
            upload.not_kept = upload.reservation.grow_to(size).err();
            if matches!(upload.not_kept, Some(Stop::BufferFull)) && !call.is_observed() {
                let must_be_kept = may_be_stored(call);
                if must_be_kept || call.route.policy.retry.attempts > 1 {
                    let room = upload.reservation.wait_to_grow(size, call, must_be_kept);
                    upload.not_kept = Box::pin(room).await.err();
                }
            }
            if upload.not_kept.is_some() {
                break;
            }
            let next = poll_fn(|cx| upload.poll_piece(cx));
            let next = if may_be_two_way { timeout(PAUSE, next).await } else { Ok(next.await) };
            let Ok(piece) = next else {
                may_be_two_way = !is_one_document(&call.headers, &upload.copy);
                if may_be_two_way { break } else { continue }
            };
            let bytes = match piece.transpose()? {
                // Most bodies come in one piece, which needs no copy.
                Some(whole)
                    if upload.copy.is_empty() && upload.has_ended() && whole.len() == announced =>
                {
                    whole
                }
                Some(piece) => {
                    upload.copy.reserve_exact(announced.saturating_sub(upload.copy.len()));
                    upload.copy.extend_from_slice(&piece);
                    continue;
                }
                None => upload.copy.into(),
            };
            let (trailers, reservation) = (upload.trailers, Some(upload.reservation));
            return Ok(Self(Content::Kept { bytes, trailers, reservation }));
        }
        let shared = SharedUpload { upload: upload.into(), whole: Default::default() };
        Ok(Self(Content::Streamed(Arc::new(shared))))
    }

    /// `None` for a body that streams through, unless it has ended and was kept.
    pub fn bytes(&self) -> Option<&Bytes> {
        match &self.0 {
            Content::Kept { bytes, .. } => Some(bytes),
            Content::Streamed(shared) => shared.whole.get(),
        }
    }

    /// The same body, for a second call. It stays counted against the first.
    pub(super) fn share(&self) -> Self {
        Self(match &self.0 {
            Content::Kept { bytes, trailers, reservation } => Content::Kept {
                bytes: bytes.clone(),
                trailers: trailers.clone(),
                reservation: reservation.as_ref().and_then(Reservation::share),
            },
            Content::Streamed(shared) => Content::Streamed(Arc::clone(shared)),
        })
    }

    /// For as long as its call waits to be sent, or sent again.
    pub(super) fn count_as_held_up(&self, call: &Call) -> Option<Ticket> {
        match &self.0 {
            Content::Kept { reservation, .. } => reservation.as_ref()?.count_as_held_up(call),
            Content::Streamed(_) => None,
        }
    }

    /// Why the body was not kept, if it was not.
    pub fn why_streamed(&self) -> Option<Stop> {
        self.with_upload(|upload| upload.not_kept)
    }

    /// Why the body cannot be sent again, if it cannot.
    pub(super) fn why_spent(&self) -> Option<Stop> {
        self.with_upload(|upload| upload.not_kept.filter(|_| upload.is_spent))
    }

    /// Lays a send's failure on the caller if its upload broke off, or kept the provider waiting.
    pub(super) fn assign_blame(&self, error: SendError) -> SendError {
        let timed_out = error.fault == Fault::Timeout;
        let fault = self.with_upload(|upload| {
            (upload.failed || timed_out && upload.is_idle).then_some(Fault::CallerFailed)
        });
        SendError { fault: fault.unwrap_or(error.fault), ..error }
    }

    /// For when a good answer has begun. If the caller has more to send, it may now take its time.
    /// Says whether it has: it may then be waiting for the answer's first bytes.
    pub(super) fn answer_began(&self) -> bool {
        let is_waiting = self.with_upload(|upload| {
            upload.patience = None;
            Some(upload.is_idle)
        });
        is_waiting == Some(true)
    }

    pub fn trailers(&self) -> Option<Box<HeaderMap>> {
        match &self.0 {
            Content::Kept { trailers, .. } => trailers.clone(),
            Content::Streamed(shared) => shared.upload.lock().trailers.clone(),
        }
    }

    pub(super) fn body(&self) -> RequestBody {
        if let (Content::Streamed(shared), None) = (&self.0, self.bytes()) {
            return RequestBody::Streamed(Through::new(Arc::clone(shared)).boxed_unsync());
        }
        let bytes = self.bytes().cloned().unwrap_or_default();
        let Some(trailers) = self.trailers() else { return RequestBody::Whole(bytes) };
        let frames = [Frame::data(bytes), Frame::trailers(*trailers)].map(Ok);
        RequestBody::Streamed(StreamBody::new(stream::iter(frames)).boxed_unsync())
    }

    /// Without this, hyper would send a GET of unknown length with no body at all, and an empty
    /// POST with no length, which some servers refuse with 411.
    pub(super) fn frame(&self, method: &Method, headers: &mut HeaderMap) {
        // In HTTP/1.1, trailers follow only chunks, and hyper sends only those that were announced.
        if let Some(trailers) = self.trailers() {
            headers.remove(CONTENT_LENGTH);
            headers.remove(TRAILER);
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            headers.extend(trailers.keys().map(|name| (TRAILER, name.clone().into())));
            return;
        }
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

    /// Takes back what the provider has not read, to be drained before the caller is answered. The
    /// caller of a two-way stream waits for the answer first, so its body is drained meanwhile.
    pub(super) fn take_unread(&self) -> Option<Incoming> {
        let (rest, is_two_way) =
            self.with_upload(|upload| Some((upload.rest.take()?, upload.not_kept.is_none())))?;
        if is_two_way {
            tokio::spawn(drain(rest));
            return None;
        }
        Some(rest)
    }

    fn with_upload<T>(&self, read: impl FnOnce(&mut Upload) -> Option<T>) -> Option<T> {
        match &self.0 {
            Content::Kept { .. } => None,
            Content::Streamed(shared) => read(&mut shared.upload.lock()),
        }
    }
}

/// Whether the body says what the call does, or may have to be stored before it is sent.
fn needs_whole_body(call: &Call) -> bool {
    call.route.policy.has_conditional_effect() || may_be_stored(call)
}

fn may_be_stored(call: &Call) -> bool {
    let route = &call.route.policy;
    let keys = route.idempotency.as_ref().filter(|keys| keys.handled_by == Handler::Seawall);
    route.dedupe.is_some()
        || keys.is_some_and(|keys| call.headers.contains_key(&keys.header))
        || (route.queue.is_some() && call.headers.contains_key("prefer"))
}

/// No provider answers part of a form or of a JSON value, and selectors need the whole of it.
fn is_one_document(headers: &HeaderMap, so_far: &[u8]) -> bool {
    let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let kind = kind.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    let has_whole_value = || {
        let mut values = serde_json::Deserializer::from_slice(so_far).into_iter::<IgnoredAny>();
        so_far.len() <= MAX_OPENING_MESSAGE && matches!(values.next(), Some(Ok(_)))
    };
    match &*kind {
        "application/json" => !has_whole_value(),
        kind => matches!(kind, "application/x-www-form-urlencoded" | "multipart/form-data"),
    }
}

/// An SDK that is still uploading does not read an answer: closing on it loses the answer.
pub(super) async fn drain(mut body: Incoming) {
    let _ = timeout(MAX_DRAIN, async { while let Some(Ok(_)) = body.frame().await {} }).await;
}
