//! The admin port: metrics, health, the status page and the API under `/api`.

mod access;
pub mod dlq;
mod error;
mod metrics;
mod port;

use std::sync::Arc;

use access::Need;
use axum::{Router, extract::State, middleware, response::IntoResponse, routing::get};
pub use error::ApiError;
use http::StatusCode;
use tokio::{net::TcpListener, sync::Semaphore};

use crate::server::Server;

pub async fn serve(server: Arc<Server>, listener: TcpListener) {
    let scrape = Router::new()
        .route("/metrics", get(metrics::scrape))
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz));
    let act = Router::new()
        .merge(dlq::routes())
        .fallback(async || ApiError::not_found("The admin port has nothing at this path."));

    let needs = |need| middleware::from_fn_with_state((Arc::clone(&server), need), access::require);
    let router = Router::new()
        .merge(scrape.route_layer(needs(Need::Scrape)))
        .merge(act.layer(needs(Need::Act)))
        .with_state(Arc::clone(&server));
    port::serve(server, listener, router).await;
}

/// For work that grows with the policy or the traffic: this thread also accepts callers.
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
