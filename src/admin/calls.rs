//! `/api/calls`: the story of each call that an id names, from memory and the store together.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Query, State, rejection::QueryRejection},
};
use serde::{Deserialize, Serialize};

use super::{ApiError, off_thread};
use crate::{
    durable::story,
    server::Server,
    store::{Death, Job, JobId, JobState, Resolution, Round, Time},
    telemetry::recent::{Failure, RECENT, Stage},
};

const MAX_CALLS: usize = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CallQuery {
    id: String,
}

#[derive(Serialize)]
pub(super) struct Stories {
    calls: Vec<Story>,
    /// False if the oldest dead letters were not searched.
    searched_all: bool,
}

/// It has at least one of the two. Where they differ, the record is right.
#[derive(Serialize)]
struct Story {
    recent: Option<Arc<Failure>>,
    record: Option<CallRecord>,
}

/// Nothing of the request, since this needs only the right to look.
#[derive(Serialize)]
struct CallRecord {
    id: JobId,
    correlation_id: String,
    upstream: String,
    route: String,
    stage: Stage,
    queued_at: Time,
    /// While it is queued, when it is next due. After that, when it ended.
    at: Time,
    was_queued: bool,
    is_sending: bool,
    is_dead_letter: bool,
    death: Option<Death>,
    history: Vec<Round>,
    resolution: Option<Resolution>,
}

pub(super) async fn find(
    State(server): State<Arc<Server>>,
    query: Result<Query<CallQuery>, QueryRejection>,
) -> Result<Json<Stories>, ApiError> {
    let Query(CallQuery { id }) = query?;
    let mut found = server.durable.search(&id, |_| true).await?;
    let named =
        move || Vec::from_iter(RECENT.newest_first().into_iter().filter(|it| it.is_known_as(&id)));
    let mut calls = Vec::new();
    for recent in off_thread(named).await?.into_iter().take(MAX_CALLS) {
        let mut record = None;
        if let Some(id) = recent.id.as_ref().and_then(|id| id.parse().ok()) {
            found.jobs.retain(|job| job.head.id != id);
            record = server.durable.record(id).await?.map(CallRecord::from);
        }
        calls.push(Story { recent: Some(recent), record });
    }
    calls
        .extend(found.jobs.into_iter().map(|job| Story { recent: None, record: Some(job.into()) }));
    Ok(Json(Stories { calls, searched_all: found.is_complete }))
}

impl From<Job> for CallRecord {
    fn from(job: Job) -> Self {
        let (stage, Job { head, progress, .. }) = (story::stage(&job), job);
        Self {
            stage,
            was_queued: !progress.was_live,
            is_sending: head.state == JobState::Sending,
            is_dead_letter: head.is_dead_letter(),
            id: head.id,
            correlation_id: progress.correlation_id,
            upstream: head.upstream,
            route: head.route,
            queued_at: head.queued_at,
            at: head.at,
            death: head.death,
            history: progress.history,
            resolution: progress.resolution,
        }
    }
}
