//! A body up to its first content.

use std::{mem, sync::Arc};

use bytes::Bytes;
use http::{
    HeaderMap,
    header::{CONTENT_ENCODING, CONTENT_LENGTH},
};
use tokio::time::Instant;

use super::{BodyState, StreamingBody};
use crate::{
    classify::{self, EventScanner, Framing, JsonStart, StreamDecoder},
    proxy::{Call, report},
    upstream::ResponseBody,
};

pub(super) struct Opening {
    /// When the request went, if the time to the first content is limited or measured.
    sent_at: Option<Instant>,
    /// For JSON that may be padded: its `Content-Encoding`, and how far it has come.
    json: Option<(HeaderMap, JsonStart)>,
}

impl Opening {
    pub fn is_blank_json(&self) -> bool {
        matches!(self.json, Some((_, JsonStart::Blank)))
    }
}

impl StreamingBody {
    /// A good answer's body, to be watched for its first content.
    pub(in crate::proxy) fn opening(
        call: &Call,
        headers: &HeaderMap,
        source: ResponseBody,
        sent_at: Instant,
    ) -> Box<Self> {
        let (route, mut flow) = (&call.route.policy, Self::new(call, source, &[]));
        let has_events = classify::framing(route, headers).is_some();
        let limit =
            route.timeout.first_token.filter(|_| has_events || call.view().asks_for_stream());
        let is_timed = limit.is_some() || has_events && route.awaits_content();
        let encoding = headers.get(CONTENT_ENCODING).map(|it| (CONTENT_ENCODING, it.clone()));
        let json = classify::is_padded_json(route, headers)
            .then(|| (HeaderMap::from_iter(encoding), JsonStart::Blank));
        flow.events = has_events.then(|| EventScanner::new(Arc::clone(route), headers));
        flow.opening = Some(Box::new(Opening { sent_at: is_timed.then_some(sent_at), json }));
        flow.clock.set_must_begin_by(limit.map(|limit| sent_at + limit));
        flow
    }

    /// Whether the body goes on, and has so far had neither content nor an error.
    pub(in crate::proxy) fn is_opening(&self) -> bool {
        self.opening.is_some() && matches!(self.state, BodyState::Open(_))
    }

    pub(in crate::proxy) fn event_count(&self) -> u64 {
        self.events.as_ref().map_or(0, EventScanner::count)
    }

    /// `piece` is about to join what is held.
    pub(super) fn look_for_content(&mut self, piece: &[u8]) {
        let Some(opening) = &mut self.opening else { return };
        let has_content = match (&self.events, &mut opening.json) {
            (Some(events), _) => events.has_content(),
            (None, Some((encoding, start))) => {
                // Most answers are decided by their first piece, which need not be copied for that.
                let joined = (!self.held.is_empty()).then(|| [&self.held[..], piece].concat());
                *start = classify::json_start(encoding, joined.as_deref().unwrap_or(piece));
                *start == JsonStart::Decided
            }
            (None, None) => !piece.is_empty(),
        };
        if let Some(sent_at) = opening.sent_at.filter(|_| has_content) {
            report::first_content(&self.route, self.trace.as_deref(), sent_at.elapsed());
        }
        if has_content || self.events.as_ref().is_some_and(|it| it.failure().is_some()) {
            self.opening = None;
            self.clock.set_must_begin_by(None);
        }
    }

    /// Makes the body plain from its start, so that it can follow the bytes of another. False if its
    /// encoding is unknown.
    pub(in crate::proxy) fn decode(&mut self, headers: &mut HeaderMap) -> bool {
        let decoder = match StreamDecoder::for_answer(headers) {
            Some(decoder) if decoder.is_known() => decoder,
            other => return other.is_none(),
        };
        headers.remove(CONTENT_LENGTH);
        headers.remove(CONTENT_ENCODING);
        self.decoder = Some(Box::new(decoder));
        if let Some(events) = &mut self.events {
            *events = EventScanner::new(Arc::clone(&self.route.policy), headers);
        }
        if let Some((encoding, _)) = self.opening.as_mut().and_then(|it| it.json.as_mut()) {
            encoding.clear();
        }
        let received = Bytes::from(mem::take(&mut self.held));
        self.held = self.take_in(received, false).into();
        true
    }

    /// Takes the keep-alives out of what is held, past the `sifted` bytes that have none.
    pub(in crate::proxy) fn take_keep_alives(&mut self, sifted: usize) -> Vec<u8> {
        match self.events.as_ref().map(EventScanner::framing) {
            Some(Framing::Text) => {
                classify::take_keep_alives(&mut self.held, sifted, &self.route.policy)
            }
            None if self.opening.as_ref().is_some_and(|it| it.is_blank_json()) => {
                mem::take(&mut self.held)
            }
            _ => Vec::new(),
        }
    }

    /// A client skips one only at the very start of a body.
    pub(in crate::proxy) fn drop_byte_order_mark(&mut self) {
        if self.held.starts_with(classify::BYTE_ORDER_MARK) {
            self.held.drain(..classify::BYTE_ORDER_MARK.len());
        }
    }
}
