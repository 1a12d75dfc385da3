//! A dead letter as JSON, for an operator, who sees no credential.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::redact::Redactor;
use crate::{
    durable::{capture::readable, queue::Routed},
    policy::Policy,
    store::{Death, Job, JobHead, JobId, JobProgress, JobState, Round, Time},
};

/// A line in the list of dead letters.
#[derive(Clone, Serialize, Deserialize)]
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
    pub key: Option<String>,
    /// The spare or pool member that may have acted, if it is not the call's own upstream.
    pub sent_to: Option<String>,
    pub history: Vec<Round>,
    pub request: MaskedRequest,
    pub response: Option<MaskedResponse>,
}

#[derive(Serialize, Deserialize)]
pub struct MaskedRequest {
    pub method: String,
    pub host: Option<String>,
    pub target: String,
    pub headers: IndexMap<String, String>,
    /// Absent if it is not text.
    pub body: Option<String>,
    /// The body's fields, decoded, if it is a form.
    pub form: Option<Vec<(String, String)>>,
}

#[derive(Serialize, Deserialize)]
pub struct MaskedResponse {
    pub status: u16,
    pub headers: IndexMap<String, String>,
    /// Absent if it is not text, or was not kept.
    pub body: Option<String>,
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
        let routed = policy.upstream(&job.head.upstream).and_then(|it| Routed::of(it, &stored));
        let redactor = Redactor::new(&stored, routed.as_ref());
        let response = job.progress.answer.map(|answer| {
            let (headers, body) = readable(&answer);
            MaskedResponse {
                status: answer.status.as_u16(),
                headers: redactor.headers(&headers),
                body: body.and_then(|body| redactor.body(&body, &headers)),
            }
        });
        let body = redactor.body(&stored.body, &stored.headers);
        let request = MaskedRequest {
            form: body.as_ref().and_then(|body| redactor.form(body, &stored.headers)),
            target: redactor.target(&stored.target),
            headers: redactor.headers(&stored.headers),
            body,
            method: stored.method,
            host: stored.host,
        };
        let JobProgress { correlation_id, key_text: key, history, sends, .. } = job.progress;
        let sent_to = sends.unknown_at().filter(|&it| it != job.head.upstream).map(str::to_owned);
        let summary = job.head.into();
        Some(Self { summary, correlation_id, key, sent_to, history, request, response })
    }
}
