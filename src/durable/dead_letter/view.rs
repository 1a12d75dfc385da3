//! A dead letter as JSON, for an operator, who sees no credential.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::redact::Redactor;
use crate::{
    durable::{capture::readable, queue::Routed},
    policy::Policy,
    store::{Death, Job, JobHead, JobId, JobState, Round, Time},
};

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
        let request = MaskedRequest {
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
