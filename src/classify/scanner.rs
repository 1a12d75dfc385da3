//! Scans a stream of server-sent events for its first event, an error event and its closing event.
//!
//! Only whole events are let through, so that a stream that breaks can still be ended with an error
//! event that the caller's SDK will parse. No byte is changed.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;

use super::{
    Verdict,
    decode::Decoder,
    event::SseEvent,
    framer::Framer,
    verdict::{Judgement, judge_error_event},
};
use crate::policy::{Class, Route};

/// A compressed stream is read while it stays within this many times its size, plus one burst.
const MAX_INFLATION: usize = 500;
/// The most that one chunk may inflate to.
const MAX_BURST: usize = 4 << 20;

pub struct EventScanner {
    encoding: StreamEncoding,
    framer: Framer,
    summary: StreamSummary,
}

enum StreamEncoding {
    Plain,
    /// Forwarded at once, while a decoded copy is scanned. `room` is how many more bytes may be
    /// decoded.
    Compressed {
        decoder: Decoder,
        room: usize,
    },
    /// Forwarded at once, and assumed to be complete.
    Unreadable,
}

/// What the events so far add up to.
struct StreamSummary {
    route: Arc<Route>,
    has_event: bool,
    closed: bool,
    failure: Option<Judgement>,
    failed_first: bool,
}

impl EventScanner {
    pub fn new(route: Arc<Route>, headers: &HeaderMap) -> Self {
        let encoding = match Decoder::for_answer(headers) {
            None => StreamEncoding::Plain,
            Some(Decoder::Unknown) => StreamEncoding::Unreadable,
            Some(decoder) => StreamEncoding::Compressed { decoder, room: MAX_BURST },
        };
        let summary = StreamSummary {
            route,
            has_event: false,
            closed: false,
            failure: None,
            failed_first: false,
        };
        Self { encoding, framer: Framer::default(), summary }
    }

    /// Returns what may be forwarded now. A chunk that ends between events is not copied.
    pub fn push(&mut self, chunk: Bytes) -> Bytes {
        let read = |text: &[u8]| self.summary.read(text);
        match &mut self.encoding {
            StreamEncoding::Plain => return self.framer.push(chunk, read),
            StreamEncoding::Compressed { decoder, room } => {
                *room =
                    room.saturating_add(chunk.len().saturating_mul(MAX_INFLATION)).min(MAX_BURST);
                if let Ok(text) = decoder.push(&chunk, *room) {
                    *room -= text.len();
                    self.framer.push(text.into(), read);
                } else {
                    (self.encoding, self.framer) = (StreamEncoding::Unreadable, Framer::default());
                }
            }
            StreamEncoding::Unreadable => {}
        }
        chunk
    }

    /// Whether the response head can be released: an event has come, or events cannot be delimited.
    pub fn has_event(&self) -> bool {
        self.summary.has_event
            || self.framer.is_mid_event()
            || matches!(self.encoding, StreamEncoding::Unreadable)
    }

    /// The first error event. It is never `retryable` once another event has gone before it.
    pub fn failure(&self) -> Option<&Verdict> {
        self.summary.failure.as_ref().map(|failure| &failure.verdict)
    }

    pub fn failed_first(&self) -> bool {
        self.summary.failed_first
    }

    /// Whether an end now would be a proper one, or at least one that an error event explains.
    pub fn is_complete(&self) -> bool {
        let Some(stream) = &self.summary.route.dialect.stream else { return true };
        if matches!(self.encoding, StreamEncoding::Unreadable) {
            return true;
        }
        if self.framer.is_mid_event() {
            return false;
        }
        if self.summary.closed || self.summary.failure.is_some() {
            return true;
        }
        // Some servers leave out the blank line after their last event.
        let held = self.framer.held();
        let has_whole_lines = matches!(held, [] | [.., b'\r' | b'\n']);
        match SseEvent::parse(held) {
            _ if stream.closing_events.is_empty() => has_whole_lines,
            Some(last) if last.is_named(&stream.closing_events) => {
                last.data.ends_with(b"}") && has_whole_lines
                    || stream.closing_events.iter().any(|name| *name.as_bytes() == *last.data)
            }
            _ => false,
        }
    }

    /// Whether an event of our own may follow what has been forwarded.
    pub fn can_append(&self) -> bool {
        matches!(self.encoding, StreamEncoding::Plain) && !self.framer.is_mid_event()
    }

    /// At the end of the stream, the unfinished event that was held back. It is read as an event
    /// too, so ask [`Self::is_complete`] before this, and [`Self::failure`] after.
    pub fn take_rest(&mut self) -> Bytes {
        let rest = self.framer.take_held();
        self.summary.read(&rest);
        if matches!(self.encoding, StreamEncoding::Plain) { rest } else { Bytes::new() }
    }

    pub(super) fn into_failure(self) -> Option<Judgement> {
        self.summary.failure
    }
}

impl StreamSummary {
    fn read(&mut self, text: &[u8]) {
        let stream = self.route.dialect.stream.as_ref().filter(|_| self.failure.is_none());
        if self.has_event && stream.is_none() {
            return;
        }
        let Some(event) = SseEvent::parse(text) else { return };
        let is_first = !std::mem::replace(&mut self.has_event, true);
        let Some(stream) = stream else { return };
        self.closed |= event.is_named(&stream.closing_events);
        if !(event.is_error(stream) || is_first && event.has_any(&stream.error_fields)) {
            return;
        }
        let mut failure = judge_error_event(&self.route, &event.data);
        if failure.verdict.class != Class::Success {
            failure.verdict.processed |= !is_first;
            failure.verdict.retryable &= is_first;
            (self.failure, self.failed_first) = (Some(failure), is_first);
        }
    }
}
