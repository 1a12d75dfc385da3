//! Copies an answer for the store, and makes an answer of the copy again.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH},
};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::{sync::mpsc, time::sleep};

use super::answer_room::{AnswerCopy, AnswerRoom};
use crate::{
    classify,
    policy::{Canned, Class},
    proxy::{Body, Call, Code, Outcome, Piece, Source, headers, report},
    store::StoredResponse,
};

/// A larger answer reaches its caller, but only its head is kept.
const MAX_KEPT: usize = 8 << 20;
/// After waiting this long for memory, a caller gets its answer with no copy kept.
const MAX_WAIT_FOR_ROOM: Duration = Duration::from_secs(30);
const CONFIRMED: HeaderName = HeaderName::from_static("seawall-confirmed");

pub enum Capture {
    Whole(StoredResponse),
    Arriving(Box<Relay>),
}

/// Reads a body to its end, passing it on for as long as the caller listens.
pub struct Relay {
    head: StoredResponse,
    source: Body,
    /// `None` once it turns out not to fit.
    copy: Option<AnswerCopy>,
    caller: mpsc::Sender<Piece>,
}

/// The end of a relayed body, held back so that no caller has a whole answer before the store.
pub struct HeldEnd(Option<(mpsc::OwnedPermit<Piece>, Option<Piece>)>);

/// The copy that can be made without reading further.
pub fn in_hand(response: &Response<Body>) -> StoredResponse {
    let (whole, body) = match response.body() {
        Body::Whole(body) if body.len() <= MAX_KEPT => (true, body.clone()),
        _ => (false, Bytes::new()),
    };
    StoredResponse { status: response.status(), headers: response.headers().clone(), whole, body }
}

/// Leaves in `response` a body that gives the same bytes.
pub fn take(response: &mut Response<Body>, room: &Arc<AnswerRoom>, call: &Call) -> Capture {
    let head = in_hand(response);
    if matches!(response.body(), Body::Whole(_)) {
        return Capture::Whole(head);
    }
    let (caller, pieces) = mpsc::channel(2);
    let source = std::mem::replace(response.body_mut(), Body::Relayed(pieces));
    let is_stream = matches!(&source, Body::Streaming(flow) if flow.events().is_some());
    let copy = Some(room.begin(&call.route.upstream.name, is_stream));
    Capture::Arriving(Box::new(Relay { head, source, copy, caller }))
}

/// For an answer that no caller waits for. Also says whether it broke off.
pub async fn read(
    mut response: Response<Body>,
    room: &Arc<AnswerRoom>,
    call: &Call,
) -> (StoredResponse, bool) {
    match take(&mut response, room, call) {
        Capture::Whole(answer) => (answer, false),
        Capture::Arriving(mut relay) => {
            drop(response);
            let last = relay.pump().await;
            let broke_off = relay.broke_off(last.as_ref());
            (relay.answer(last.as_ref()), broke_off)
        }
    }
}

impl Relay {
    pub async fn run(mut self) -> (StoredResponse, HeldEnd) {
        let last = self.pump().await;
        let caller = self.caller.clone();
        let answer = self.answer(last.as_ref());
        (answer, HeldEnd(caller.reserve_owned().await.ok().map(|permit| (permit, last))))
    }

    /// Gives the last piece, if the caller would know it for the last.
    async fn pump(&mut self) -> Option<Piece> {
        let length = self.head.headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok());
        let (length, mut seen) = (length.and_then(|it| it.parse::<usize>().ok()), 0);
        while let Some(piece) = self.source.frame().await {
            let Some(data) = piece.as_ref().ok().and_then(Frame::data_ref) else {
                return Some(piece);
            };
            seen += data.len();
            self.copy.take_if(|_| length.unwrap_or(0).max(seen) > MAX_KEPT);
            self.keep(data, length).await;
            if Some(seen) == length {
                return Some(piece);
            }
            let _ = self.caller.send(piece).await;
        }
        None
    }

    async fn keep(&mut self, data: &[u8], length: Option<usize>) {
        let Some(copy) = &mut self.copy else { return };
        let caller_is_tired = async {
            sleep(MAX_WAIT_FOR_ROOM).await;
            !self.caller.is_closed()
        };
        tokio::select! {
            biased;
            () = copy.push(data, length) => {}
            true = caller_is_tired => self.copy = None,
        }
    }

    fn broke_off(&self, last: Option<&Piece>) -> bool {
        matches!(last, Some(Err(_)))
            || matches!(&self.source, Body::Streaming(flow) if flow.has_failed())
    }

    fn answer(mut self, last: Option<&Piece>) -> StoredResponse {
        // Trailers are not kept, and without them an answer may mean something else.
        let has_trailers = matches!(last, Some(Ok(frame)) if frame.is_trailers());
        match self.copy.take().filter(|_| !has_trailers && !self.broke_off(last)) {
            Some(body) => StoredResponse { whole: true, body: body.into(), ..self.head },
            None => self.head,
        }
    }
}

impl HeldEnd {
    pub fn pass_on(self) {
        if let Some((permit, Some(piece))) = self.0 {
            permit.send(piece);
        }
    }
}

/// Stands in for the answer to a write that a person has found at the provider.
pub fn confirmation() -> StoredResponse {
    let headers = HeaderMap::from_iter([(CONFIRMED, HeaderValue::from_static("true"))]);
    StoredResponse { status: StatusCode::OK, headers, whole: false, body: Bytes::new() }
}

pub fn replay(call: &Call, answer: StoredResponse) -> Outcome {
    if !answer.whole && answer.headers.contains_key(CONFIRMED) {
        let message = "An operator has confirmed that the provider carried out this call. Its \
                       answer was lost, and the call was not repeated.";
        return report::refused(call, Code::IdempotencyConflict.because(message));
    }
    let status = answer.status;
    let fitted = match answer {
        StoredResponse { whole: false, .. } => None,
        answer if can_read(call, &answer.headers) => Some(answer),
        answer => decoded(&answer),
    };
    let Some(StoredResponse { headers, body, .. }) = fitted else {
        let message = format!(
            "The provider has already carried out this call and answered {}, but that answer \
             was too large or broke off, and cannot be given again. The call was not repeated.",
            status.as_u16()
        );
        return report::refused(call, Code::IdempotencyConflict.because(message));
    };
    // Only the record that stood in for a lost reply is stored with a source.
    let source =
        if headers.contains_key(&headers::SOURCE) { Source::Settled } else { Source::Replay };
    Outcome::new(Ok(Canned { status, headers, body }.into()), Class::Success, Some(source))
}

fn can_read(call: &Call, answer: &HeaderMap) -> bool {
    let accepts = |coding: &[u8]| {
        call.headers.get_all(&ACCEPT_ENCODING).iter().flat_map(headers::tokens).any(|offer| {
            let offer = String::from_utf8_lossy(offer).to_ascii_lowercase().replace(' ', "");
            let (name, weight) = offer.split_once(";q=").unwrap_or((&offer, "1"));
            coding.eq_ignore_ascii_case(name.as_bytes())
                && weight.parse().is_ok_and(|q: f32| q > 0.0)
        })
    };
    answer.get_all(CONTENT_ENCODING).iter().flat_map(headers::tokens).all(accepts)
}

/// The answer without its `Content-Encoding`, if it is whole and can be decoded within bounds.
fn decoded(answer: &StoredResponse) -> Option<StoredResponse> {
    const MAX_DECODED: usize = 32 << 20;
    let body = classify::decode_whole(&answer.headers, &answer.body, MAX_DECODED);
    let mut plain = StoredResponse { body: body.filter(|_| answer.whole)?, ..answer.clone() };
    plain.headers.remove(CONTENT_ENCODING);
    plain.headers.remove(CONTENT_LENGTH);
    Some(plain)
}

/// Decompressed, where that can be done.
pub fn readable(answer: &StoredResponse) -> (HeaderMap, Option<Bytes>) {
    let StoredResponse { headers, whole, body, .. } =
        decoded(answer).unwrap_or_else(|| answer.clone());
    (headers, whole.then_some(body))
}
