//! `/api/upstreams/{name}`: one upstream's history, and what an operator can do to it.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{FromRequestParts, Path, State, rejection::JsonRejection},
    response::Response,
};
use http::{StatusCode, request::Parts};
use indexmap::IndexMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use strum::VariantArray;
use tokio::time::Instant;

use super::{
    ApiError,
    history::{self, History, Tally},
    json_off_thread, off_thread,
    port::Ends,
};
use crate::{
    policy::{self, Class, UpstreamMode},
    proxy::{Code, Switch, UpstreamState},
    server::Server,
};

/// The upstream that the path names.
pub struct Named(Arc<UpstreamState>);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetSwitch {
    pub switch: Switch,
}

#[derive(Serialize, Deserialize)]
pub struct Switched {
    pub upstream: String,
    pub switch: Switch,
    pub was: Switch,
    /// The switch stops no call that is only observed.
    #[serde(default)]
    pub mode: UpstreamMode,
    /// With Redis, whether the other replicas have been told.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forget {
    /// An idempotency key whose outcome is unknown. With none, refusals and holds are forgotten.
    pub key: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Forgotten {
    pub refusals: u64,
    /// Unanswered writes whose repeats were being refused.
    #[serde(default)]
    pub holds: u64,
    pub keys: u64,
    /// With Redis, whether the other replicas have been told to forget their refusals.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared: Option<bool>,
}

impl FromRequestParts<Arc<Server>> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        let Path(name) = Path::<String>::from_request_parts(parts, server).await?;
        let snapshot = server.proxy.snapshot();
        if let Some(upstream) = snapshot.upstream(&name) {
            return Ok(Self(Arc::clone(&upstream.state)));
        }
        let names = snapshot.policy.upstreams.iter().map(|upstream| &*upstream.name);
        let name: String = name.chars().take(100).collect();
        let message = format!("No upstream is named `{name}`; {}", policy::suggest(&name, names));
        Err(ApiError::new(StatusCode::NOT_FOUND, Code::UnknownUpstream.into(), message))
    }
}

pub async fn history(
    State(server): State<Arc<Server>>,
    Named(upstream): Named,
    Extension(history): Extension<Arc<Mutex<History>>>,
) -> Result<Response, ApiError> {
    json_off_thread(move || {
        let mut history = history.lock();
        history.catch_up(&server.proxy.snapshot());
        let steps = history.tallies(&upstream.name);
        let calls = |&class| (class, Vec::from_iter(steps.iter().map(|step| step.calls(class))));
        let latency =
            |quantile| Vec::from_iter(steps.iter().map(|it: &Tally| it.latency_ms(quantile)));
        json!({
            "step_seconds": history::STEP.as_secs(),
            "calls": IndexMap::<_, _>::from_iter(Class::VARIANTS.iter().map(calls)),
            "p50_ms": latency(0.5),
            "p99_ms": latency(0.99),
        })
    })
    .await
}

pub async fn set_switch(
    State(server): State<Arc<Server>>,
    Named(upstream): Named,
    Extension(ends): Extension<Ends>,
    order: Result<Json<SetSwitch>, JsonRejection>,
) -> Result<Json<Switched>, ApiError> {
    let (switch, was) = (order?.switch, upstream.switch.get());
    upstream.switch.set(switch);
    tracing::warn!(
        message = "breaker switched",
        upstream = &*upstream.name,
        switch = <&str>::from(switch),
        was = <&str>::from(was),
        peer = %ends.peer,
    );
    let shared = match &server.fleet {
        Some(fleet) => Some(fleet.set_switch(&upstream.name, switch).await),
        None => None,
    };
    let mode = server.proxy.snapshot().policy.upstream(&upstream.name).map(|it| it.mode());
    let (upstream, mode) = (upstream.name.to_string(), mode.unwrap_or_default());
    Ok(Json(Switched { upstream, switch, was, mode, shared }))
}

pub async fn forget(
    State(server): State<Arc<Server>>,
    Named(upstream): Named,
    Extension(ends): Extension<Ends>,
    order: Result<Json<Forget>, JsonRejection>,
) -> Result<Json<Forgotten>, ApiError> {
    let mut forgotten = Forgotten::default();
    if let Some(key) = &order?.key {
        forgotten.keys = server.durable.forget_key(&upstream.name, key).await?;
    } else {
        if let Some(fleet) = &server.fleet {
            forgotten.shared = Some(fleet.forget(&upstream.name).await);
        }
        forgotten.holds = upstream.repeat_holds.clear() as u64;
        let name = Arc::clone(&upstream.name);
        let forget = move || server.proxy.negative_cache.forget(&name, Instant::now()) as u64;
        forgotten.refusals = off_thread(forget).await?;
    }
    let Forgotten { refusals, holds, keys, .. } = forgotten;
    tracing::warn!(message = "told to forget", upstream = &*upstream.name, refusals, holds, keys, peer = %ends.peer);
    Ok(Json(forgotten))
}
