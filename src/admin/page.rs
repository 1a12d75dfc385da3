//! The status page's files, built into the binary. They hold no data: the page calls the API.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    response::{Html, IntoResponse, Response},
    routing::get,
};
use http::{
    HeaderName, HeaderValue,
    header::{
        CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY,
        X_CONTENT_TYPE_OPTIONS,
    },
    request::Parts,
};

use super::access::{self, Permission};
use crate::server::Server;

/// Trusted types turn any string that is handed to an HTML sink into an error.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! files {
    ($($name:literal: $kind:expr),* $(,)?) => {
        [$((concat!("/page/", $name), $kind, include_str!(concat!("page/", $name)))),*]
    };
}

pub(super) fn routes() -> Router<Arc<Server>> {
    let files = files! {
        "icon.svg": "image/svg+xml",
        "style.css": "text/css; charset=utf-8",
        "api.js": SCRIPT,
        "charts.js": SCRIPT,
        "dialogs.js": SCRIPT,
        "dom.js": SCRIPT,
        "exchange.js": SCRIPT,
        "failures.js": SCRIPT,
        "format.js": SCRIPT,
        "letters.js": SCRIPT,
        "main.js": SCRIPT,
        "pager.js": SCRIPT,
        "report.js": SCRIPT,
        "start.js": SCRIPT,
        "story.js": SCRIPT,
        "unknown.js": SCRIPT,
        "upstreams.js": SCRIPT,
    };
    files.into_iter().fold(Router::new().route("/", get(index)), |router, (path, kind, text)| {
        router.route(path, get(([(CONTENT_TYPE, kind)], text)))
    })
}

/// An unauthorised caller gets the error's status, but still the page, which asks for the token.
async fn index(State(server): State<Arc<Server>>, request: Parts) -> Response {
    let page = Html(include_str!("page/index.html"));
    match access::authorise(&server, &request, Permission::Read) {
        Ok(()) => page.into_response(),
        Err(refusal) => refusal.with_body(page),
    }
}

/// Adds security headers. Every response gets them, since a browser can be pointed at any path.
pub(super) async fn harden(mut response: Response) -> Response {
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
