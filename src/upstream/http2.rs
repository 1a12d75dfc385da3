//! An HTTP/2 connection, shared by as many calls as the server allows and no more.
//!
//! hyper would queue a request past the server's stream limit unseen, behind streams that may
//! last minutes. We count streams, and the pool opens another connection instead.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Request, Response};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{BoxError, Io, RequestBody, ResponseBody, pool::SendFailure};

const PING_AFTER: Duration = Duration::from_secs(15);
const STREAM_WINDOW: u32 = 256 << 10;
/// So wide that callers who read slowly cannot stall the other streams.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// For each stream. What waits here hides how far the provider has come with an upload.
const SEND_BUFFER: usize = 128 << 10;
/// As over HTTP/1.1. hyper's own bound is 16 KiB.
const MAX_HEAD: u32 = 128 << 10;
const SETTINGS_POLL: Duration = Duration::from_millis(2);

type Dispatcher = http2::Connection<TokioIo<Box<dyn Io>>, RequestBody, TokioExecutor>;

pub(super) struct Http2 {
    sender: http2::SendRequest<RequestBody>,
    dispatcher: Arc<Mutex<Dispatcher>>,
    streams: Arc<AtomicUsize>,
    pub opened: Instant,
    pub last_used: Instant,
}

/// One of a connection's concurrent streams, reserved until this is dropped.
pub(super) struct StreamSlot {
    sender: http2::SendRequest<RequestBody>,
    streams: Arc<AtomicUsize>,
}

impl Http2 {
    pub async fn handshake(io: Box<dyn Io>) -> Result<Self, BoxError> {
        let (sender, dispatcher) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_AFTER)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(0)
            .max_send_buf_size(SEND_BUFFER)
            .max_header_list_size(MAX_HEAD)
            .handshake(TokioIo::new(io))
            .await?;
        let dispatcher = Arc::new(Mutex::new(dispatcher));
        let driven = Arc::clone(&dispatcher);
        tokio::spawn(poll_fn(move |cx| Pin::new(&mut *driven.lock()).poll(cx).map(drop)));

        let now = Instant::now();
        let this =
            Self { sender, dispatcher, streams: Arc::default(), opened: now, last_used: now };
        // hyper has no signal for the server's first SETTINGS, which is one round trip away.
        while this.stream_limit() == 0 {
            if this.is_closed() {
                return Err("the server closed the connection before its HTTP/2 settings".into());
            }
            tokio::time::sleep(SETTINGS_POLL).await;
        }
        Ok(this)
    }

    pub fn try_stream(&mut self, now: Instant) -> Option<StreamSlot> {
        (!self.is_closed() && self.streams.load(Relaxed) < self.stream_limit())
            .then(|| self.stream(now))
    }

    pub fn stream(&mut self, now: Instant) -> StreamSlot {
        self.last_used = now;
        self.streams.fetch_add(1, Relaxed);
        StreamSlot { sender: self.sender.clone(), streams: Arc::clone(&self.streams) }
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    pub fn is_idle(&self) -> bool {
        self.streams.load(Relaxed) == 0
    }

    fn stream_limit(&self) -> usize {
        self.dispatcher.lock().current_max_send_streams()
    }
}

impl StreamSlot {
    pub async fn send(
        mut self,
        request: Request<RequestBody>,
    ) -> Result<Response<ResponseBody>, SendFailure> {
        let response = self.sender.try_send_request(request).await?;
        Ok(response.map(|incoming| ResponseBody::over_http2(incoming, self)))
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        self.streams.fetch_sub(1, Relaxed);
    }
}
