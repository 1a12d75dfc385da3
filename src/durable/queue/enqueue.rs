//! `Prefer: respond-async`: accepts a call for the queue.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header::LOCATION};

use super::{reader, schedule, status};
use crate::{
    durable::{Durable, capture, story, whole_body},
    policy::Class,
    proxy::{Call, Code, Outcome, OwnLocation, ProxyError, Source, headers, repeats, report},
    store::{self, Error, Job, JobState, Key, Store, StoredRequest},
};

static PREFER: HeaderName = HeaderName::from_static("prefer");
static PREFERENCE_APPLIED: HeaderName = HeaderName::from_static("preference-applied");
const RESPOND_ASYNC: &str = "respond-async";

pub fn is_asked(call: &Call) -> bool {
    call.route.policy.queue.is_some()
        && headers::has_token(call.headers.get_all(&PREFER), RESPOND_ASYNC)
}

impl Durable {
    pub(in crate::durable) async fn enqueue(
        self: &Arc<Self>,
        call: &Arc<Call>,
        key: Option<Key>,
    ) -> Outcome {
        let job = match self.store.get().await {
            Ok(store) => self.job_of(store, call, key),
            Err(error) => Err(error.into()),
        };
        let mut job = match job {
            Ok(job) => job,
            Err(error) => return report::refused(call, error),
        };
        job.progress.holds_key = key.map(|_| job.ticket);
        job.request.iter_mut().for_each(|request| drop_preference(&mut request.headers));

        let owned = (Arc::clone(self), Arc::clone(call));
        self.detached(move |reply| async move {
            let (durable, call) = &owned;
            let add = |_| durable.add_job(job.clone(), key.as_ref());
            let earlier = match &key {
                Some(key) => durable.acquire(call, key, add).await,
                None => add(0).await.map(|_| None),
            };
            drop(reply.send(match earlier {
                Ok(Some(earlier)) => earlier,
                Ok(None) => {
                    story::note_accepted(&job);
                    receipt(&job, Source::Proxy)
                }
                Err(Error::Unsure(_)) => {
                    let message =
                        "seawall's store did not confirm the call, which may yet be sent.";
                    let error = Code::StoreUnavailable.because(message);
                    Outcome { unknown: true, ..report::refused(call, error) }
                }
                Err(error) => report::refused(call, error.into()),
            }));
        })
        .await
    }

    pub(in crate::durable) fn job_of(
        &self,
        store: &Store,
        call: &Call,
        key: Option<Key>,
    ) -> Result<Job, ProxyError> {
        whole_body(call)?;
        let mut job = self.record_of(call, key);
        job.progress.caller = reader::credential(store, &call.view());
        job.progress.doubtful_headers = reader::doubtful_headers(store, &call.view());
        Ok(job)
    }

    /// A job whose status no caller can read. It has no body if the call's was not held.
    pub(in crate::durable) fn record_of(&self, call: &Call, key: Option<Key>) -> Job {
        let (upstream, route) = (&call.route.upstream, &call.route.policy);
        let request = StoredRequest {
            method: call.method.to_string(),
            host: call.host.as_ref().map(ToString::to_string),
            target: call.rest().to_owned(),
            headers: call.headers.clone(),
            body: call.payload.bytes().cloned().unwrap_or_default(),
            trailers: call.payload.trailers().map(|it| *it).unwrap_or_default(),
        };
        let id = call.id.to_str().unwrap_or_default().to_owned();
        let nobody = store::Hash::default();
        let mut job = schedule::accepted(&upstream.name, route, request, nobody, id, self.now());
        (job.progress.key, job.progress.key_text) = (key, call.key_text().map(str::to_owned));
        job.progress.hold = repeats::coming_hold(call);
        job.progress.address = self.address_of(upstream).map(str::to_owned);
        job
    }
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
        Some(answer) => capture::replay(call, answer),
        None => report::refused(call, Code::IdempotencyConflict.because(message)),
    }
}

fn receipt(job: &Job, source: Source) -> Outcome {
    let mut response = status::response(job);
    *response.status_mut() = StatusCode::ACCEPTED;
    response.extensions_mut().insert(OwnLocation);
    let headers = response.headers_mut();
    headers.insert(&PREFERENCE_APPLIED, HeaderValue::from_static(RESPOND_ASYNC));
    if let Ok(location) = format!("{}{}", status::PATH, job.head.id).try_into() {
        headers.insert(LOCATION, location);
    }
    Outcome::new(Ok(response), Class::Success, Some(source))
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
