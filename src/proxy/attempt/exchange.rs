//! One attempt: send, read as much of the answer as it takes to judge it, and classify.

use std::{
    borrow::Cow,
    future::poll_fn,
    pin::Pin,
    task::Poll,
    time::{Duration, SystemTime},
};

use http::{HeaderMap, Method, Response, StatusCode, header::CONTENT_LENGTH, response::Parts};
use http_body::Body as _;
use tokio::time::Instant;

use super::{first_content, send};
use crate::{
    classify::{self, Decoded, ResponseView, Verdict},
    policy::{Class, Route},
    proxy::{Body, Call, FailedAttempt, Source, headers, report, streaming_body::StreamingBody},
    upstream::{Delivery, Fault, Freshness, ResponseBody, SendError},
};

/// A body that announces no more than this is read whole before any of it is passed on, so that
/// if it breaks off the call can still be retried or refused in words.
pub const SMALL_BODY: u64 = 64 << 10;
/// A failure's body that takes longer is judged by its status.
const MAX_HOLD_OF_FAILURE: Duration = Duration::from_secs(5);
/// Past this, the caller gets the head, lest its own timeout for one runs out.
const MAX_HOLD: Duration = Duration::from_secs(30);

pub struct Attempt {
    pub result: Result<Response<Body>, SendError>,
    pub verdict: Verdict,
    pub injected: bool,
    /// Of a small compressed answer that is read both for its verdict and for its usage.
    pub decoded: Option<Box<Decoded>>,
}

impl Attempt {
    pub fn status(&self) -> Option<StatusCode> {
        self.result.as_ref().ok().map(Response::status)
    }

    /// The provider's wait hint, or else the rule's.
    pub fn wait(&self) -> Option<Duration> {
        self.verdict.wait.or_else(|| self.verdict.rule.as_ref()?.wait)
    }

    /// A name for this kind of failure, from the policy or a closed set.
    pub fn kind(&self) -> Cow<'static, str> {
        match (&self.verdict.rule, &self.result) {
            (Some(rule), _) => rule.name.to_string().into(),
            (None, Ok(response)) => format!("status_{}", response.status().as_u16()).into(),
            (None, Err(error)) => Cow::Borrowed(error.fault.into()),
        }
    }

    pub fn failure(&self, call: &Call) -> FailedAttempt {
        FailedAttempt {
            at: SystemTime::now(),
            class: self.verdict.class,
            status: self.status(),
            kind: self.kind(),
            cause: self.result.as_ref().err().map(|error| error.cause.clone()),
            request_id: report::request_id(call, self).map(str::to_owned),
        }
    }

    pub(super) fn is_excused(&self) -> bool {
        self.result.as_ref().is_err_and(|error| error.excused)
    }

    pub(super) fn source(&self) -> Option<Source> {
        match self.result {
            Ok(_) => self.injected.then_some(Source::Injected),
            Err(_) => Some(Source::Proxy),
        }
    }

    pub fn answered(head: Parts, body: Body, route: &Route) -> Self {
        let is_read_twice = head.status.is_success()
            && route.spends_tokens().is_some()
            && matches!(&body, Body::Whole(bytes) if bytes.len() as u64 <= SMALL_BODY);
        let decoded = is_read_twice.then(|| Decoded::of(&head.headers, body.in_hand())).flatten();
        let verdict = match &decoded {
            Some(plain) => judge(route, head.status, &plain.headers, &plain.body),
            None => judge(route, head.status, &head.headers, body.in_hand()),
        };
        Self { result: Ok(Response::from_parts(head, body)), verdict, injected: false, decoded }
    }

    pub fn broken(error: SendError) -> Self {
        let callers_fault = error.fault == Fault::CallerFailed;
        let verdict = Verdict {
            class: if callers_fault { Class::Permanent } else { Class::Transient },
            rule: None,
            wait: None,
            wait_is_refill: false,
            processed: error.delivery == Delivery::MaybeSent,
            retryable: !callers_fault,
            message: None,
        };
        Self { result: Err(error), verdict, injected: false, decoded: None }
    }
}

/// `None` when nothing was sent after all, because `is_paused` came true.
pub async fn run(
    call: &Call,
    freshness: Freshness,
    is_paused: impl Fn() -> bool,
    on_overdue: impl Fn(),
) -> Option<Attempt> {
    let route = &call.route.policy;
    if let Some(inject) = route.inject.as_ref().filter(|inject| fastrand::f64() < inject.rate) {
        let (head, body) = Response::from(inject.example.response.clone()).into_parts();
        return Some(Attempt { injected: true, ..Attempt::answered(head, body, route) });
    }
    let sent = send::for_head(call, freshness, is_paused, on_overdue).await.transpose()?;
    call.early_head.iter().for_each(|early| early.count_send());
    Some(match sent {
        Ok((response, sent_at)) => read(call, response, sent_at).await,
        Err(error) => Attempt::broken(call.payload.assign_blame(error)),
    })
}

async fn read(call: &Call, response: Response<ResponseBody>, sent_at: Instant) -> Attempt {
    let (route, (mut head, mut body)) = (&call.route.policy, response.into_parts());
    headers::strip_hop_by_hop(&mut head.headers);
    if head.status == StatusCode::SWITCHING_PROTOCOLS && call.upgrade.is_none() {
        return Attempt::broken(SendError::lost(&std::io::Error::other(
            "an upgrade that nobody asked for",
        )));
    }

    let is_two_way = head.status.is_success() && call.payload.answer_began();
    let has_body = call.method != Method::HEAD && head.status != StatusCode::NO_CONTENT;
    let may_stream = has_body && head.status.is_success();
    if may_stream && classify::framing(route, &head.headers).is_some() {
        return Box::pin(open_stream(call, head, body, sent_at)).await;
    }
    let is_small = body.size_hint().exact().is_some_and(|size| size <= SMALL_BODY);
    // The rest of a two-way stream's answer may wait for the caller, who waits for its start.
    let is_held = (is_small && !is_two_way) || classify::needs_body(route, head.status);
    if may_stream && !is_two_way && is_awaited(call, &head, &body) {
        return Box::pin(open_body(call, head, body, sent_at, is_held)).await;
    }
    // Most bodies come with their head, and need no timer or copy.
    match poll_fn(|cx| Poll::Ready(Pin::new(&mut body).poll_frame(cx))).await {
        Poll::Ready(Some(Err(error))) => broken_body(route, &head, error),
        Poll::Ready(None) => Attempt::answered(head, Body::default(), route),
        Poll::Ready(Some(Ok(frame))) => {
            let start = match frame.into_data() {
                Ok(start) => start,
                Err(trailers) => {
                    let flow =
                        StreamingBody::of_trailers(call, body, trailers.into_trailers().ok());
                    return Attempt::answered(head, Body::Streaming(flow), route);
                }
            };
            if body.is_end_stream() {
                return Attempt::answered(head, Body::Whole(start), route);
            }
            Box::pin(read_ahead(call, head, StreamingBody::new(call, body, &start), is_held)).await
        }
        Poll::Pending => {
            Box::pin(read_ahead(call, head, StreamingBody::new(call, body, &[]), is_held)).await
        }
    }
}

/// Whether a good answer that is no stream of events is held for its first content as one is.
fn is_awaited(call: &Call, head: &Parts, body: &ResponseBody) -> bool {
    let route = &call.route.policy;
    let is_timed = || {
        (route.timeout.first_token.is_some() || route.hedge.is_some())
            && call.view().asks_for_stream()
    };
    body.size_hint().exact().is_none()
        && (classify::is_padded_json(route, &head.headers) || is_timed())
        || call.early_head.as_ref().is_some_and(|early| early.is_committed())
}

async fn open_body(
    call: &Call,
    mut head: Parts,
    body: ResponseBody,
    sent_at: Instant,
    is_held: bool,
) -> Attempt {
    let mut flow = StreamingBody::opening(call, &head.headers, body, sent_at);
    first_content::wait(call, &mut head, &mut flow).await;
    read_ahead(call, head, flow, is_held).await
}

async fn read_ahead(
    call: &Call,
    head: Parts,
    mut flow: Box<StreamingBody>,
    is_held: bool,
) -> Attempt {
    let route = &call.route.policy;
    if is_held {
        let longest = if head.status.is_success() { MAX_HOLD } else { MAX_HOLD_OF_FAILURE };
        flow.hold(hold_until(call, longest), |flow| flow.held().len() >= classify::MAX_BODY).await;
    }
    match flow.into_body(|_| false) {
        Ok(body) => Attempt::answered(head, body, route),
        Err(error) => broken_body(route, &head, error),
    }
}

/// Where the policy says how to read the stream, or how long it may take to begin, the attempt lasts
/// until the first content.
async fn open_stream(
    call: &Call,
    mut head: Parts,
    body: ResponseBody,
    sent_at: Instant,
) -> Attempt {
    let route = &call.route.policy;
    // There must be room for an error event, should the stream be cut.
    head.headers.remove(CONTENT_LENGTH);
    let mut flow = StreamingBody::opening(call, &head.headers, body, sent_at);
    if route.awaits_content() || call.early_head.as_ref().is_some_and(|it| it.is_committed()) {
        first_content::wait(call, &mut head, &mut flow).await;
    }
    let failure = flow.events().filter(|it| !it.has_content()).and_then(|it| it.failure());
    let verdict = failure.cloned().unwrap_or_else(|| judge(route, head.status, &head.headers, &[]));
    let is_shown = |flow: &StreamingBody| {
        flow.events().is_some_and(|it| it.has_content())
            || first_content::must_show_preamble(call, flow)
    };
    match flow.into_body(is_shown) {
        Ok(body) => {
            let result = Ok(Response::from_parts(head, body));
            Attempt { result, verdict, injected: false, decoded: None }
        }
        Err(error) => Attempt::broken(error),
    }
}

fn hold_until(call: &Call, longest: Duration) -> Instant {
    let route = &call.route.policy;
    let until = Instant::now() + longest.min(route.timeout.attempt);
    // A write may be answered after its deadline, and its body deserves reading all the same.
    let is_cut = until > call.deadline() && send::pending(call, true).ends_with_call(route);
    if is_cut { call.deadline() } else { until }
}

/// A failure's head still says what kind it was; a success without its body is no success.
pub fn broken_body(route: &Route, head: &Parts, error: SendError) -> Attempt {
    let by_head = judge(route, head.status, &head.headers, &[]);
    let broken = Attempt::broken(error);
    if by_head.class == Class::Success { broken } else { Attempt { verdict: by_head, ..broken } }
}

fn judge(route: &Route, status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Verdict {
    classify::classify(route, &ResponseView { status, headers, body }, SystemTime::now)
}
