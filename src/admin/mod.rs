//! The admin port: metrics, health, the status page and the API under `/api`.

mod access;
mod calls;
pub mod dlq;
mod error;
mod failures;
mod history;
mod metrics;
mod page;
mod port;
pub mod report;
pub mod status;
pub mod unknown;
pub mod upstreams;

use std::sync::Arc;

use access::Permission;
use axum::{
    Extension, Json, Router,
    extract::State,
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post},
};
pub use error::ApiError;
use http::StatusCode;
use tokio::{net::TcpListener, sync::Semaphore};

use crate::server::Server;

pub async fn serve(server: Arc<Server>, listener: TcpListener) {
    let history = Arc::default();
    tokio::spawn(history::keep(Arc::clone(&history), Arc::clone(&server.proxy)));

    let scrape = Router::new()
        .route("/metrics", get(metrics::scrape))
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz));
    let read = Router::new()
        .route("/api/status", get(status::show))
        .route("/api/report", get(report::show))
        .route("/api/failures", get(failures::list))
        .route("/api/calls", get(calls::find))
        .route("/api/upstreams/{name}/history", get(upstreams::history));
    let write = Router::new()
        .route("/api/upstreams/{name}/breaker", post(upstreams::set_switch))
        .route("/api/upstreams/{name}/forget", post(upstreams::forget))
        .merge(dlq::routes())
        .merge(unknown::routes())
        .fallback(async || ApiError::not_found("The admin port has nothing at this path."));

    let needs = |permission| {
        middleware::from_fn_with_state((Arc::clone(&server), permission), access::require)
    };
    let router = Router::new()
        .merge(scrape.route_layer(needs(Permission::Scrape)))
        .merge(page::routes().route_layer(needs(Permission::Files)))
        .merge(read.route_layer(needs(Permission::Read)))
        .merge(write.layer(needs(Permission::Write)))
        .method_not_allowed_fallback(async || {
            let message = "This path takes another method.";
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "bad_request", message)
        })
        .layer(Extension(history))
        .layer(middleware::map_response(page::harden))
        .with_state(Arc::clone(&server));
    port::serve(server, listener, router).await;
}

fn page_size(limit: Option<usize>) -> Result<usize, ApiError> {
    const DEFAULT_PAGE: usize = 50;
    const MAX_PAGE: usize = 1000;
    let limit = Some(limit.unwrap_or(DEFAULT_PAGE)).filter(|it| (1..=MAX_PAGE).contains(it));
    limit.ok_or_else(|| ApiError::bad_request(format!("limit must be from 1 to {MAX_PAGE}.")))
}

/// Runs work that grows with the policy or the traffic on another thread, since this one also
/// accepts callers.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    static THREADS: Semaphore = Semaphore::const_new(2);
    let turn = THREADS.acquire().await;
    let work = move || {
        let _turn = turn;
        work()
    };
    tokio::task::spawn_blocking(work).await.map_err(|_| ApiError::internal())
}

async fn json_off_thread<T: serde::Serialize>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Response, ApiError> {
    off_thread(|| Json(work()).into_response()).await
}

async fn healthz(State(server): State<Arc<Server>>) -> impl IntoResponse {
    match server.workers.are_alive().await {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "a worker is not answering\n"),
    }
}

async fn readyz(State(server): State<Arc<Server>>) -> impl IntoResponse {
    match server.proxy.workload.is_draining() {
        false => (StatusCode::OK, "ok\n"),
        true => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
    }
}
