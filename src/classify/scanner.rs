//! Scans a stream of events for its first content, an error event and its ending.
//!
//! Only whole events are let through, so that a stream that breaks can still be ended with an error
//! event that the caller's SDK will parse. No byte is changed.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;

use super::{
    Framing, UsageReader, Verdict,
    decode::StreamDecoder,
    ending::Endings,
    event::Event,
    framer::Framer,
    frames::FrameSplitter,
    framing, opening,
    verdict::{Judgement, judge_error_event},
};
use crate::policy::{Class, Route};

pub struct EventScanner {
    encoding: StreamEncoding,
    splitter: Splitter,
    summary: StreamSummary,
}

enum Splitter {
    Text(Framer),
    Binary(FrameSplitter),
}

enum StreamEncoding {
    Plain,
    /// Forwarded at once, while a decoded copy is scanned.
    Compressed(StreamDecoder),
    /// Forwarded at once, and assumed to be complete.
    Unreadable,
}

/// What the events so far add up to.
struct StreamSummary {
    route: Arc<Route>,
    /// Keep-alives apart.
    events: u64,
    has_content: bool,
    closed: bool,
    endings: Endings,
    failure: Option<Judgement>,
    usage: UsageReader,
}

/// What is left when a stream has ended without a fault of the connection.
pub struct StreamEnd {
    /// The last bytes to forward.
    pub rest: Bytes,
    /// It had its ending, or an error event that the caller will see.
    pub is_complete: bool,
}

impl EventScanner {
    pub fn new(route: Arc<Route>, headers: &HeaderMap) -> Self {
        let encoding = match StreamDecoder::for_answer(headers) {
            None => StreamEncoding::Plain,
            Some(decoder) if decoder.is_known() => StreamEncoding::Compressed(decoder),
            Some(_) => StreamEncoding::Unreadable,
        };
        let splitter = match framing(&route, headers) {
            Some(Framing::Binary) => Splitter::Binary(FrameSplitter::default()),
            _ => Splitter::Text(Framer::default()),
        };
        let summary = StreamSummary {
            route,
            events: 0,
            has_content: false,
            closed: false,
            endings: Endings::default(),
            failure: None,
            usage: UsageReader::default(),
        };
        Self { encoding, splitter, summary }
    }

    /// Returns what may be forwarded now. A chunk that ends between events is not copied.
    pub fn push(&mut self, chunk: Bytes) -> Bytes {
        let text = match &mut self.encoding {
            StreamEncoding::Plain => return self.split(chunk),
            StreamEncoding::Compressed(decoder) => decoder.push(&chunk),
            StreamEncoding::Unreadable => return chunk,
        };
        match text {
            Some(text) => drop(self.split(text)),
            None => self.encoding = StreamEncoding::Unreadable,
        }
        chunk
    }

    fn split(&mut self, text: Bytes) -> Bytes {
        let summary = &mut self.summary;
        match &mut self.splitter {
            Splitter::Text(framer) => {
                let was_mid_event = framer.is_mid_event();
                let passed = framer.push(text, |text| summary.read_text(text));
                if (was_mid_event || framer.is_mid_event())
                    && summary.route.spends_tokens().is_some()
                {
                    summary.usage.push_tail(&passed);
                }
                passed
            }
            Splitter::Binary(frames) => {
                frames.push(text, |event| summary.read(&event)).unwrap_or_else(|rest| {
                    self.encoding = StreamEncoding::Unreadable;
                    rest
                })
            }
        }
    }

    pub fn framing(&self) -> Framing {
        match self.splitter {
            Splitter::Text(_) => Framing::Text,
            Splitter::Binary(_) => Framing::Binary,
        }
    }

    /// How many events have come, keep-alives apart.
    pub fn count(&self) -> u64 {
        self.summary.events
    }

    /// Whether the preamble is over and no error ended it. Events that cannot be read are content.
    pub fn has_content(&self) -> bool {
        self.summary.has_content || matches!(self.encoding, StreamEncoding::Unreadable)
    }

    /// The first error event. It is never `retryable` once content has gone before it.
    pub fn failure(&self) -> Option<&Verdict> {
        self.summary.failure.as_ref().map(|failure| &failure.verdict)
    }

    pub fn has_reported_input(&self) -> bool {
        self.summary.usage.has_input()
    }

    pub fn take_usage(&mut self) -> UsageReader {
        std::mem::take(&mut self.summary.usage)
    }

    /// Whether a closing event has come, after which the connection no longer matters.
    pub fn is_closed(&self) -> bool {
        self.summary.closed && !self.is_mid_event()
    }

    /// Whether an event of our own may follow what has been forwarded.
    pub fn can_append(&self) -> bool {
        matches!(self.encoding, StreamEncoding::Plain) && !self.is_mid_event()
    }

    fn is_mid_event(&self) -> bool {
        match &self.splitter {
            Splitter::Text(framer) => framer.is_mid_event(),
            Splitter::Binary(frames) => frames.is_mid_event(),
        }
    }

    /// For a stream whose connection has ended properly.
    pub fn finish(&mut self) -> StreamEnd {
        let is_mid_event = self.is_mid_event();
        let has_rules = self.summary.route.dialect.stream.is_some();
        let end = match &mut self.splitter {
            _ if matches!(self.encoding, StreamEncoding::Unreadable) => StreamEnd::bare(true),
            _ if is_mid_event => StreamEnd::bare(!has_rules),
            Splitter::Text(framer) => self.summary.read_last(framer.take_held()),
            Splitter::Binary(frames) => {
                StreamEnd::bare(!frames.is_holding() && self.summary.may_end())
            }
        };
        if matches!(self.encoding, StreamEncoding::Plain) {
            end
        } else {
            StreamEnd::bare(end.is_complete)
        }
    }

    pub(super) fn into_failure(self) -> Option<Judgement> {
        self.summary.failure
    }
}

impl StreamEnd {
    fn bare(is_complete: bool) -> Self {
        Self { rest: Bytes::new(), is_complete }
    }
}

impl StreamSummary {
    fn may_end(&self) -> bool {
        self.closed
            || self.failure.is_some()
            || self.endings.are_all_in()
            || self.route.dialect.stream.as_ref().is_none_or(|stream| !stream.has_ending())
    }

    /// Some servers leave out the blank line after their last event.
    fn read_last(&mut self, rest: Bytes) -> StreamEnd {
        let stream = self.route.dialect.stream.as_ref();
        let Some(stream) = stream.filter(|_| !self.closed && self.failure.is_none()) else {
            return StreamEnd { rest, is_complete: true };
        };
        let has_whole_lines = matches!(*rest, [] | [.., b'\r' | b'\n']);
        let is_whole = Event::parse(&rest).map_or(has_whole_lines, |last| {
            last.is_whole(&stream.closing_events) || has_whole_lines && !stream.has_ending()
        });
        let before = (self.events, self.has_content);
        if is_whole {
            self.read_text(&rest);
        }
        if self.failure.is_some() && self.has_content {
            // An SDK drops an event that lacks its blank line, and skips one that is not framed.
            StreamEnd { rest: [&rest[..], b"\n\n"].concat().into(), is_complete: false }
        } else if is_whole && self.may_end() {
            StreamEnd { rest, is_complete: true }
        } else {
            (self.events, self.has_content) = before;
            StreamEnd::bare(false)
        }
    }

    fn read_text(&mut self, text: &[u8]) {
        let is_read = self.route.dialect.stream.is_some() || self.route.spends_tokens().is_some();
        if (!self.has_content || is_read)
            && let Some(event) = Event::parse(text)
        {
            self.read(&event);
        }
    }

    fn read(&mut self, event: &Event) {
        if let Some(policy) = self.route.spends_tokens() {
            self.usage.push_event(policy, &event.data);
        }
        let stream = self.route.dialect.stream.as_ref();
        if self.failure.is_some() {
            return;
        }
        if stream.is_some_and(|it| !self.has_content && event.is_named(&it.keep_alive_events)) {
            return;
        }
        self.events += 1;
        let Some(stream) = stream else {
            self.has_content = true;
            return;
        };
        self.endings.read(&event.data, stream);
        if event.is_error(stream)
            || self.endings.has_failed()
            || !self.has_content && event.has_any(&stream.error_fields)
        {
            let mut failure = judge_error_event(&self.route, &event.data);
            if failure.verdict.class != Class::Success {
                // A preamble shows that the provider had taken the call on.
                failure.verdict.processed |= self.events > 1;
                failure.verdict.retryable &= !self.has_content;
                self.failure = Some(failure);
                return;
            }
        }
        self.closed |= event.is_named(&stream.closing_events);
        self.has_content = self.has_content
            || self.closed
            || !event.is_named(&stream.preamble_events)
                && opening::holds_content(&event.data, stream) != Some(false);
    }
}
