//! Turns a caller's request into a [`Call`], or refuses it, and its outcome into the response.

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, Either, FutureExt, ready};
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, Version,
    header::{EXPECT, HOST, LOCATION, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};
use hyper::body::Incoming;

use super::{
    Body, Call, Code, LiveRoute, Outcome, Port, Priority, Proxy, ProxyError, ReplayBody, Snapshot,
    Source, address, answer, browser, cors, headers, keyed, pipeline,
    replay_body::{self, BodyLimits},
    report,
    tunnel::Upgrade,
};

/// A request whose head has been read. It is small, as every future that holds it is moved whole.
pub struct InboundRequest {
    kind: Kind,
    /// A front end that is due CORS headers.
    origin: Option<Box<HeaderValue>>,
}

enum Kind {
    Call {
        call: Box<Call>,
        body: Incoming,
        limits: BodyLimits,
    },
    /// One that seawall answers itself.
    Other(BoxFuture<'static, Response<Body>>),
}

impl InboundRequest {
    /// `no_room` is the refusal for a request that is not to be served, whatever it asks.
    pub fn new(
        proxy: &Arc<Proxy>,
        port: &Port,
        request: Request<Incoming>,
        no_room: Option<ProxyError>,
    ) -> Self {
        let (mut head, body) = request.into_parts();
        let snapshot = proxy.snapshot();
        let origin = browser::allowed_origin(&head, &snapshot.policy.allow).map(Box::new);
        let kind = if let Some(response) = origin.as_ref().and_then(|_| cors::preflight(&head)) {
            Kind::Other(Box::pin(async { response }))
        } else if keyed::is_own_path(head.uri.path()) {
            let (proxy, port) = (Arc::clone(proxy), port.clone());
            Kind::Other(Box::pin(async move { keyed::status(&proxy, &port, head).await }))
        } else {
            match accept(proxy, &snapshot, port, &mut head, no_room) {
                Ok(call) => Kind::Call { call, body, limits: (&snapshot.policy.limits).into() },
                Err((route, why)) => {
                    Kind::Other(Box::pin(turn_away(route, head.headers, body, why)))
                }
            }
        };
        Self { kind, origin }
    }

    pub async fn answer(self, proxy: &Arc<Proxy>, port: &Port) -> Response<Body> {
        let mut response = match self.kind {
            Kind::Other(answering) => answering.await,
            Kind::Call { mut call, body, limits } => 'call: {
                match ReplayBody::read(body, &call.route, limits).await {
                    Ok(payload) => call.set_payload(payload),
                    Err(why) => break 'call answer::finish(&call, report::refused(&call, why)),
                }
                if keyed::concerns(&call) {
                    Box::pin(answer_keyed(proxy, port, call)).await
                } else {
                    let hung_up = report::HungUp::unless_answered(&call);
                    let outcome = pipeline::run(proxy, &call).await;
                    hung_up.answered();
                    respond(&call, port, outcome).await
                }
            }
        };
        if let Some(origin) = self.origin {
            cors::allow(response.headers_mut(), *origin);
        }
        response
    }
}

async fn answer_keyed(proxy: &Arc<Proxy>, port: &Port, call: Box<Call>) -> Response<Body> {
    let call = keyed::share(*call);
    let hung_up = report::HungUp::unless_answered(&call);
    let outcome = keyed::run(proxy, &call).await;
    hung_up.answered();
    respond(&call, port, outcome).await
}

/// Ready at once, unless the provider left some of the request unread.
fn respond(
    call: &Call,
    port: &Port,
    mut outcome: Outcome,
) -> impl Future<Output = Response<Body>> + use<> {
    if let Ok(response) = &mut outcome.result
        && outcome.source != Some(Source::Failover)
        && response.extensions().get::<keyed::OwnLocation>().is_none()
        && let Some(location) = response.headers_mut().get_mut(LOCATION)
        && let Some(rewritten) = address::relocate(location, call, port)
    {
        *location = rewritten;
    }
    let response = answer::finish(call, outcome);
    let is_over = matches!(response.body(), Body::Whole(_));
    match is_over.then(|| call.payload.take_unread()).flatten() {
        None => Either::Left(ready(response)),
        Some(unread) => Either::Right(Box::pin(replay_body::drain(unread).map(|()| response))),
    }
}

/// On success, takes the headers out of `head`.
fn accept(
    proxy: &Proxy,
    snapshot: &Snapshot,
    port: &Port,
    head: &mut Parts,
    no_room: Option<ProxyError>,
) -> Result<Box<Call>, (Option<Arc<LiveRoute>>, ProxyError)> {
    let policy = &snapshot.policy;
    browser::check(head, &policy.allow, port.loopback).map_err(|refusal| (None, refusal))?;
    let address = address::resolve(snapshot, port, &head.uri).map_err(|refusal| (None, refusal))?;
    let route = proxy.route(address.upstream, &head.method, address.target.path());
    let wishes = no_room
        .map_or_else(|| address::check_stays_inside(address.target.path()), Err)
        .and_then(|()| check_method(&head.method, &route))
        .and_then(|()| RequestOptions::read(head, policy.limits.head));
    let wishes = match wishes {
        Ok(wishes) => wishes,
        Err(refusal) => return Err((Some(route), refusal)),
    };

    let upgrade = wishes.websocket.then(|| Upgrade::take(proxy, head)).flatten();
    let mut headers = std::mem::take(&mut head.headers);
    let user = policy.log.user_id_header.as_ref().and_then(|name| headers.get(name).cloned());
    headers::strip_hop_by_hop(&mut headers);
    if wishes.trailers {
        headers::accept_trailers(&mut headers);
    }
    if head.version == Version::HTTP_2 {
        headers::join_cookies(&mut headers);
    }
    if let Some(Ok(authority)) = head.uri.authority().map(|it| it.as_str().try_into()) {
        headers.insert(HOST, authority);
    }

    let (method, empty) = (head.method.clone(), bytes::Bytes::new().into());
    let call = Call::new(proxy, route, address.host, method, address.target, headers, empty);
    let mut call = Box::new(call);
    (call.priority, call.timeout) = (wishes.priority, wishes.timeout);
    (call.user, call.upgrade, call.is_bare) = (user, upgrade, address.is_bare);
    Ok(call)
}

fn check_method(method: &Method, route: &LiveRoute) -> Result<(), ProxyError> {
    let why = match *method {
        Method::CONNECT => "seawall opens no tunnels. Set it as the SDK's base URL instead.",
        Method::TRACE if !route.policy.headers.is_empty() => {
            "TRACE is refused here: its answer would show the headers that the policy adds."
        }
        _ => return Ok(()),
    };
    Err(Code::BadRequest.because(why))
}

/// What a request's headers ask of seawall itself.
#[derive(Default)]
struct RequestOptions {
    timeout: Option<Duration>,
    priority: Priority,
    websocket: bool,
    trailers: bool,
}

impl RequestOptions {
    fn read(head: &Parts, head_limit: usize) -> Result<Self, ProxyError> {
        let mut wishes = Self::default();
        let mut size = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
        for (name, value) in &head.headers {
            size += name.as_str().len() + value.len() + ": \r\n".len();
            if name == headers::TIMEOUT {
                wishes.timeout = Some(parse_timeout(value)?);
            } else if name == headers::PRIORITY {
                wishes.priority = parse_priority(value)?;
            } else if name == UPGRADE {
                wishes.websocket |= headers::has_token([value], "websocket");
            } else if name == TE {
                wishes.trailers |= headers::has_token([value], "trailers");
            } else if name == TRANSFER_ENCODING
                && !value.as_bytes().eq_ignore_ascii_case(b"chunked")
            {
                return Err(Code::BadRequest.because("The only Transfer-Encoding read is chunked."));
            }
        }
        if size > head_limit {
            let message = format!("The request's head is over limits.head, {head_limit} bytes.");
            return Err(Code::HeadTooLarge.because(message));
        }
        Ok(wishes)
    }
}

fn parse_timeout(value: &HeaderValue) -> Result<Duration, ProxyError> {
    let text = value.to_str().unwrap_or_default().trim().to_ascii_lowercase();
    let timeout = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    timeout.filter(|timeout| !timeout.is_zero()).ok_or_else(|| {
        Code::BadRequest.because("seawall-timeout must be a time above zero, such as 5s or 1500ms.")
    })
}

fn parse_priority(value: &HeaderValue) -> Result<Priority, ProxyError> {
    let priority = value.to_str().unwrap_or_default().trim().parse();
    priority.map_err(|_| Code::BadRequest.because("seawall-priority must be high, normal or low."))
}

async fn turn_away(
    route: Option<Arc<LiveRoute>>,
    mut headers: HeaderMap,
    body: Incoming,
    refusal: ProxyError,
) -> Response<Body> {
    // A caller that asked before sending its body is spared the upload.
    if !headers.contains_key(EXPECT) {
        replay_body::drain(body).await;
    }
    answer::refusal_response(route.as_deref(), &mut headers, refusal)
}
