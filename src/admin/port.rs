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

/// At this many, a new connection closes the oldest, so that idle sockets cannot keep a health
/// probe out.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD: usize = 64 << 10;
const MAX_BODY: usize = 256 << 10;
/// A connection is asked to close after this long, and after as long again it is closed.
const MAX_AGE: Duration = Duration::from_secs(120);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

/// The addresses of a request's connection. Every request has it as an extension.
#[derive(Clone, Copy)]
pub struct Ends {
    pub peer: IpAddr,
    pub local: IpAddr,
}

pub(super) async fn serve(server: Arc<Server>, listener: TcpListener, router: Router) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let read_timeout = server.proxy.snapshot().policy.limits.slow_caller;
        open.push_back(tokio::spawn(serve_connection(stream, router.clone(), read_timeout)));
    }
}

async fn serve_connection(
    stream: TcpStream,
    router: Router,
    read_timeout: Duration,
) -> io::Result<()> {
    let ends = Ends { peer: stream.peer_addr()?.ip(), local: stream.local_addr()?.ip() };
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(ends);
        let answer = answer(router.clone(), request, read_timeout);
        async { io::Result::Ok(answer.await.into_response()) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(read_timeout).max_buf_size(MAX_HEAD);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(MAX_AGE, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(MAX_AGE, connection).await;
    }
    Ok(())
}

async fn answer(
    router: Router,
    request: Request<Incoming>,
    read_timeout: Duration,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let slow = |_| Code::SlowCaller.because("The body took longer than limits.slow_caller.");
    let large = |_| Code::PayloadTooLarge.because("The admin API takes at most 256 KiB.");
    let body = timeout(read_timeout, Limited::new(body, MAX_BODY).collect()).await;
    let body = Body::from(body.map_err(slow)?.map_err(large)?.to_bytes());
    Ok(router.oneshot(Request::from_parts(head, body)).await.into_response())
}
