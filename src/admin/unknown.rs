//! `/api/unknown`: writes that may or may not have happened, and a person's verdict on them.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    extract::{
        Path, Query, State,
        rejection::{JsonRejection, PathRejection, QueryRejection},
    },
    routing::{get, post},
};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{ApiError, off_thread, page_size, port::Ends};
use crate::{
    durable::{
        dead_letter::{Letter, MAX_BATCH},
        unknown::{Finding, Page},
    },
    server::Server,
    store::{Cursor, JobId},
    telemetry::Scrape,
};

/// Verdicts that are recorded at once, and so share a commit.
const AT_ONCE: usize = 16;

type Answer<T> = Result<Json<T>, ApiError>;

pub(super) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/api/unknown", get(list))
        .route("/api/unknown/{id}", get(show))
        .route("/api/unknown/resolve", post(resolve))
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnknownQuery {
    /// Any of a call's ids.
    pub id: Option<String>,
    pub upstream: Option<String>,
    pub limit: Option<usize>,
    pub after: Option<Cursor>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resolve {
    pub ids: Vec<JobId>,
    pub verdict: Ruling,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ruling {
    Happened,
    DidNotHappen,
    Dismissed,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Resolved {
    pub resolved: u64,
    /// Not on the list, or no longer.
    pub missed: Vec<JobId>,
}

async fn list(
    State(server): State<Arc<Server>>,
    query: Result<Query<UnknownQuery>, QueryRejection>,
) -> Answer<Page> {
    let (Query(UnknownQuery { id, upstream, limit, after }), durable) = (query?, &server.durable);
    let limit = page_size(limit)?;
    durable.store.open_if_present().await;
    let Some(id) = id else {
        return Ok(Json(durable.unknown_page(upstream.as_deref(), after, limit).await?));
    };
    let mut outcomes = durable.unknown_known_as(&id).await?;
    outcomes.retain(|entry| upstream.as_ref().is_none_or(|name| *name == entry.upstream));
    Ok(Json(Page { total: outcomes.len() as u64, outcomes, next: None }))
}

async fn show(
    State(server): State<Arc<Server>>,
    id: Result<Path<JobId>, PathRejection>,
) -> Answer<Letter> {
    let missing = || ApiError::not_found("No unknown outcome has this id.");
    server.durable.store.open_if_present().await;
    let job = server.durable.listed(id?.0, true).await?.ok_or_else(missing)?;
    let letter = off_thread(move || Letter::of(job, &server.proxy.snapshot().policy)).await?;
    letter.map(Json).ok_or_else(missing)
}

async fn resolve(
    State(server): State<Arc<Server>>,
    Extension(ends): Extension<Ends>,
    order: Result<Json<Resolve>, JsonRejection>,
) -> Answer<Resolved> {
    let Json(Resolve { ids, verdict }) = order?;
    if ids.len() > MAX_BATCH {
        return Err(ApiError::bad_request(format!("Give {MAX_BATCH} ids at most.")));
    }
    let finding = match verdict {
        Ruling::Happened => Finding::Happened,
        Ruling::DidNotHappen => Finding::DidNotHappen,
        Ruling::Dismissed => Finding::Dismissed,
    };
    server.durable.store.open_if_present().await;
    let mut answer = Resolved::default();
    for ids in ids.chunks(AT_ONCE) {
        let results = ids.iter().map(|&id| server.durable.resolve(id, finding.clone()));
        for (&id, is_resolved) in ids.iter().zip(try_join_all(results).await?) {
            answer.resolved += u64::from(is_resolved);
            answer.missed.extend((!is_resolved).then_some(id));
        }
    }
    tracing::info!(message = "verdict given", count = answer.resolved, peer = %ends.peer);
    Ok(Json(answer))
}

pub(super) fn add_gauges(scrape: &mut Scrape, server: &Server) {
    let mut counts = server.durable.count_unknown();
    for upstream in &server.proxy.snapshot().policy.upstreams {
        counts.entry(upstream.name.to_string()).or_default();
    }
    for (upstream, count) in counts {
        let help = "Writes that may have happened, and are not yet settled or resolved.";
        scrape.gauge("seawall_unknown_outcomes", help, &[("upstream", &upstream)], count as f64);
    }
}
