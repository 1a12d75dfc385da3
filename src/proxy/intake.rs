//! Turns a caller's request into a [`Call`], or refuses it, and its outcome into the response.

use std::{sync::Arc, time::Duration};

use http::{
    HeaderMap, HeaderValue, Request, Response, Version,
    header::{EXPECT, HOST, LOCATION, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};
use hyper::body::Incoming;

use super::{
    Body, Call, Code, LiveRoute, Payload, Port, Priority, Proxy, Refusal, Snapshot, Source,
    address, answer, browser, cors, headers, keyed, payload, pipeline, report, tunnel::Upgrade,
};

pub async fn handle(proxy: &Arc<Proxy>, port: &Port, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let origin = browser::allowed_origin(&head, &proxy.snapshot().policy.allow);
    let mut response = match origin.as_ref().and_then(|_| cors::preflight(&head)) {
        Some(response) => response,
        None if keyed::is_own_path(head.uri.path()) => {
            Box::pin(keyed::status(proxy, port, head)).await
        }
        None => serve(proxy, port, head, body).await,
    };
    if let Some(origin) = origin {
        cors::allow(response.headers_mut(), origin);
    }
    response
}

/// Answers a request that seawall has no room for.
pub async fn refuse(
    proxy: &Proxy,
    port: &Port,
    request: Request<Incoming>,
    refusal: Refusal,
) -> Response<Body> {
    let (head, body) = request.into_parts();
    let route = address::resolve(&proxy.snapshot(), port, &head.uri)
        .map(|address| proxy.route(address.upstream, &head.method, address.target.path()));
    turn_away(route.ok(), head.headers, body, refusal).await
}

async fn serve(proxy: &Arc<Proxy>, port: &Port, mut head: Parts, body: Incoming) -> Response<Body> {
    let accepted = accept(proxy, port, &mut head);
    let (mut call, seawall, limits) = match accepted {
        Ok(accepted) => accepted,
        Err((route, refusal)) => {
            return Box::pin(turn_away(route, head.headers, body, refusal)).await;
        }
    };
    match Payload::read(body, &call.route, &limits).await {
        Ok(payload) => call.set_payload(payload),
        Err(refusal) => return answer::finish(&call, report::refused(&call, refusal)),
    }

    let shared;
    let (call, shared) = if keyed::concerns(&call) {
        shared = keyed::share(call);
        (&*shared, Some(&shared))
    } else {
        (&call, None)
    };
    let hung_up = report::HungUp::unless_answered(call);
    let mut outcome = match shared {
        Some(call) => Box::pin(keyed::run(proxy, call)).await,
        None => pipeline::run(proxy, call).await,
    };
    hung_up.answered();

    if let Ok(response) = &mut outcome.result
        && outcome.source != Some(Source::Failover)
        && response.extensions().get::<keyed::OwnLocation>().is_none()
        && let Some(location) = response.headers_mut().get_mut(LOCATION)
        && let Some(seawall) = seawall.as_ref().and_then(|host| host.to_str().ok())
        && let Some(rewritten) = address::relocate(location, call, port, seawall)
    {
        *location = rewritten;
    }
    let response = answer::finish(call, outcome);
    if matches!(response.body(), Body::Whole(_))
        && let Some(unread) = call.payload.take_unread()
    {
        Box::pin(payload::drain(unread)).await;
    }
    response
}

type Accepted = (Call, Option<HeaderValue>, crate::policy::Limits);

/// On success, takes the headers out of `head`. Also gives the name by which seawall was called.
fn accept(
    proxy: &Proxy,
    port: &Port,
    head: &mut Parts,
) -> Result<Accepted, (Option<Arc<LiveRoute>>, Refusal)> {
    let snapshot = proxy.snapshot();
    let Snapshot { policy, .. } = &**snapshot;
    browser::check(head, &policy.allow, port.loopback).map_err(|refusal| (None, refusal))?;
    let address =
        address::resolve(&snapshot, port, &head.uri).map_err(|refusal| (None, refusal))?;
    let route = proxy.route(address.upstream, &head.method, address.target.path());
    let wishes = address::check_stays_inside(address.target.path())
        .and_then(|()| Wishes::read(head, policy.limits.head));
    let wishes = match wishes {
        Ok(wishes) => wishes,
        Err(refusal) => return Err((Some(route), refusal)),
    };

    let upgrade = wishes.websocket.then(|| Upgrade::take(proxy, head)).flatten();
    let mut headers = std::mem::take(&mut head.headers);
    let authority =
        || head.uri.authority().and_then(|authority| authority.as_str().try_into().ok());
    let seawall = headers.remove(HOST).or_else(authority);
    let user = policy.log.user_id_header.as_ref().and_then(|name| headers.get(name).cloned());
    headers::strip_hop_by_hop(&mut headers);
    if wishes.trailers {
        headers::accept_trailers(&mut headers);
    }
    if head.version == Version::HTTP_2 {
        headers::join_cookies(&mut headers);
    }

    let (method, empty) = (head.method.clone(), bytes::Bytes::new().into());
    let call = Call {
        priority: wishes.priority,
        timeout: wishes.timeout,
        user,
        upgrade,
        ..Call::new(proxy, route, address.host, method, address.target, headers, empty)
    };
    Ok((call, seawall, policy.limits.clone()))
}

/// What a request's headers ask of seawall itself.
#[derive(Default)]
struct Wishes {
    timeout: Option<Duration>,
    priority: Priority,
    websocket: bool,
    trailers: bool,
}

impl Wishes {
    fn read(head: &Parts, head_limit: usize) -> Result<Self, Refusal> {
        let mut wishes = Self::default();
        let mut size = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
        for (name, value) in &head.headers {
            size += name.as_str().len() + value.len() + ": \r\n".len();
            if name == headers::TIMEOUT {
                wishes.timeout = Some(parse_timeout(value)?);
            } else if name == headers::PRIORITY {
                wishes.priority = parse_priority(value)?;
            } else if name == UPGRADE {
                wishes.websocket = headers::has_token(&head.headers, name, "websocket");
            } else if name == TE {
                wishes.trailers = headers::has_token(&head.headers, name, "trailers");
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

fn parse_timeout(value: &HeaderValue) -> Result<Duration, Refusal> {
    let text = value.to_str().unwrap_or_default().trim().to_ascii_lowercase();
    let timeout = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    timeout.filter(|timeout| !timeout.is_zero()).ok_or_else(|| {
        Code::BadRequest.because("seawall-timeout must be a time above zero, such as 5s or 1500ms.")
    })
}

fn parse_priority(value: &HeaderValue) -> Result<Priority, Refusal> {
    let priority = value.to_str().unwrap_or_default().trim().parse();
    priority.map_err(|_| Code::BadRequest.because("seawall-priority must be high, normal or low."))
}

async fn turn_away(
    route: Option<Arc<LiveRoute>>,
    mut headers: HeaderMap,
    body: Incoming,
    refusal: Refusal,
) -> Response<Body> {
    // A caller that asked before sending its body is spared the upload.
    if !headers.contains_key(EXPECT) {
        payload::drain(body).await;
    }
    answer::refusal_response(route.as_deref(), &mut headers, refusal)
}
