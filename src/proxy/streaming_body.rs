//! A body that is still arriving: timed, watched for errors, and never let end as if whole
//! when it is not.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use http_body::{Body as _, Frame};
use smallvec::SmallVec;
use tokio::time::{Instant, Sleep, sleep_until, timeout_at};

use super::{
    Body, Call, Code, LiveRoute,
    admission::{BreakerPermit, Permit},
    repeats::WatchedWrite,
    report,
};
use crate::{
    classify::{EventScanner, Verdict},
    policy::Class,
    telemetry::trace::Trace,
    upstream::{ResponseBody, SendError},
};

pub struct StreamingBody {
    route: Arc<LiveRoute>,
    id: HeaderValue,
    trace: Option<Arc<Trace>>,
    state: BodyState,
    /// Read ahead to classify the answer, and not yet passed on.
    held: Vec<u8>,
    events: Option<EventScanner>,
    timer: Pin<Box<Sleep>>,
    /// Time spent waiting for a slow caller is not the provider's idleness.
    waiting_since: Option<Instant>,
    must_end_by: Instant,
    attempt: Option<OpenAttempt>,
    /// The slot of the pool that the call came through.
    pool_permit: Option<Permit>,
    /// The routes whose call is counted by how this body ends.
    counts_for: SmallVec<[Arc<LiveRoute>; 1]>,
    copy: Option<Box<BodyCopy>>,
}

enum BodyState {
    Open(ResponseBody),
    Ended {
        trailers: Option<HeaderMap>,
    },
    Cut(SendError),
    /// hyper drops what it has not flushed when a body fails, so the failure waits one turn.
    Aborting {
        error: SendError,
        flushed: bool,
    },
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
    pub(super) fn new(
        call: &Call,
        source: ResponseBody,
        start: &[u8],
        events: Option<EventScanner>,
    ) -> Box<Self> {
        let (now, timeout) = (Instant::now(), call.route.policy.timeout);
        Box::new(Self {
            route: Arc::clone(&call.route),
            id: call.id.clone(),
            trace: call.trace.clone(),
            state: BodyState::Open(source),
            held: start.to_vec(),
            events,
            timer: Box::pin(sleep_until(now + timeout.idle.min(timeout.response))),
            waiting_since: None,
            must_end_by: now + timeout.response,
            attempt: None,
            pool_permit: None,
            counts_for: SmallVec::new(),
            copy: None,
        })
    }

    /// For a body that turned out to be nothing but trailers.
    pub(super) fn of_trailers(
        call: &Call,
        source: ResponseBody,
        trailers: Option<HeaderMap>,
    ) -> Box<Self> {
        let mut flow = Self::new(call, source, &[], None);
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

    /// What reading ahead came to: the whole body, a failure, or more to come.
    pub(super) fn into_body(mut self: Box<Self>) -> Result<Body, SendError> {
        let has_event = self.events.as_ref().is_some_and(EventScanner::has_event);
        match std::mem::replace(&mut self.state, BodyState::Ended { trailers: None }) {
            BodyState::Ended { trailers: None } if self.events.is_none() => {
                Ok(Body::Whole(std::mem::take(&mut self.held).into()))
            }
            BodyState::Cut(error) if !has_event => Err(error),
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
        self.settle();
        match std::mem::replace(&mut self.state, BodyState::Ended { trailers: None }) {
            BodyState::Ended { trailers } => {
                Poll::Ready(trailers.map(|map| Ok(Frame::trailers(map))))
            }
            BodyState::Cut(error) => {
                let event = self.error_event();
                // An SDK that reads slowly loses the event if an abort follows. Other readers may
                // not know the event, so for them it does.
                if event.is_none() || self.route.policy.dialect.stream.is_none() {
                    self.state = BodyState::Aborting { error, flushed: false };
                }
                event.map_or_else(|| self.poll_frame(cx), data)
            }
            BodyState::Aborting { error, flushed: false } => {
                self.state = BodyState::Aborting { error, flushed: true };
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            BodyState::Aborting { error, .. } => Poll::Ready(Some(Err(error))),
            BodyState::Open(_) => Poll::Ready(None),
        }
    }

    /// The next bytes that may be passed on, perhaps none, or `None` once the source is spent.
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let BodyState::Open(source) = &mut self.state else { return Poll::Ready(None) };
        // Behind a slow caller there is always more to read, and the timer is never asked.
        if self.waiting_since.is_none() && Instant::now() >= self.must_end_by {
            return Poll::Ready(Some(self.end(Err(SendError::timeout("response")))));
        }
        let frame = match Pin::new(&mut *source).poll_frame(cx) {
            Poll::Ready(frame) => frame,
            Poll::Pending => {
                let error = ready!(self.poll_timeouts(cx));
                return Poll::Ready(Some(self.end(Err(error))));
            }
        };
        self.waiting_since = None;
        let is_last = source.is_end_stream();
        let piece = match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(piece))) => piece,
            Some(Ok(Err(frame))) => {
                return Poll::Ready(Some(self.end(Ok(frame.into_trailers().ok()))));
            }
            Some(Err(error)) => return Poll::Ready(Some(self.end(Err(error)))),
            None => return Poll::Ready(Some(self.end(Ok(None)))),
        };
        if let Some(events) = &mut self.events {
            return Poll::Ready(Some(events.push(piece)));
        }
        self.copy.take_if(|copy| copy.bytes.len() + piece.len() > copy.limit);
        if let Some(copy) = &mut self.copy {
            copy.bytes.extend_from_slice(&piece);
        }
        // hyper stops asking once it has a sized body's last byte.
        if is_last {
            self.end(Ok(None));
        }
        Poll::Ready(Some(piece))
    }

    /// The timer is moved only when it fires, not for every piece.
    fn poll_timeouts(&mut self, cx: &mut Context<'_>) -> Poll<SendError> {
        let since = *self.waiting_since.get_or_insert_with(Instant::now);
        let idle_at = since + self.route.policy.timeout.idle;
        let due = idle_at.min(self.must_end_by);
        loop {
            ready!(self.timer.as_mut().poll(cx));
            if self.timer.deadline() >= due {
                return Poll::Ready(SendError::timeout(if due == idle_at {
                    "idle"
                } else {
                    "response"
                }));
            }
            self.timer.as_mut().reset(due);
        }
    }

    /// Gives any last bytes of an event stream.
    fn end(&mut self, ending: Result<Option<HeaderMap>, SendError>) -> Bytes {
        let stream = self.route.policy.dialect.stream.as_ref();
        let has_closing_event = stream.is_some_and(|stream| !stream.closing_events.is_empty());
        self.state = match (ending, &self.events) {
            (Ok(_), Some(events)) if !events.is_complete() && events.failure().is_none() => {
                BodyState::Cut(SendError::lost(&std::io::Error::other(
                    "the stream ended unfinished",
                )))
            }
            (Ok(trailers), _) => BodyState::Ended { trailers },
            (Err(_), Some(events)) if has_closing_event && events.is_complete() => {
                BodyState::Ended { trailers: None }
            }
            (Err(error), _) => BodyState::Cut(error),
        };
        match (&self.state, &mut self.events) {
            (BodyState::Ended { .. }, Some(events)) => events.take_rest(),
            _ => Bytes::new(),
        }
    }

    fn error_event(&self) -> Option<Bytes> {
        let message =
            "The provider's stream broke off, so the answer is incomplete. Make the call again.";
        let events = self.events.as_ref()?;
        events.can_append().then(|| Code::StreamCut.because(message).event(&self.id))
    }

    /// Reports how the body ended, once. A caller that left early leaves the head's success standing.
    fn settle(&mut self) {
        let cut = match &self.state {
            BodyState::Cut(error) => Some(error),
            _ => None,
        };
        let failure: Option<&Verdict> = self.events.as_ref().and_then(EventScanner::failure);
        let class = match (failure, cut) {
            (Some(verdict), _) => verdict.class,
            (None, Some(_)) => Class::Transient,
            (None, None) => Class::Success,
        };
        if let Some(OpenAttempt { number, mut breaker, watched, .. }) = self.attempt.take() {
            watched.inspect(|write| write.body_ended(cut.is_some(), self.waiting_since));
            report::body_ended(&self.route, &self.id, self.trace.as_deref(), number, failure, cut);
            breaker.record(class, failure.and_then(|verdict| verdict.rule.as_deref()), false);
        }
        for route in self.counts_for.drain(..) {
            route.metrics.count_call(class);
        }
        if let (BodyState::Ended { .. }, Some(copy)) = (&self.state, self.copy.take()) {
            (copy.when_whole)(copy.bytes.into_boxed_slice().into());
        }
    }
}

impl Drop for StreamingBody {
    fn drop(&mut self) {
        self.settle();
    }
}
