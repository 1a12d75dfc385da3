//! The admin port: metrics and health.

mod metrics;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use http::StatusCode;
use tokio::net::TcpListener;

use crate::{
    proxy::{self, browser},
    server::Server,
};

pub async fn serve(server: Arc<Server>, listener: TcpListener) -> std::io::Result<()> {
    let router = Router::new()
        .route("/metrics", get(metrics::scrape))
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .layer(middleware::from_fn_with_state(Arc::clone(&server), keep_pages_out))
        .with_state(server);
    axum::serve(listener, router).await
}

async fn keep_pages_out(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Response {
    let (mut head, body) = request.into_parts();
    let loopback = server.addresses.admin.ip().is_loopback();
    let checked = browser::check(&head, &server.proxy.snapshot().policy.allow, loopback);
    match checked {
        Ok(()) => next.run(Request::from_parts(head, body)).await,
        Err(refusal) => {
            proxy::refusal_response(None, &mut head.headers, refusal).map(axum::body::Body::new)
        }
    }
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
