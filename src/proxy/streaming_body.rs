//! A body that is still arriving: timed, watched for errors, and never let end as if whole
//! when it is not.

mod clock;
mod opening;

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use clock::BodyClock;
use http::{HeaderMap, HeaderValue};
use http_body::{Body as _, Frame};
use opening::Opening;
use smallvec::SmallVec;
use tokio::time::{Instant, timeout_at};

use super::{
    Body, Call, LiveRoute,
    abort::Abort,
    admission::{BreakerPermit, Permit},
    error_event,
    repeats::WatchedWrite,
    report,
    usage::StreamedUsage,
};
use crate::{
    classify::{EventScanner, StreamDecoder, Verdict},
    policy::Class,
    telemetry::{Rescue, trace::Trace},
    upstream::{ResponseBody, SendError},
};

pub struct StreamingBody {
    route: Arc<LiveRoute>,
    id: HeaderValue,
    trace: Option<Arc<Trace>>,
    state: BodyState,
    /// Read ahead to classify the answer, and not yet passed on.
    held: Vec<u8>,
    /// Present under a head that went early, and so promised no encoding.
    decoder: Option<Box<StreamDecoder>>,
    events: Option<EventScanner>,
    /// Until the first content of a body that is watched for it.
    opening: Option<Box<Opening>>,
    clock: BodyClock,
    attempt: Option<OpenAttempt>,
    /// The slot of the pool that the call came through.
    pool_permit: Option<Permit>,
    /// The routes whose call is counted by how this body ends.
    counts_for: SmallVec<[Arc<LiveRoute>; 1]>,
    rescued: Option<(Arc<LiveRoute>, Rescue)>,
    copy: Option<Box<BodyCopy>>,
    usage: Option<Box<StreamedUsage>>,
    has_failed: bool,
}

enum BodyState {
    Open(ResponseBody),
    Ended {
        trailers: Option<HeaderMap>,
    },
    /// The connection ended properly, but before the answer did.
    Unfinished(SendError),
    Cut(SendError),
    Aborting(Abort),
}

/// An attempt whose head was a success. It holds its slot until the body ends.
pub(super) struct OpenAttempt {
    pub number: u32,
    pub breaker: BreakerPermit,
    pub watched: Option<Arc<WatchedWrite>>,
    pub _permit: Permit,
}

struct BodyCopy {
    bytes: Vec<u8>,
    limit: usize,
    when_whole: Box<dyn FnOnce(Bytes) + Send>,
}

impl StreamingBody {
    pub(super) fn new(call: &Call, source: ResponseBody, start: &[u8]) -> Box<Self> {
        Box::new(Self {
            route: Arc::clone(&call.route),
            id: call.id.clone(),
            trace: call.trace.clone(),
            state: BodyState::Open(source),
            held: start.to_vec(),
            decoder: None,
            events: None,
            opening: None,
            clock: BodyClock::new(&call.route.policy.timeout),
            attempt: None,
            pool_permit: None,
            counts_for: SmallVec::new(),
            rescued: None,
            copy: None,
            usage: None,
            has_failed: false,
        })
    }

    /// For a body that turned out to be nothing but trailers.
    pub(super) fn of_trailers(
        call: &Call,
        source: ResponseBody,
        trailers: Option<HeaderMap>,
    ) -> Box<Self> {
        let mut flow = Self::new(call, source, &[]);
        flow.state = BodyState::Ended { trailers };
        flow
    }

    /// Reads ahead until `enough` says so, the body ends or the time is up.
    pub async fn hold(&mut self, until: Instant, enough: impl Fn(&Self) -> bool) {
        let read = poll_fn(|cx| {
            while !enough(self)
                && let Some(piece) = ready!(self.poll_source(cx))
            {
                self.held.extend_from_slice(&piece);
            }
            Poll::Ready(())
        });
        let _ = timeout_at(until, read).await;
    }

    pub fn held(&self) -> &[u8] {
        &self.held
    }

    pub fn events(&self) -> Option<&EventScanner> {
        self.events.as_ref()
    }

    /// Whether the body, once read to its end, was cut or held an error.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// What reading ahead came to: the whole body, a failure, or more to come. A body that has broken
    /// off is a failure, unless the caller `is_shown` what there is of it.
    pub(super) fn into_body(
        mut self: Box<Self>,
        is_shown: impl Fn(&Self) -> bool,
    ) -> Result<Body, SendError> {
        match std::mem::replace(&mut self.state, BodyState::Ended { trailers: None }) {
            BodyState::Ended { trailers: None } if self.events.is_none() => {
                Ok(Body::Whole(std::mem::take(&mut self.held).into()))
            }
            BodyState::Cut(error) | BodyState::Unfinished(error) if !is_shown(&self) => Err(error),
            state => {
                self.state = state;
                Ok(Body::Streaming(self))
            }
        }
    }

    pub(super) fn watch(&mut self, attempt: OpenAttempt) {
        self.attempt = Some(attempt);
    }

    pub(super) fn keep(&mut self, pool_permit: Permit) {
        self.pool_permit = Some(pool_permit);
    }

    pub(super) fn count_for(&mut self, route: &Arc<LiveRoute>) {
        self.counts_for.push(Arc::clone(route));
    }

    pub(super) fn count_as_rescued(&mut self, route: &Arc<LiveRoute>, by: Rescue) {
        self.rescued = Some((Arc::clone(route), by));
    }

    pub(super) fn count_usage(&mut self, usage: StreamedUsage) {
        self.usage = Some(Box::new(usage));
    }

    /// Hands over a copy of the body if it ends well within `limit` bytes.
    pub fn copy_when_whole(
        &mut self,
        limit: usize,
        when_whole: impl FnOnce(Bytes) + Send + 'static,
    ) {
        let copy = BodyCopy { bytes: self.held.clone(), limit, when_whole: Box::new(when_whole) };
        self.copy = Some(Box::new(copy));
    }

    pub(super) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, SendError>>> {
        let data = |bytes: Bytes| Poll::Ready(Some(Ok(Frame::data(bytes))));
        if !self.held.is_empty() {
            return data(std::mem::take(&mut self.held).into());
        }
        while let Some(piece) = ready!(self.poll_source(cx)) {
            if !piece.is_empty() {
                return data(piece);
            }
        }
        if let BodyState::Aborting(abort) = &mut self.state {
            return abort.poll_frame(cx);
        }
        self.settle();
        // The caller's connection ends as the provider's did. Some clients raise only on an error
        // event, and others only on a broken connection.
        let abort = match std::mem::replace(&mut self.state, BodyState::Ended { trailers: None }) {
            BodyState::Ended { trailers } => {
                return Poll::Ready(trailers.map(|map| Ok(Frame::trailers(map))));
            }
            BodyState::Unfinished(error) => match self.error_event() {
                Some(event) => return data(event),
                None => Abort::after(None, error),
            },
            BodyState::Cut(error) => {
                let is_explained = self.events.as_ref().is_some_and(|it| it.failure().is_some());
                Abort::after(
                    if is_explained { Some(Bytes::new()) } else { self.error_event() },
                    error,
                )
            }
            BodyState::Open(_) | BodyState::Aborting(_) => return Poll::Ready(None),
        };
        self.state = BodyState::Aborting(abort);
        self.poll_frame(cx)
    }

    /// The next bytes that may be passed on, perhaps none, or `None` once the source is spent.
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let BodyState::Open(source) = &mut self.state else { return Poll::Ready(None) };
        if let Err(error) = self.clock.check() {
            return Poll::Ready(Some(self.end(Err(error))));
        }
        let frame = match Pin::new(&mut *source).poll_frame(cx) {
            Poll::Ready(frame) => frame,
            Poll::Pending => {
                let error = ready!(self.clock.poll_timeout(cx));
                return Poll::Ready(Some(self.end(Err(error))));
            }
        };
        self.clock.waiting_since = None;
        let is_last = source.is_end_stream();
        Poll::Ready(Some(match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(piece))) => self.take_in(piece, is_last),
            Some(Ok(Err(frame))) => self.end(Ok(frame.into_trailers().ok())),
            Some(Err(error)) => self.end(Err(error)),
            None => self.end(Ok(None)),
        }))
    }

    /// Gives as much as may be passed on, now that `piece` has come.
    fn take_in(&mut self, mut piece: Bytes, is_last: bool) -> Bytes {
        if let Some(decoder) = &mut self.decoder {
            let Some(plain) = decoder.push(&piece) else {
                return self.end(Err(lost("the body cannot be decoded")));
            };
            piece = plain;
        }
        if let Some(events) = &mut self.events {
            piece = events.push(piece);
        } else if let Some(usage) = &mut self.usage {
            usage.reader.push_body(&piece);
        }
        if self.opening.is_some() {
            self.look_for_content(&piece);
        }
        self.copy.take_if(|copy| copy.bytes.len() + piece.len() > copy.limit);
        if let Some(copy) = &mut self.copy {
            copy.bytes.extend_from_slice(&piece);
        }
        // hyper stops asking once it has a sized body's last byte.
        if is_last && self.events.is_none() {
            self.end(Ok(None));
        }
        piece
    }

    /// Gives any last bytes of an event stream.
    fn end(&mut self, ending: Result<Option<HeaderMap>, SendError>) -> Bytes {
        let mut rest = Bytes::new();
        self.state = match (ending, &mut self.events) {
            (Ok(trailers), Some(events)) => {
                let end = events.finish();
                rest = end.rest;
                match end.is_complete {
                    true => BodyState::Ended { trailers },
                    false => BodyState::Unfinished(lost("the stream ended unfinished")),
                }
            }
            (Ok(_), None) if self.opening.as_ref().is_some_and(|it| it.is_blank_json()) => {
                BodyState::Cut(lost("the answer held nothing but keep-alives"))
            }
            (Ok(trailers), None) => BodyState::Ended { trailers },
            (Err(_), Some(events)) if events.is_closed() => BodyState::Ended { trailers: None },
            (Err(error), _) => BodyState::Cut(error),
        };
        rest
    }

    fn error_event(&self) -> Option<Bytes> {
        let events = self.events.as_ref().filter(|events| events.can_append())?;
        Some(error_event::of_cut(&self.route.policy, events.framing(), &self.id, events.count()))
    }

    /// Reports how the body ended, once. A caller that left early leaves the head's success standing.
    fn settle(&mut self) {
        if let Some(usage) = self.usage.take() {
            usage.finish(self.events.as_mut().map(EventScanner::take_usage));
        }
        let cut = match &self.state {
            BodyState::Cut(error) | BodyState::Unfinished(error) => Some(error),
            _ => None,
        };
        let failure: Option<&Verdict> = self.events.as_ref().and_then(EventScanner::failure);
        let class = match (failure, cut) {
            (Some(verdict), _) => verdict.class,
            (None, Some(_)) => Class::Transient,
            (None, None) => Class::Success,
        };
        self.has_failed |= class != Class::Success;
        if let Some(OpenAttempt { number, mut breaker, watched, .. }) = self.attempt.take() {
            watched.inspect(|write| write.body_ended(cut.is_some(), self.clock.waiting_since));
            report::body_ended(&self.route, &self.id, self.trace.as_deref(), number, failure, cut);
            breaker.record(class, failure.and_then(|verdict| verdict.rule.as_deref()), false);
        }
        for route in self.counts_for.drain(..) {
            route.metrics.count_call(class);
        }
        if let (Class::Success, Some((route, by))) = (class, self.rescued.take()) {
            route.state.savings.count_rescued(by);
        }
        if let (BodyState::Ended { .. }, Some(copy)) = (&self.state, self.copy.take()) {
            (copy.when_whole)(copy.bytes.into_boxed_slice().into());
        }
    }
}

pub(super) fn lost(cause: &'static str) -> SendError {
    SendError::lost(&io::Error::other(cause))
}

impl Drop for StreamingBody {
    fn drop(&mut self) {
        self.settle();
    }
}
