//! The admin port's connections, bounded in number, size and time.

use std::{collections::VecDeque, io, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    response::{IntoResponse, Response},
};
use http::Request;
use http_body_util::{BodyExt, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tower::ServiceExt;

use super::ApiError;
use crate::{proxy::Code, server::Server};

/// One more closes the oldest, so that idle sockets cannot keep a health probe out.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD: usize = 64 << 10;
const MAX_BODY: usize = 256 << 10;
/// A connection is asked to close after this long, and after as long again it is closed.
const LIFE: Duration = Duration::from_secs(120);
const AFTER_ACCEPT_FAILS: Duration = Duration::from_millis(50);

/// The addresses of a request's connection. Every request has it as an extension.
#[derive(Clone, Copy)]
pub struct Ends {
    pub peer: IpAddr,
    pub local: IpAddr,
}

pub async fn serve(server: Arc<Server>, listener: TcpListener, router: Router) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(AFTER_ACCEPT_FAILS).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let patience = server.proxy.snapshot().policy.limits.slow_caller;
        open.push_back(tokio::spawn(converse(stream, router.clone(), patience)));
    }
}

async fn converse(stream: TcpStream, router: Router, patience: Duration) -> io::Result<()> {
    let ends = Ends { peer: stream.peer_addr()?.ip(), local: stream.local_addr()?.ip() };
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(ends);
        let answer = answer(router.clone(), request, patience);
        async { io::Result::Ok(answer.await.into_response()) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(MAX_HEAD);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(LIFE, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(LIFE, connection).await;
    }
    Ok(())
}

async fn answer(
    router: Router,
    request: Request<Incoming>,
    patience: Duration,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let slow = |_| Code::SlowCaller.because("The body took longer than limits.slow_caller.");
    let large = |_| Code::PayloadTooLarge.because("The admin API takes at most 256 KiB.");
    let body = timeout(patience, Limited::new(body, MAX_BODY).collect()).await;
    let body = Body::from(body.map_err(slow)?.map_err(large)?.to_bytes());
    Ok(router.oneshot(Request::from_parts(head, body)).await.into_response())
}
