//! A job's status, for its caller, who sees the provider's answer whole.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{
    HeaderMap, HeaderValue, Method, Response,
    header::{CACHE_CONTROL, CONTENT_TYPE},
    request::Parts,
};
use indexmap::IndexMap;
use serde::Serialize;

use crate::{
    classify::RequestView,
    durable::{Durable, capture::readable, queue::reader},
    policy::Class,
    proxy::{Body, Code, Outcome, Port, ProxyError, Source, browser, headers, response},
    store::{Death, Job, JobId, JobState, Resolution, Round, Time},
};

pub const PATH: &str = "/_seawall/queue/";

/// The answer to an enqueue, and to a GET of its `Location`.
#[derive(Serialize)]
struct JobStatus {
    id: JobId,
    state: JobState,
    queued_at: Time,
    expires_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_attempt_at: Option<Time>,
    attempts: u32,
    #[serde(flatten)]
    death: Option<Death>,
    history: Vec<Round>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resolution: Option<Resolution>,
    #[serde(skip_serializing_if = "Option::is_none")]
    response: Option<LatestResponse>,
}

#[derive(Serialize)]
struct LatestResponse {
    status: u16,
    headers: IndexMap<String, String>,
    /// Absent if it is not text, or was not kept.
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

pub fn is_status_path(path: &str) -> bool {
    path.starts_with(PATH)
}

impl Durable {
    /// Answers a GET of the `Location` that came with a 202.
    pub async fn job_status(&self, port: &Port, mut head: Parts) -> Response<Body> {
        match self.find_job(port, &head).await {
            Ok(job) => {
                let id = headers::ensure_correlation_id(&mut head.headers);
                let outcome = Outcome::new(Ok(response(&job)), Class::Success, Some(Source::Proxy));
                response::render(None, &id, outcome)
            }
            Err(error) => response::error_response(None, &mut head.headers, error),
        }
    }

    async fn find_job(&self, port: &Port, head: &Parts) -> Result<Job, ProxyError> {
        browser::check(head, &self.proxy.snapshot().policy.allow, port.loopback)?;
        if head.method != Method::GET {
            return Err(Code::BadRequest.because("A queued call's status is read with GET."));
        }
        // Someone else's job is not told apart from none.
        let missing = || {
            Code::NotFound
                .because("No queued call has this id and credential, or it is no longer kept.")
        };
        let target = head.uri.path_and_query().ok_or_else(missing)?;
        let id = target.path().strip_prefix(PATH).and_then(|id| id.parse().ok());
        let (id, store) = id.zip(self.store.opened()).ok_or_else(missing)?;
        let unreadable =
            |_| Code::StoreUnavailable.because("seawall's store cannot be read just now.");
        let job = store.job(id, false).await.map_err(unreadable)?.ok_or_else(missing)?;

        let snapshot = self.proxy.snapshot();
        let routes = &snapshot.policy.upstream(&job.head.upstream).ok_or_else(missing)?.routes;
        let own = routes.iter().filter(|route| *route.name == job.head.route);
        let is_caller = own.chain(routes.first()).any(|route| {
            let view = RequestView::new(route, &head.method, target, &head.headers, None);
            reader::may_read(store, route, &view, &job.progress)
        });
        is_caller.then_some(job).ok_or_else(missing)
    }
}

pub fn response(job: &Job) -> Response<Body> {
    let json = serde_json::to_vec(&JobStatus::from(job)).unwrap_or_default();
    let mut response = Response::new(Body::Whole(json.into()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

impl From<&Job> for JobStatus {
    fn from(Job { head, progress, .. }: &Job) -> Self {
        let response = progress.answer.as_ref().map(|answer| {
            let (headers, body) = readable(answer);
            let text = body.as_ref().and_then(|body| String::from_utf8(body.to_vec()).ok());
            let binary = body.filter(|_| text.is_none()).map(|body| BASE64_STANDARD.encode(body));
            let (status, headers) = (answer.status.as_u16(), joined(&headers));
            LatestResponse { status, headers, body: text, body_base64: binary }
        });
        let is_in_line = head.state == JobState::Sending && !progress.sending;
        Self {
            id: head.id,
            state: if is_in_line { JobState::Queued } else { head.state },
            queued_at: head.queued_at,
            expires_at: progress.expires,
            next_attempt_at: (head.state == JobState::Queued).then_some(head.at),
            attempts: progress.history.iter().map(|round| round.attempts).sum(),
            death: head.death.clone(),
            history: progress.history.clone(),
            resolution: progress.resolution,
            response,
        }
    }
}

fn joined(headers: &HeaderMap) -> IndexMap<String, String> {
    let field = |name| {
        let values = headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
        (ToString::to_string(name), values.collect::<Vec<_>>().join(", "))
    };
    headers.keys().map(field).collect()
}
