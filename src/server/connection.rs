//! Serves one caller's connection, HTTP/1.1 or HTTP/2.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION};
use http_body::{Frame, SizeHint};
use http_body_util::Either;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::net::TcpStream;
use tower::Service;

use super::{
    ProxyService,
    accept::CountedConnection,
    forward::ForwardService,
    lobby::{self, Arrival, Entry},
    seats::{self, Seat, TIME_TO_GROW},
    service::Seated,
    unread::DroppedIfUnread,
    watchdog::{ConnectionState, OpenCall, Transport, Watchdog, WatchedSocket},
};
use crate::{
    net,
    policy::Limits,
    proxy::{Body, Port},
    upstream::{MAX_HEADERS, SendError},
    util::memory::{self, Watermark},
};

/// Bounds what a body that streams through holds in memory, in each direction.
const BUFFER: usize = 128 << 10;
const PING_AFTER: Duration = Duration::from_secs(60);

pub async fn serve(
    counted: CountedConnection,
    arrival: Option<Arrival>,
    stream: std::net::TcpStream,
    port: Port,
    over_limit: bool,
) {
    let Ok(mut stream) = TcpStream::from_std(stream) else { return };
    let entry = match arrival {
        Some(arrival) => lobby::enter(&counted.0, arrival, &mut stream, &port, over_limit).await,
        None => Some(Entry::default()),
    };
    let Some(Entry { seat, promise }) = entry else { return };
    // Boxed, so that a connection in the lobby takes no room for it.
    let serving = Box::pin(serve_entered(counted, stream, port, over_limit, seat.is_some()));
    match promise {
        Some(promise) => promise.during(TIME_TO_GROW, serving).await,
        None => serving.await,
    }
}

async fn serve_entered(
    counted: CountedConnection,
    stream: TcpStream,
    port: Port,
    over_limit: bool,
    is_seated: bool,
) {
    let server = Arc::clone(&counted.0);
    let forward = server.forward.clone().filter(|_| port.upstream.is_none()).map(|forward| {
        let is_local = stream.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback());
        Arc::new(ForwardService::new(forward, Arc::clone(&server.durable), is_local))
    });
    let proxy = ProxyService::new(Arc::clone(&server.durable), port, over_limit);
    let mut services = Services { proxy, forward, over_limit, is_seated };
    let (mut transport, mut counted) = (Transport::Left(net::Stream::new(stream)), Some(counted));
    loop {
        let caller = ConnectionState::new(Arc::clone(&server.proxy), counted.take());
        serve_http(transport, caller.into(), services.clone()).await;
        // A tunnel stays in this task, by which its worker's load is counted.
        let Some(forward) = services.forward.take() else { return };
        let Some(tunnel) = forward.after_upgrade().await else { return };
        (transport, services.forward) = (Transport::Right(tunnel.io), Some(tunnel.service));
    }
}

#[derive(Clone)]
struct Services {
    proxy: ProxyService,
    forward: Option<Arc<ForwardService>>,
    over_limit: bool,
    is_seated: bool,
}

async fn serve_http(transport: Transport, caller: Arc<ConnectionState>, services: Services) {
    let (limits, over_limit) =
        (caller.proxy().snapshot().policy.limits.clone(), services.over_limit);
    let socket = TokioIo::new(WatchedSocket::new(transport, Arc::clone(&caller)));
    let calls = Arc::clone(&caller);
    let service = service_fn(move |request| answer(services.clone(), &calls, request));

    let builder = builder(&limits);
    let mut connection = pin!(builder.serve_connection_with_upgrades(socket, service));
    let mut watchdog = Watchdog::new(limits.slow_caller);
    let mut said_goodbye = false;
    poll_fn(|cx| {
        // GOAWAY loses no call. HTTP/1.1 has no such thing, and is told with an answer.
        if !said_goodbye
            && caller.speaks_http2()
            && (over_limit || caller.proxy().workload.is_draining())
        {
            said_goodbye = true;
            connection.as_mut().graceful_shutdown();
        }
        // A caller that breaks the protocol or hangs up is its own concern.
        if connection.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        watchdog.poll(cx, &caller)
    })
    .await;
}

fn builder(limits: &Limits) -> auto::Builder<TokioExecutor> {
    // Room beyond the limit on heads lets seawall refuse most of them in its own words.
    let buffer = BUFFER.max(limits.head.saturating_mul(2));
    let (streams, window) = (seats::max_streams(), seats::stream_window());
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(buffer).max_headers(MAX_HEADERS);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_AFTER)
        .max_concurrent_streams(streams)
        .max_header_list_size(buffer.try_into().unwrap_or(u32::MAX))
        .max_send_buf_size(BUFFER)
        .initial_stream_window_size(window)
        // Streams that wait unread must leave the others their windows.
        .initial_connection_window_size(window * streams);
    builder
}

type Outgoing = Response<Either<Tracked, DroppedIfUnread<Tracked>>>;

fn answer(
    Services { mut proxy, forward, over_limit, is_seated }: Services,
    caller: &Arc<ConnectionState>,
    mut request: Request<Incoming>,
) -> impl Future<Output = Result<Outgoing, Infallible>> + use<> {
    let (call, is_head) = (caller.begin_call(request.version()), request.method() == Method::HEAD);
    let forward = forward.and_then(|forward| Some((forward.origin_of(&request)?, forward)));
    // Closing frees the connection's buffers, and sends its next call through the lobby.
    let closes = over_limit
        || (is_seated || memory::is_above(Watermark::Short)) && request.method() != Method::CONNECT;
    if is_seated && request.version() != Version::HTTP_2 {
        request.extensions_mut().insert(Seated);
    }
    let response = match forward {
        Some((origin, forward)) => Box::pin(forward.answer(origin, request, over_limit).map(Ok)),
        None => proxy.call(request),
    };
    async move { Ok(fit_to_connection(response.await?, call, is_head, closes)) }
}

fn fit_to_connection(
    mut response: Response<Body>,
    call: OpenCall,
    wants_no_body: bool,
    closes: bool,
) -> Outgoing {
    let (proxy, version) = (call.caller.proxy(), call.version);
    if (closes || proxy.workload.is_draining())
        && version != Version::HTTP_2
        && response.status() != StatusCode::SWITCHING_PROTOCOLS
    {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    // hyper leaves the body out by itself only in HTTP/1.
    if wants_no_body && version == Version::HTTP_2 {
        *response.body_mut() = Body::default();
    }
    let holds_provider = !matches!(response.body(), Body::Whole(_));
    let patience = (holds_provider && version == Version::HTTP_2)
        .then(|| proxy.snapshot().policy.limits.slow_caller);
    let _seat = response.extensions_mut().remove();
    response.map(|body| {
        let body = Tracked { body, call, _seat };
        match patience {
            Some(patience) => Either::Right(DroppedIfUnread::new(body, patience)),
            None => Either::Left(body),
        }
    })
}

/// Keeps its call open until the last byte is handed over.
struct Tracked {
    body: Body,
    call: OpenCall,
    _seat: Option<Arc<Seat>>,
}

impl http_body::Body for Tracked {
    type Data = Bytes;
    type Error = SendError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, SendError>>> {
        Pin::new(&mut self.body).poll_frame(cx).map_err(|error| {
            self.call.body_failed();
            error
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
