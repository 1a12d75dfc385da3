//! `Prefer: respond-async`: accepts a call for the queue, and tells its caller how it stands.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, LOCATION},
    request::Parts,
};

use super::{copy, detached, key, once, stored};
use crate::{
    classify::RequestView,
    policy::Class,
    proxy::{
        Body, Call, Code, Outcome, Port, Proxy, ProxyError, Source, answer, browser, headers,
        report,
    },
    queue::{self, Status},
    store::{Error, Job, JobState, Key, Store, Time},
};

static PREFER: HeaderName = HeaderName::from_static("prefer");
static PREFERENCE_APPLIED: HeaderName = HeaderName::from_static("preference-applied");
const RESPOND_ASYNC: &str = "respond-async";
const STATUS_PATH: &str = "/_seawall/queue/";

/// Marks an answer whose `Location` is seawall's and not the provider's.
#[derive(Clone, Copy)]
pub struct OwnLocation;

pub fn is_asked(call: &Call) -> bool {
    call.route.policy.queue.is_some()
        && headers::has_token(call.headers.get_all(&PREFER), RESPOND_ASYNC)
}

pub async fn enqueue(proxy: &Arc<Proxy>, call: &Arc<Call>, key: Option<Key>) -> Outcome {
    let job = match proxy.queue.store().get().await {
        Ok(store) => job(proxy, store, call, key),
        Err(error) => Err(error.into()),
    };
    let mut job = match job {
        Ok(job) => job,
        Err(refusal) => return report::refused(call, refusal),
    };
    job.progress.holds_key = key.map(|_| job.ticket);
    job.request.iter_mut().for_each(|request| drop_preference(&mut request.headers));

    let owned = (Arc::clone(proxy), Arc::clone(call));
    detached(proxy, move |reply| async move {
        let (proxy, call) = &owned;
        let add = || proxy.queue.add(job.clone(), key.as_ref());
        let earlier = match &key {
            Some(key) => once::acquire(proxy, call, key, add).await,
            None => add().await.map(|_| None),
        };
        drop(reply.send(match earlier {
            Ok(earlier) => earlier.unwrap_or_else(|| receipt(&job, Source::Proxy)),
            Err(Error::Unsure(_)) => {
                let message = "seawall's store did not confirm the call, which may yet be sent.";
                let refusal = Code::StoreUnavailable.because(message);
                Outcome { unknown: true, ..report::refused(call, refusal) }
            }
            Err(error) => report::refused(call, error.into()),
        }));
    })
    .await
}

pub fn job(proxy: &Proxy, store: &Store, call: &Call, key: Option<Key>) -> Result<Job, ProxyError> {
    let (upstream, route) = (&call.route.upstream.name, &call.route.policy);
    let caller = key::presentable(store, route, &call.view());
    let id = call.id.to_str().unwrap_or_default().to_owned();
    let mut job = queue::accepted(upstream, route, stored(call)?, caller, id, Time::now());
    job.progress.key = key;
    job.progress.address = key::address(proxy, &call.route.upstream).map(str::to_owned);
    Ok(job)
}

/// For a repeat of a call that was queued.
pub fn replay(call: &Call, job: Option<Job>) -> Outcome {
    let answer = match job {
        Some(job) if is_asked(call) => return receipt(&job, Source::Replay),
        // This caller would take a 202 for the provider's answer.
        job => {
            job.filter(|job| job.head.state == JobState::Done).and_then(|job| job.progress.answer)
        }
    };
    let message = "An earlier copy of this call was queued and has no result yet, so this one was \
                   not sent. Repeat it with `Prefer: respond-async` to see how it stands.";
    match answer {
        Some(answer) => copy::replay(call, answer),
        None => report::refused(call, Code::IdempotencyConflict.because(message)),
    }
}

pub fn is_own_path(path: &str) -> bool {
    path.starts_with(STATUS_PATH)
}

/// Answers a GET of the `Location` that came with a 202.
pub async fn status(proxy: &Proxy, port: &Port, mut head: Parts) -> Response<Body> {
    match find(proxy, port, &head).await {
        Ok(job) => {
            let id = headers::ensure_correlation_id(&mut head.headers);
            let outcome = Outcome::new(Ok(describe(&job)), Class::Success, Some(Source::Proxy));
            answer::render(None, &id, outcome)
        }
        Err(refusal) => answer::refusal_response(None, &mut head.headers, refusal),
    }
}

async fn find(proxy: &Proxy, port: &Port, head: &Parts) -> Result<Job, ProxyError> {
    browser::check(head, &proxy.snapshot().policy.allow, port.loopback)?;
    if head.method != Method::GET {
        return Err(Code::BadRequest.because("A queued call's status is read with GET."));
    }
    // Someone else's job is not told apart from none.
    let missing = || {
        Code::NotFound
            .because("No queued call has this id and credential, or it is no longer kept.")
    };
    let target = head.uri.path_and_query().ok_or_else(missing)?;
    let id = target.path().strip_prefix(STATUS_PATH).and_then(|id| id.parse().ok());
    let (id, store) = id.zip(proxy.queue.store().opened()).ok_or_else(missing)?;
    let unreadable = |_| Code::StoreUnavailable.because("seawall's store cannot be read just now.");
    let job = store.job(id, false).await.map_err(unreadable)?.ok_or_else(missing)?;

    let snapshot = proxy.snapshot();
    let routes = &snapshot.policy.upstream(&job.head.upstream).ok_or_else(missing)?.routes;
    let own = routes.iter().filter(|route| *route.name == job.head.route);
    let is_caller = own.chain(routes.first()).any(|route| {
        let view = RequestView::new(route, &head.method, target, &head.headers, None);
        key::presentable(store, route, &view) == job.progress.caller
    });
    is_caller.then_some(job).ok_or_else(missing)
}

fn receipt(job: &Job, source: Source) -> Outcome {
    let mut response = describe(job);
    *response.status_mut() = StatusCode::ACCEPTED;
    response.extensions_mut().insert(OwnLocation);
    let headers = response.headers_mut();
    headers.insert(&PREFERENCE_APPLIED, HeaderValue::from_static(RESPOND_ASYNC));
    if let Ok(location) = format!("{STATUS_PATH}{}", job.head.id).try_into() {
        headers.insert(LOCATION, location);
    }
    Outcome::new(Ok(response), Class::Success, Some(source))
}

fn describe(job: &Job) -> Response<Body> {
    let json = serde_json::to_vec(&Status::from(job)).unwrap_or_default();
    let mut response = Response::new(Body::Whole(json.into()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// seawall has met this preference. A provider that met it too would answer with a receipt.
fn drop_preference(request: &mut HeaderMap) {
    let all = request.get_all(&PREFER).iter().flat_map(headers::tokens);
    let others =
        Vec::from_iter(all.filter(|it| !it.eq_ignore_ascii_case(RESPOND_ASYNC.as_bytes())));
    match HeaderValue::from_bytes(&others.join(&b", "[..])) {
        Ok(rest) if !rest.is_empty() => request.insert(&PREFER, rest),
        _ => request.remove(&PREFER),
    };
}
