//! `/api/dlq`: lists, shows, replays and deletes dead letters. Also the store's gauges.

use std::{collections::BTreeMap, num::NonZeroU32, sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
    extract::{
        Path, RawQuery, State,
        rejection::{JsonRejection, PathRejection},
    },
    routing::{get, post},
};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use super::{ApiError, off_thread, page_size, port::Ends};
use crate::{
    durable::dead_letter::{Batch, Continuation, Letter, MAX_BATCH, Replay, Selection, Summary},
    server::Server,
    store::{Backlog, Cursor, Filter, JobHead, JobId, Time},
    telemetry::Scrape,
};

/// Letters a second.
const DEFAULT_RATE: u32 = 10;

type Answer<T> = Result<Json<T>, ApiError>;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/api/dlq", get(list))
        .route("/api/dlq/{id}", get(show))
        .route("/api/dlq/replay", post(replay))
        .route("/api/dlq/delete", post(delete))
}

#[derive(Default, Serialize, Deserialize)]
pub struct Paging {
    pub limit: Option<usize>,
    pub after: Option<Cursor>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Page {
    pub letters: Vec<Summary>,
    /// Of all that match. On the first page only.
    pub total: Option<u64>,
    pub next: Option<Cursor>,
}

/// The body of a replay or a delete.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Order {
    pub ids: Option<Vec<JobId>>,
    pub filter: Option<Filter>,
    pub dry_run: bool,
    pub next: Option<Continuation>,
    pub include_unknown: bool,
    pub rate: Option<NonZeroU32>,
    pub headers: BTreeMap<String, String>,
}

async fn list(State(server): State<Arc<Server>>, RawQuery(query): RawQuery) -> Answer<Page> {
    let (filter, Paging { limit, after }) = read_query(&query.unwrap_or_default())?;
    let limit = page_size(limit)?;
    let Some(store) = server.durable.store.opened() else {
        return Ok(Json(Page { total: Some(0), ..Page::default() }));
    };
    let mut heads = store.dead_letters(filter.clone(), after, limit + 1).await?;
    let has_more = heads.len() > limit;
    heads.truncate(limit);
    let total = match after {
        None if has_more => Some(store.count_dead_letters(filter).await?),
        None => Some(heads.len() as u64),
        Some(_) => None,
    };
    let next = heads.last().filter(|_| has_more).map(|head| head.cursor());
    Ok(Json(Page { letters: heads.into_iter().map(Summary::from).collect(), total, next }))
}

/// In two parts, since serde cannot both flatten a struct and refuse a misspelt filter.
fn read_query(query: &str) -> Result<(Filter, Paging), ApiError> {
    let is_paging = |pair: &&str| pair.starts_with("limit=") || pair.starts_with("after=");
    let (paging, filter): (Vec<_>, Vec<_>) = query.split('&').partition(is_paging);
    let filter = serde_urlencoded::from_str(&filter.join("&"));
    let both =
        filter.and_then(|filter| Ok((filter, serde_urlencoded::from_str(&paging.join("&"))?)));
    both.map_err(|cause| ApiError::bad_request(format!("The query is not valid: {cause}.")))
}

async fn show(
    State(server): State<Arc<Server>>,
    id: Result<Path<String>, PathRejection>,
) -> Answer<Letter> {
    let missing = || ApiError::not_found("No dead letter has this id.");
    let (id, store) = (id?.0, server.durable.store.opened().ok_or_else(missing)?);
    let id = match &server.durable.search(&id, JobHead::is_dead_letter).await?.jobs[..] {
        [] => return Err(missing()),
        [job] => job.head.id,
        several => {
            let ids = Vec::from_iter(several.iter().map(|job| job.head.id.to_string())).join(" ");
            return Err(ApiError::bad_request(format!("That names several dead letters: {ids}")));
        }
    };
    let job = store.job(id, true).await?.ok_or_else(missing)?;
    let letter = off_thread(move || Letter::of(job, &server.proxy.snapshot().policy)).await?;
    letter.map(Json).ok_or_else(missing)
}

async fn replay(
    State(server): State<Arc<Server>>,
    Extension(ends): Extension<Ends>,
    order: Result<Json<Order>, JsonRejection>,
) -> Answer<Batch> {
    let Json(order) = order?;
    let selection = order.selection()?;
    let is_one_upstream = match &selection {
        Selection::Ids(ids) => ids.len() == 1,
        Selection::Matching(filter) => filter.upstream.is_some(),
    };
    if !order.headers.is_empty() && !is_one_upstream {
        return Err(ApiError::bad_request(
            "New headers need one id or a filter by upstream, lest a credential reach another provider.",
        ));
    }
    let how = Replay {
        include_unknown: order.include_unknown,
        spacing: Duration::from_secs(1) / order.rate.map_or(DEFAULT_RATE, NonZeroU32::get),
        headers: order.headers()?,
    };
    let batch = server.durable.replay(selection, order.next, &how, order.dry_run).await?;
    Ok(order.logged("dead letters replayed", batch, ends))
}

async fn delete(
    State(server): State<Arc<Server>>,
    Extension(ends): Extension<Ends>,
    order: Result<Json<Order>, JsonRejection>,
) -> Answer<Batch> {
    let Json(order) = order?;
    let batch = server.durable.delete(order.selection()?, order.next, order.dry_run).await?;
    Ok(order.logged("dead letters deleted", batch, ends))
}

impl Order {
    fn selection(&self) -> Result<Selection, ApiError> {
        match (&self.ids, &self.filter) {
            (Some(ids), None) if ids.len() <= MAX_BATCH => Ok(Selection::Ids(ids.clone())),
            (None, Some(filter)) => Ok(Selection::Matching(filter.clone())),
            _ => Err(ApiError::bad_request(format!(
                "Give either ids, {MAX_BATCH} at most, or a filter. An empty filter selects all."
            ))),
        }
    }

    fn headers(&self) -> Result<HeaderMap, ApiError> {
        let header = |(name, value): (&String, &String)| {
            let name = HeaderName::try_from(name).ok()?;
            let frames = ["content-length", "host", "transfer-encoding"].contains(&name.as_str());
            Some((name, HeaderValue::try_from(value).ok()?)).filter(|_| !frames)
        };
        let headers: Option<HeaderMap> = self.headers.iter().map(header).collect();
        headers.ok_or_else(|| {
            ApiError::bad_request(
                "A header is not a valid one, or is one that seawall sets itself.",
            )
        })
    }

    fn logged(&self, message: &str, batch: Batch, ends: Ends) -> Json<Batch> {
        if !self.dry_run && batch.changed > 0 {
            tracing::info!(message, count = batch.changed, peer = %ends.peer);
        }
        Json(batch)
    }
}

pub fn add_gauges(scrape: &mut Scrape, server: &Server) {
    let Some(up) = server.durable.store.is_up() else { return };
    let (stats, snapshot) = (server.durable.queue.stats(), server.proxy.snapshot());
    let limit = snapshot.policy.store.max_size;
    for (name, help, value) in [
        ("seawall_store_up", "0 while the store refuses new work.", up.into()),
        ("seawall_store_bytes", "The store's size, as last measured.", stats.used as f64),
        ("seawall_store_max_bytes", "store.max_size", limit as f64),
    ] {
        scrape.gauge(name, help, &[], value);
    }
    if let Some(Time(millis)) = stats.lost_data_at {
        let help = "When Redis was last found to have lost data.";
        scrape.gauge("seawall_store_data_loss_timestamp_seconds", help, &[], millis as f64 / 1e3);
    }

    let names = snapshot.policy.upstreams.iter().map(|upstream| upstream.name.to_string());
    let mut backlogs = BTreeMap::from_iter(names.map(|name| (name, Backlog::default())));
    backlogs.extend(stats.backlog.into_iter().map(|it| (it.upstream.clone(), it)));
    for (upstream, Backlog { depth, oldest, dead, .. }) in backlogs {
        let age = oldest.map_or(0.0, |oldest| Time::now().since(oldest).as_secs_f64());
        for (name, help, value) in [
            ("seawall_queue_depth", "Calls queued or being delivered.", depth as f64),
            ("seawall_queue_oldest_seconds", "The age of the oldest of those calls.", age),
            ("seawall_dead_letters", "Calls that wait for a person.", dead as f64),
        ] {
            scrape.gauge(name, help, &[("upstream", &upstream)], value);
        }
    }
}
