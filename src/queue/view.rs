//! A job as JSON: for its caller, who sees the answer whole, and for an operator, who sees no
//! credential.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{
    HeaderMap,
    header::{CONTENT_ENCODING, CONTENT_LENGTH},
};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Routed, redact::Redactor};
use crate::{
    classify,
    policy::Policy,
    store::{Death, Job, JobHead, JobId, JobState, Round, StoredResponse, Time},
};

/// The answer to an enqueue, and to a GET of its `Location`.
#[derive(Serialize)]
pub struct Status {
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
    response: Option<Response>,
}

/// A line in the list of dead letters.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub id: JobId,
    pub upstream: String,
    pub route: String,
    pub queued_at: Time,
    pub died_at: Time,
    #[serde(flatten)]
    pub death: Option<Death>,
}

#[derive(Serialize, Deserialize)]
pub struct Letter {
    #[serde(flatten)]
    pub summary: Summary,
    pub correlation_id: String,
    pub history: Vec<Round>,
    pub request: Request,
    pub response: Option<Response>,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub method: String,
    pub host: Option<String>,
    pub target: String,
    pub headers: IndexMap<String, String>,
    /// Absent if it is not text.
    pub body: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Response {
    pub status: u16,
    pub headers: IndexMap<String, String>,
    /// Absent if it is not text, or was not kept.
    pub body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

impl From<&Job> for Status {
    fn from(Job { head, progress, .. }: &Job) -> Self {
        let response = progress.answer.as_ref().map(|answer| {
            let (headers, body) = readable(answer);
            let text = body.as_ref().and_then(|body| String::from_utf8(body.to_vec()).ok());
            let binary = body.filter(|_| text.is_none()).map(|body| BASE64_STANDARD.encode(body));
            let (status, headers) = (answer.status.as_u16(), joined(&headers));
            Response { status, headers, body: text, body_base64: binary }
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
            response,
        }
    }
}

impl From<JobHead> for Summary {
    fn from(head: JobHead) -> Self {
        let JobHead { id, upstream, route, queued_at, at, death, .. } = head;
        Self { id, upstream, route, queued_at, died_at: at, death }
    }
}

impl Letter {
    /// `None` unless the job is dead and was read with its request.
    pub fn of(job: Job, policy: &Policy) -> Option<Self> {
        let stored = job.request.filter(|_| job.head.state == JobState::Dead)?;
        let routed = Routed::find(policy, &job.head.upstream, &stored);
        let redactor = Redactor::new(&stored, routed.as_ref());
        let response = job.progress.answer.map(|answer| {
            let (headers, body) = readable(&answer);
            Response {
                status: answer.status.as_u16(),
                headers: redactor.headers(&headers),
                body: body.and_then(|body| redactor.body(&body, &headers)),
                body_base64: None,
            }
        });
        let request = Request {
            target: redactor.target(&stored.target),
            headers: redactor.headers(&stored.headers),
            body: redactor.body(&stored.body, &stored.headers),
            method: stored.method,
            host: stored.host,
        };
        let (correlation_id, history) = (job.progress.correlation_id, job.progress.history);
        Some(Self { summary: job.head.into(), correlation_id, history, request, response })
    }
}

/// The answer without its `Content-Encoding`, if it is whole and can be decoded within bounds.
pub fn decoded(answer: &StoredResponse) -> Option<StoredResponse> {
    const MAX_DECODED: usize = 32 << 20;
    let body = classify::decode_whole(&answer.headers, &answer.body, MAX_DECODED);
    let mut plain = StoredResponse { body: body.filter(|_| answer.whole)?, ..answer.clone() };
    plain.headers.remove(CONTENT_ENCODING);
    plain.headers.remove(CONTENT_LENGTH);
    Some(plain)
}

/// Decompressed, where that can be done.
fn readable(answer: &StoredResponse) -> (HeaderMap, Option<Bytes>) {
    let StoredResponse { headers, whole, body, .. } =
        decoded(answer).unwrap_or_else(|| answer.clone());
    (headers, whole.then_some(body))
}

fn joined(headers: &HeaderMap) -> IndexMap<String, String> {
    let field = |name| {
        let values = headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
        (ToString::to_string(name), values.collect::<Vec<_>>().join(", "))
    };
    headers.keys().map(field).collect()
}
