//! The connections to one target. Each worker keeps its own, so none crosses threads.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::Either;
use http::{HeaderValue, Request, Response, Uri, Version, header::HOST, uri::Scheme};
use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    BoxError, Dial, Protocols, RequestBody, ResponseBody, SendError,
    http1::Http1,
    http2::{self, Http2},
};
use crate::{
    policy::Target,
    util::{
        Forgettable,
        memory::{self, Watermark},
    },
};

/// For each worker and target.
const MAX_IDLE: usize = 1024;
const MAX_IDLE_WHEN_MEMORY_IS_SHORT: usize = 32;
/// Even a busy connection is replaced, so that a name that has moved is followed.
const MAX_LIFE: Duration = Duration::from_secs(300);
const MAX_IDLE_HTTP2: Duration = Duration::from_secs(90);
/// Servers close idle connections after two seconds or more.
const RECENT: Duration = Duration::from_secs(1);
const SWEEP_EVERY: Duration = Duration::from_secs(10);

/// How sure a call must be that its connection is not about to close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// Unless the call can be sent twice, since a close that crosses it makes its outcome unknown.
    Recent,
    /// After a connection failed, since the other pooled ones may be dead too.
    New,
}

pub struct Pool {
    target: Target,
    host: HeaderValue,
    dial: Box<dyn Dial>,
    /// The server chose HTTP/1.1 when offered both.
    declined_http2: AtomicBool,
    workers: ThreadLocal<PerWorker>,
}

#[derive(Default)]
struct PerWorker {
    open: Mutex<OpenConnections>,
    /// Calls that find no HTTP/2 connection wait for one to open, rather than each open its own.
    opening_http2: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct OpenConnections {
    /// The most recently used last.
    #[expect(clippy::vec_box, reason = "a connection moves in and out on every call")]
    idle: Vec<Box<Http1>>,
    shared: Vec<Http2>,
    sweeping: bool,
}

pub struct PooledConnection(ConnectionKind);

enum ConnectionKind {
    Http1(Box<Http1>),
    Http2(http2::StreamSlot),
}

pub enum SendFailure {
    /// The connection had closed, and not a byte was written.
    Closed,
    Failed(SendError),
}

impl PooledConnection {
    /// Gives it back unused.
    pub fn release(self) {
        if let ConnectionKind::Http1(connection) = self.0 {
            connection.return_to_pool();
        }
    }
}

impl Pool {
    pub fn new(target: Target, dial: Box<dyn Dial>) -> Self {
        let host = HeaderValue::from_str(target.authority.as_str());
        Self {
            host: host.unwrap_or(HeaderValue::from_static("")),
            target,
            dial,
            declined_http2: AtomicBool::new(false),
            workers: ThreadLocal::new(),
        }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The value of `Host`.
    pub fn host(&self) -> &HeaderValue {
        &self.host
    }

    /// An upgrade needs HTTP/1.1, whatever the policy prefers.
    pub fn protocols(&self, upgrade: bool) -> Protocols {
        if self.target.http2 && !upgrade { Protocols::PreferHttp2 } else { Protocols::Http1 }
    }

    /// Takes a pooled connection. If it turns out to be closed, `send` gives
    /// [`SendFailure::Closed`]. `can_resend` is asked only about one that is not recent.
    pub fn reuse(
        &self,
        protocols: Protocols,
        wanted: Freshness,
        now: Instant,
        can_resend: impl Fn() -> bool,
    ) -> Option<PooledConnection> {
        let mut open = self.workers.get()?.open.lock();
        if self.speaks_http2(protocols) {
            open.shared.retain(|shared| !shared.is_closed() && now < shared.opened + MAX_LIFE);
            // HTTP/2 says which requests a closing connection did not process, so any is safe. But
            // a retry needs a recent one: the connection that failed may be dead before a ping
            // shows it.
            let will_do =
                |shared: &&mut Http2| wanted != Freshness::New || now < shared.opened + RECENT;
            let mut newest_first = open.shared.iter_mut().rev().take_while(will_do);
            let stream = newest_first.find_map(|shared| shared.try_stream(now))?;
            return Some(PooledConnection(ConnectionKind::Http2(stream)));
        }
        // One that is too stale is dropped, so that the new one takes its place.
        while let Some(idle) = open.idle.pop() {
            match wanted {
                Freshness::New => return None,
                Freshness::Recent if now > idle.idle_since + RECENT && !can_resend() => {
                    return None;
                }
                _ if is_worth_keeping(&idle, now) => {
                    return Some(PooledConnection(ConnectionKind::Http1(idle)));
                }
                _ => {}
            }
        }
        None
    }

    pub async fn open(
        self: &Arc<Self>,
        protocols: Protocols,
        deadline: Instant,
    ) -> Result<PooledConnection, SendError> {
        let opened = timeout_at(deadline, self.connect(protocols)).await;
        opened.map_err(|_| SendError::connect_timeout())?.map_err(|e| SendError::unreachable(&*e))
    }

    /// Sends a request that has a `Host`, and whose URI is a path and query.
    pub fn send(
        &self,
        connection: PooledConnection,
        mut request: Request<RequestBody>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, SendFailure>> + use<> {
        match connection.0 {
            ConnectionKind::Http1(connection) => Either::Left(connection.send(request)),
            ConnectionKind::Http2(stream) => {
                self.address_for_http2(&mut request);
                Either::Right(Box::pin(stream.send(request)))
            }
        }
    }

    /// Sends a request once, over HTTP/1.1. It is made again only if its connection had closed.
    pub async fn exchange(
        self: &Arc<Self>,
        request: impl Fn() -> Request<RequestBody>,
        connect_by: Instant,
    ) -> Result<Response<ResponseBody>, SendError> {
        let mut idle = self.reuse(Protocols::Http1, Freshness::Recent, Instant::now(), || false);
        loop {
            let (connection, reused) = match idle.take() {
                Some(connection) => (connection, true),
                None => (self.open(Protocols::Http1, connect_by).await?, false),
            };
            match self.send(connection, request()).await {
                Ok(response) => return Ok(response),
                Err(SendFailure::Closed) if reused => {}
                Err(SendFailure::Closed) => {
                    let cause = std::io::Error::other("the connection closed as soon as it opened");
                    return Err(SendError::unreachable(&cause));
                }
                Err(SendFailure::Failed(error)) => return Err(error),
            }
        }
    }

    fn address_for_http2(&self, request: &mut Request<RequestBody>) {
        let host =
            request.headers_mut().remove(HOST).and_then(|host| host.as_bytes().try_into().ok());
        let mut uri = request.uri().clone().into_parts();
        uri.scheme = Some(if self.target.https { Scheme::HTTPS } else { Scheme::HTTP });
        uri.authority = host.or(uri.authority).or_else(|| Some(self.target.authority.clone()));
        if let Ok(uri) = Uri::from_parts(uri) {
            *request.uri_mut() = uri;
        }
        *request.version_mut() = Version::HTTP_2;
    }

    fn speaks_http2(&self, protocols: Protocols) -> bool {
        protocols == Protocols::PreferHttp2 && !self.declined_http2.load(Relaxed)
    }

    async fn connect(self: &Arc<Self>, protocols: Protocols) -> Result<PooledConnection, BoxError> {
        let worker = self.workers.get_or_default();
        let mut turn = None;
        if self.speaks_http2(protocols) {
            turn = Some(worker.opening_http2.lock().await);
            if let Some(connection) =
                self.reuse(protocols, Freshness::New, Instant::now(), || false)
            {
                return Ok(connection);
            }
        }
        let _turn = turn.filter(|_| self.speaks_http2(protocols));

        let dialed = self.dial.dial(protocols).await?;
        if protocols == Protocols::PreferHttp2 {
            self.declined_http2.store(!dialed.http2, Relaxed);
        }
        if !dialed.http2 {
            let connection = Http1::handshake(dialed.io, Arc::downgrade(self)).await?;
            return Ok(PooledConnection(ConnectionKind::Http1(connection)));
        }
        let mut shared = Http2::handshake(dialed.io).await?;
        let stream = shared.stream(Instant::now());
        let mut open = worker.open.lock();
        open.shared.push(shared);
        self.start_sweeping(&mut open);
        Ok(PooledConnection(ConnectionKind::Http2(stream)))
    }

    pub(super) fn keep(self: &Arc<Self>, connection: Box<Http1>) {
        let mut open = self.workers.get_or_default().open.lock();
        let is_short = memory::is_above(Watermark::Short);
        let most = if is_short { MAX_IDLE_WHEN_MEMORY_IS_SHORT } else { MAX_IDLE };
        if open.idle.len() < most {
            open.idle.push(connection);
            self.start_sweeping(&mut open);
        }
    }

    /// The sweeper ends with the last connection, so an idle seawall runs no timer.
    fn start_sweeping(self: &Arc<Self>, open: &mut OpenConnections) {
        if std::mem::replace(&mut open.sweeping, true) {
            return;
        }
        let pool = Arc::clone(self);
        tokio::spawn(async move {
            let worker = pool.workers.get_or_default();
            loop {
                sleep(SWEEP_EVERY).await;
                if !worker.open.lock().sweep(Instant::now()) {
                    return;
                }
            }
        });
    }
}

impl OpenConnections {
    /// Says whether anything is left to sweep.
    fn sweep(&mut self, now: Instant) -> bool {
        self.idle.retain_mut(|idle| is_worth_keeping(idle, now) && idle.is_usable());
        self.shared.retain(|shared| {
            !shared.is_closed() && (!shared.is_idle() || now < shared.last_used + MAX_IDLE_HTTP2)
        });
        self.sweeping = !self.idle.is_empty() || !self.shared.is_empty();
        self.sweeping
    }
}

fn is_worth_keeping(idle: &Http1, now: Instant) -> bool {
    now < idle.idle_since + idle.idle_limit && now < idle.opened + MAX_LIFE
}

/// The sweeper holds a reference to any pool with connections, so an unreferenced pool is empty.
impl Forgettable for Pool {
    fn is_at_rest(&self, _: Instant) -> bool {
        true
    }
}
