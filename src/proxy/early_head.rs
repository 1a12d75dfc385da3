//! Gives a caller the head of a stream, and its keep-alives, while the call is still undecided.
//!
//! The attempts and fallbacks know nothing of this, and run on inside the response's body. When they
//! end, their answer's body follows the keep-alives; or, as the status has gone, an error event does.

use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Response, header::CONTENT_ENCODING, response::Parts};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Body, Call, LiveRoute, Outcome, abort::Abort, error_event, relay, response};
use crate::{
    classify::{self, Framing, ResponseView},
    policy::Class,
    upstream::SendError,
};

/// Keep-alives that a caller has yet to read are dropped past this.
const MAX_UNREAD: usize = 64 << 10;
/// The most that a stand-in answer is decoded to.
const MAX_DECODED: usize = 32 << 20;

/// Shared by a call, its copies at other upstreams and its caller's connection.
pub struct EarlyHead {
    route: Arc<LiveRoute>,
    id: HeaderValue,
    state: Mutex<EarlyState>,
}

#[derive(Default)]
struct EarlyState {
    sends: u32,
    /// Until the connection takes it.
    head: Option<Box<Response<Body>>>,
    keep_alives: Vec<u8>,
    /// When the caller was last given something. `None` until the head is committed.
    last_passed: Option<Instant>,
    connection: Option<Waker>,
}

impl EarlyHead {
    /// Does nothing for a call whose answer is never held for its content.
    pub fn attach(call: &mut Call) -> Option<Arc<Self>> {
        let policy = &call.route.policy;
        if policy.awaits_content() || !policy.fallbacks.is_empty() || policy.pool.is_some() {
            let (route, id) = (Arc::clone(&call.route), call.id.clone());
            call.early_head = Some(Arc::new(Self { route, id, state: Mutex::default() }));
        }
        call.early_head.clone()
    }

    /// The call's response, or a head that is committed before it.
    pub async fn race(
        self: Arc<Self>,
        mut rest: BoxFuture<'static, Response<Body>>,
    ) -> Response<Body> {
        let first = poll_fn(|cx| match rest.as_mut().poll(cx) {
            Poll::Ready(response) => Poll::Ready((response, false)),
            Poll::Pending => self.poll(cx, |it| it.head.take()).map(|head| (*head, true)),
        });
        match first.await {
            (response, false) => response,
            (head, true) => {
                let framing = classify::framing(&self.route.policy, head.headers());
                let body = PendingBody { early: self, framing, rest };
                head.map(|_| Body::Pending(Box::new(body)))
            }
        }
    }

    pub(super) fn count_send(&self) {
        self.state.lock().sends += 1;
    }

    pub(super) fn is_committed(&self) -> bool {
        self.last_passed().is_some()
    }

    pub(super) fn last_passed(&self) -> Option<Instant> {
        self.state.lock().last_passed
    }

    /// Sends the head, unless one has gone. It must promise no length and no encoding, since the
    /// body may come from another attempt.
    pub(super) fn commit(&self, from: &Call, head: &Parts) {
        let mut state = self.state.lock();
        if state.last_passed.is_some() {
            return;
        }
        let mut answer = Response::new(Body::default());
        (*answer.status_mut(), *answer.headers_mut()) = (head.status, head.headers.clone());
        let mut outcome = Outcome::new(Ok(answer), Class::Success, None);
        if from.route.upstream.name != self.route.upstream.name {
            relay::mark(from, &mut outcome);
        }
        let outcome = Outcome { attempts: state.sends, ..outcome };
        state.head = Some(response::render(Some(&self.route.policy), &self.id, outcome).into());
        state.passed();
    }

    pub(super) fn pass(&self, keep_alives: &[u8]) {
        let mut state = self.state.lock();
        if state.keep_alives.len() < MAX_UNREAD {
            state.keep_alives.extend_from_slice(keep_alives);
        }
        state.passed();
    }

    fn poll<T>(
        &self,
        cx: &Context<'_>,
        take: impl FnOnce(&mut EarlyState) -> Option<T>,
    ) -> Poll<T> {
        let mut state = self.state.lock();
        let taken = take(&mut state);
        if !state.connection.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            state.connection = Some(cx.waker().clone());
        }
        taken.map_or(Poll::Pending, Poll::Ready)
    }
}

impl EarlyState {
    fn passed(&mut self) {
        self.last_passed = Some(Instant::now());
        self.connection.iter().for_each(Waker::wake_by_ref);
    }

    fn take_keep_alives(&mut self) -> Option<Bytes> {
        (!self.keep_alives.is_empty()).then(|| mem::take(&mut self.keep_alives).into())
    }
}

/// The body under a head that went early. Dropping it cancels the call.
pub struct PendingBody {
    early: Arc<EarlyHead>,
    /// What the head promised.
    framing: Option<Framing>,
    rest: BoxFuture<'static, Response<Body>>,
}

impl PendingBody {
    /// Gives keep-alives, and in the end the body that takes this one's place.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<(Bytes, Option<Body>)> {
        if let Poll::Ready(response) = self.rest.as_mut().poll(cx) {
            let keep_alives = self.early.state.lock().take_keep_alives();
            return Poll::Ready((keep_alives.unwrap_or_default(), Some(self.sequel(response))));
        }
        Poll::Ready((ready!(self.early.poll(cx, EarlyState::take_keep_alives)), None))
    }

    fn sequel(&self, response: Response<Body>) -> Body {
        let (mut head, mut body) = response.into_parts();
        if let Body::Whole(bytes) = &mut body
            && let Some(plain) = classify::decode_whole(&head.headers, bytes, MAX_DECODED)
        {
            *bytes = plain;
            head.headers.remove(CONTENT_ENCODING);
        }
        let (route, id) = (&self.early.route.policy, &self.early.id);
        let is_plain = head.headers.get(CONTENT_ENCODING).is_none_or(|it| it == "identity");
        let is_same = self.framing == classify::framing(route, &head.headers);
        if head.status.is_success() && is_plain && is_same {
            return body;
        }
        let answer =
            ResponseView { status: head.status, headers: &head.headers, body: body.in_hand() };
        let last_words = match self.framing {
            Some(framing) => Some(error_event::of_answer(route, framing, id, &answer)),
            None => is_plain.then(|| Bytes::copy_from_slice(answer.body)),
        };
        // As a status, this failure would have raised in every client. Not all do for an event.
        let error =
            SendError::lost(&std::io::Error::other("the call failed after its head had gone"));
        Body::Aborting(Box::new(Abort::after(last_words, error)))
    }
}
