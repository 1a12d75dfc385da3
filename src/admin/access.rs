//! Access control for the admin port.
//!
//! With `admin.token` set, all but metrics and health need it. Without one, a port that is bound to
//! loopback is open to this machine. On a port bound beyond loopback, a connection that arrives on
//! loopback is most likely `kubectl exec` or a port-forward, but may be a stranger's, relayed by a
//! mesh sidecar or a rootless container engine. So it gets [`Permission::Read`] only.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::{StatusCode, header::AUTHORIZATION, request::Parts, uri::Authority};
use subtle::ConstantTimeEq;

use super::{ApiError, port::Ends};
use crate::{
    policy::Secret,
    proxy::{Code, browser},
    server::Server,
};

const SET_BY_RELAYS: [&str; 6] = [
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-proto",
    "x-forwarded-client-cert",
    "x-real-ip",
];

/// What a group of routes requires of its callers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Permission {
    /// Metrics and health.
    Scrape,
    /// The page's own files, which hold no data.
    Files,
    /// Status, history and recent failures.
    Read,
    /// Any change, and reading a stored request.
    Write,
}

pub(super) async fn require(
    State((server, permission)): State<(Arc<Server>, Permission)>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    check_browser(&server, &head, permission)?;
    authorise(&server, &head, permission)?;
    Ok(next.run(Request::from_parts(head, body)).await)
}

fn check_browser(server: &Server, request: &Parts, permission: Permission) -> Result<(), ApiError> {
    let (snapshot, loopback) = (server.proxy.snapshot(), is_loopback(server.addresses.admin.ip()));
    let allow = &snapshot.policy.allow;
    Ok(match permission {
        // Prometheus and load balancers use whatever name their discovery gives them.
        Permission::Scrape if !loopback && !browser::is_from_browser(request) => Ok(()),
        // A link in an alert comes from another site.
        Permission::Files => browser::check_host(request, allow, loopback),
        _ => browser::check(request, allow, loopback),
    }?)
}

pub(super) fn authorise(
    server: &Server,
    request: &Parts,
    permission: Permission,
) -> Result<(), ApiError> {
    if matches!(permission, Permission::Scrape | Permission::Files) {
        return Ok(());
    }
    if let Some(token) = &server.proxy.snapshot().policy.admin.token {
        return check_token(request, token);
    }
    if is_loopback(server.addresses.admin.ip())
        || (permission == Permission::Read && seems_local(request))
    {
        return Ok(());
    }
    let message = "admin.listen reaches beyond loopback, so this needs admin.token in the policy.";
    Err(Code::Forbidden.because(message).into())
}

fn check_token(request: &Parts, token: &Secret) -> Result<(), ApiError> {
    let refuse = |message| Err(ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message));
    let header = request.headers.get(AUTHORIZATION);
    let given = header.and_then(|header| header.as_bytes().split_at_checked("Bearer ".len()));
    let Some((_, given)) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "))
    else {
        return refuse("This needs the admin token.");
    };
    // Comparing digests hides the token's length too. It is trimmed because a secret read from a
    // file often ends in a line break.
    let digest =
        |text: &[u8]| aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.trim_ascii());
    if digest(given).as_ref().ct_eq(digest(token.expose().as_bytes()).as_ref()).into() {
        return Ok(());
    }
    let peer = request.extensions.get::<Ends>().map(|ends| ends.peer.to_string());
    tracing::warn!(message = "wrong admin token", peer);
    refuse("That is not the admin token.")
}

fn seems_local(request: &Parts) -> bool {
    let ends = request.extensions.get::<Ends>();
    let host = browser::addressed_as(request).and_then(|host| host.parse::<Authority>().ok());
    let names_loopback = |host: Authority| {
        let name = host.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(is_loopback)
    };
    ends.is_some_and(|ends| is_loopback(ends.peer) && is_loopback(ends.local))
        && host.is_some_and(names_loopback)
        && !SET_BY_RELAYS.iter().any(|&name| request.headers.contains_key(name))
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}
