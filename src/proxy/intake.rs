//! Turns a caller's request into a [`Call`], or refuses it.

use std::{sync::Arc, time::Duration};

use http::{
    HeaderValue, Method, Response, Version,
    header::{EXPECT, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};
use hyper::body::Incoming;
use tokio::time::Instant;

use super::{
    Body, Call, Code, LiveRoute, Port, Priority, Proxy, ProxyError, ReplayBody, Snapshot, address,
    browser, headers, replay_body, report, response, tunnel::Upgrade,
};
use crate::{policy::Mode, util::Digest};

/// What a head says of a call that has yet to be let in.
pub struct Preview {
    pub route: Arc<LiveRoute>,
    pub credential: Digest,
    pub wait_until: Instant,
}

/// `None` for a head that names no upstream or is malformed. Nothing is counted or logged.
pub fn preview(proxy: &Proxy, port: &Port, head: Parts) -> Option<Preview> {
    let snapshot = proxy.snapshot();
    let address = address::resolve(&snapshot, port, &head.uri).ok()?;
    let route = proxy.route(address.upstream, &head.method, address.target.path());
    let options = RequestOptions::read(&head, snapshot.policy.limits.head, route.policy.mode);
    let (Parts { method, headers, .. }, empty) = (head, bytes::Bytes::new().into());
    let mut call = Call::untraced(proxy, route, None, method, address.target, headers, empty);
    call.timeout = options.ok()?.timeout;
    let (credential, wait_until) = (call.view().credential(), call.wait_until());
    Some(Preview { route: Arc::clone(&call.route), credential, wait_until })
}

/// Checks the head, finds the route and keeps the body. The error is the caller's answer.
///
/// `no_room` is the error for a request that is not to be served, whatever it asks.
pub async fn receive(
    proxy: &Proxy,
    port: &Port,
    mut head: Parts,
    body: Incoming,
    no_room: Option<ProxyError>,
) -> Result<Box<Call>, Response<Body>> {
    let (accepted, limits) = {
        let snapshot = proxy.snapshot();
        (accept(proxy, &snapshot, port, &mut head, no_room), (&snapshot.policy.limits).into())
    };
    let mut call = match accepted {
        Ok(call) => call,
        Err((route, error)) => {
            // A caller that asked before sending its body is spared the upload.
            if !head.headers.contains_key(EXPECT) {
                Box::pin(replay_body::drain(body)).await;
            }
            return Err(response::error_response(route.as_deref(), &mut head.headers, error));
        }
    };
    match ReplayBody::read(body, &call, limits).await {
        Ok(payload) => call.set_payload(payload),
        Err(error) => return Err(response::finish(&call, report::refused(&call, error))),
    }
    Ok(call)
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
    let mut route = proxy.route(address.upstream, &head.method, address.target.path());
    let mode = route.policy.mode;
    if mode == Mode::Observe {
        route = proxy.observed(address.upstream, &route);
    }
    let options = no_room
        .map_or_else(|| address::check_stays_inside(address.target.path()), Err)
        .and_then(|()| check_method(&head.method, &route))
        .and_then(|()| RequestOptions::read(head, policy.limits.head, mode));
    let options = match options {
        Ok(options) => options,
        Err(refusal) => return Err((Some(route), refusal)),
    };

    let upgrade = options.websocket.then(|| Upgrade::take(proxy, head)).flatten();
    let mut headers = std::mem::take(&mut head.headers);
    let user = policy.log.user_id_header.as_ref().and_then(|name| headers.get(name).cloned());
    headers::strip_hop_by_hop(&mut headers);
    if options.trailers {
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
    (call.priority, call.timeout) = (options.priority, options.timeout);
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
    fn read(head: &Parts, head_limit: usize, mode: Mode) -> Result<Self, ProxyError> {
        let mut options = Self::default();
        let mut size = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
        for (name, value) in &head.headers {
            size += name.as_str().len() + value.len() + ": \r\n".len();
            if name == headers::TIMEOUT && mode == Mode::Enforce {
                options.timeout = Some(parse_timeout(value)?);
            } else if name == headers::PRIORITY && mode == Mode::Enforce {
                options.priority = parse_priority(value)?;
            } else if name == UPGRADE {
                options.websocket |= headers::has_token([value], "websocket");
            } else if name == TE {
                options.trailers |= headers::has_token([value], "trailers");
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
        Ok(options)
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
