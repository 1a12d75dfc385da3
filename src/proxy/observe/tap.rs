//! Passes each frame of a body on as it comes, and reads a copy for the verdict.
//!
//! The verdict is reached where an enforced call's would be: at the head, at a stream's first
//! content, or at the end of a body that is small or that the rules read.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Response, response::Parts};
use http_body::Body as _;
use tokio::time::Instant;

use super::observation::{Observation, OpenAnswer};
use crate::{
    classify::{self, EventScanner},
    policy::Class,
    proxy::{
        Body, Piece,
        abort::Abort,
        attempt::{Attempt, SMALL_BODY, broken_body},
        report,
        streaming_body::lost,
    },
    upstream::{ResponseBody, SendError},
};

pub struct Tap {
    source: ResponseBody,
    events: Option<EventScanner>,
    stage: Stage,
    abort: Option<Abort>,
    began: Instant,
    /// Time spent waiting for a slow caller is not the provider's idleness.
    waiting_since: Option<Instant>,
    longest_gap: Duration,
}

enum Stage {
    Undecided { observation: Box<Observation>, head: Parts, copy: Vec<u8> },
    Open(Box<OpenAnswer>),
    Over,
}

impl Tap {
    pub(super) fn wrap(observation: Box<Observation>, head: &Parts, source: ResponseBody) -> Body {
        let route = Arc::clone(&observation.call.route.policy);
        let has_events = head.status.is_success()
            && !source.is_end_stream()
            && classify::framing(&route, &head.headers).is_some();
        let is_read = match has_events {
            true => route.awaits_content(),
            false => {
                source.size_hint().exact().is_some_and(|size| size <= SMALL_BODY)
                    || classify::needs_body(&route, head.status)
                    || classify::is_padded_json(&route, &head.headers)
            }
        };
        let (mut head_copy, ()) = Response::new(()).into_parts();
        (head_copy.status, head_copy.headers) = (head.status, head.headers.clone());
        let mut tap = Box::new(Self {
            source,
            events: has_events.then(|| EventScanner::new(route, &head.headers)),
            stage: Stage::Undecided { observation, head: head_copy, copy: Vec::new() },
            abort: None,
            began: Instant::now(),
            waiting_since: None,
            longest_gap: Duration::ZERO,
        });
        if tap.source.is_end_stream() {
            tap.end(None);
            return Body::default();
        }
        if !is_read {
            tap.decide(None);
        }
        Body::Observed(tap)
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Piece>> {
        if let Some(abort) = &mut self.abort {
            return abort.poll_frame(cx);
        }
        let Poll::Ready(frame) = Pin::new(&mut self.source).poll_frame(cx) else {
            self.waiting_since.get_or_insert_with(Instant::now);
            return Poll::Pending;
        };
        if let Some(since) = self.waiting_since.take() {
            self.longest_gap = self.longest_gap.max(since.elapsed());
        }
        let frame = match frame.transpose() {
            Ok(frame) => frame,
            Err(error) => {
                let is_closed = self.events.as_ref().is_some_and(EventScanner::is_closed);
                self.end((!is_closed).then_some(error));
                let abort = Abort::after(None, lost("the provider's answer broke off"));
                return self.abort.insert(abort).poll_frame(cx);
            }
        };
        let piece = frame.as_ref().and_then(|frame| frame.data_ref());
        piece.inspect(|piece| self.read(piece));
        // hyper stops asking once it has a sized body's last byte.
        if piece.is_none() || self.source.is_end_stream() {
            let is_whole = self.events.as_mut().is_none_or(|events| events.finish().is_complete);
            self.end((!is_whole).then(|| lost("the stream ended unfinished")));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn read(&mut self, piece: &Bytes) {
        let is_decided = match (&mut self.events, &mut self.stage) {
            (_, Stage::Over) => false,
            (Some(events), _) => {
                events.push(piece.clone());
                events.has_content() || events.failure().is_some()
            }
            (None, Stage::Undecided { copy, .. }) => {
                copy.extend_from_slice(piece);
                copy.len() >= classify::MAX_BODY
            }
            (None, Stage::Open(answer)) => {
                answer.usage.iter_mut().for_each(|usage| usage.reader.push_body(piece));
                false
            }
        };
        if is_decided && matches!(self.stage, Stage::Undecided { .. }) {
            self.decide(None);
        }
    }

    /// For a call that is undecided.
    fn decide(&mut self, cut: Option<SendError>) {
        let Stage::Undecided { observation, head, copy } =
            mem::replace(&mut self.stage, Stage::Over)
        else {
            return;
        };
        let (call, events) = (&observation.call, self.events.as_ref());
        let mut attempt = match cut {
            Some(error) => broken_body(&call.route.policy, &head, error),
            None => Attempt::answered(head, Body::Whole(copy.into()), &call.route.policy),
        };
        match events {
            Some(events) if events.has_content() => {
                report::first_content(&call.route, call.trace.as_deref(), call.began.elapsed());
            }
            _ => {
                attempt.verdict =
                    events.and_then(|it| it.failure().cloned()).unwrap_or(attempt.verdict)
            }
        }
        match attempt.verdict.class {
            Class::Success => self.stage = Stage::Open(observation.succeed(attempt, events).into()),
            _ => drop(observation.fail(attempt)),
        }
    }

    fn end(&mut self, mut cut: Option<SendError>) {
        if matches!(self.stage, Stage::Undecided { .. }) {
            self.decide(cut.take());
        }
        if let Stage::Open(answer) = mem::replace(&mut self.stage, Stage::Over) {
            let times = [("idle", self.longest_gap), ("response", self.began.elapsed())];
            answer.end(self.events.as_mut(), cut.as_ref(), times);
        }
    }
}

/// A failure's head says enough. The caller of any other undecided call is counted as having left.
impl Drop for Tap {
    fn drop(&mut self) {
        if !matches!(&self.stage, Stage::Undecided { head, .. } if head.status.is_success()) {
            self.end(None);
        }
    }
}
