//! Cuts an exchange down to what a person needs in order to look for it: no credential, and only
//! the start of a body.

use bytes::Bytes;
use http::HeaderMap;

use crate::{
    durable::{capture, dead_letter::Redactor, queue::Routed},
    proxy::Call,
    store::Job,
};

const MAX_BODY: usize = 8 << 10;
const MAX_TARGET: usize = 2 << 10;
const MAX_HEADERS: usize = 32;
/// A body is masked whole, on a thread that has other calls to serve. A larger one is not kept.
const MAX_MASKED: usize = 256 << 10;
const NOT_KEPT: &str = "(too large to keep, or not text)";

pub fn mask(job: &mut Job, call: &Call) {
    let Some(request) = &mut job.request else { return };
    let (route, method, target) =
        (call.route.policy.clone(), call.method.clone(), call.target.clone());
    let redactor = Redactor::new(request, Some(&Routed { route, method, target }));

    let body = call.payload.bytes();
    (request.headers, request.body) = message(&redactor, &request.headers, body);
    request.trailers = HeaderMap::new();
    request.target = cut(redactor.target(&request.target), MAX_TARGET);
    if let Some(answer) = &mut job.progress.answer {
        let (headers, body) = capture::readable(answer);
        (answer.headers, answer.body) = message(&redactor, &headers, body.as_ref());
        answer.whole = true;
    }
}

fn message(redactor: &Redactor, headers: &HeaderMap, body: Option<&Bytes>) -> (HeaderMap, Bytes) {
    let body = body.filter(|body| body.len() <= MAX_MASKED);
    let body = body.and_then(|body| redactor.body(body, headers));
    let masked = redactor.headers(headers).into_iter().take(MAX_HEADERS);
    let masked =
        masked.filter(|(name, _)| name != "content-encoding").filter_map(|(name, value)| {
            Some((name.try_into().ok()?, cut(value, MAX_TARGET).try_into().ok()?))
        });
    (masked.collect(), body.map_or(NOT_KEPT.into(), |body| cut(body, MAX_BODY).into()))
}

fn cut(text: String, limit: usize) -> String {
    match text.len() > limit {
        true => format!("{}…", &text[..text.floor_char_boundary(limit)]),
        false => text,
    }
}
