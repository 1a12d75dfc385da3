//! Traffic that no upstream intercepts. An app's proxy variables send all of its traffic here, and
//! this part must arrive as it would have without them: no rule, retry or timeout applies.

use std::{io, net::SocketAddr, pin::Pin, sync::Arc, time::Duration};

use futures_util::{
    future::{self, Either},
    stream,
};
use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode, Uri, Version,
    header::{CONNECTION, HOST, PROXY_AUTHORIZATION, TRANSFER_ENCODING, UPGRADE},
};
use http_body::Body as _;
use http_body_util::{BodyExt, StreamBody};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    time::{Instant, timeout},
};

use super::destination::Origin;
use crate::{
    net,
    policy::{Target, Tls},
    proxy::{Body, Code, ProxyError, Work, headers},
    upstream::{Dial, Io, Network, Pool, Protocols, RequestBody, proxy_for},
    util::{Digest, Scopes},
};

const CONNECT_WITHIN: Duration = Duration::from_secs(30);
/// How long one direction of a tunnel may stay open after the other has ended.
const MAX_HALF_CLOSED: Duration = Duration::from_secs(3600);
/// For each direction: the largest TLS record.
const BUFFER: usize = 16 << 10;

pub struct Passthrough {
    /// It trusts loopback, so nothing is relayed to it.
    admin_port: Arc<[SocketAddr]>,
    pools: Scopes<Pool>,
}

impl Passthrough {
    pub fn new(admin_port: SocketAddr) -> Self {
        Self { admin_port: [admin_port].into(), pools: Scopes::default() }
    }

    pub async fn connect(&self, target: Target) -> Result<Box<dyn Io>, ProxyError> {
        let network = Network::new(target, Arc::clone(&self.admin_port));
        let dialed = timeout(CONNECT_WITHIN, network.dial(Protocols::Http1)).await;
        Ok(dialed.map_err(failed)?.map_err(failed)?.io)
    }

    /// Sends a request once, and streams its answer back.
    pub async fn send(
        &self,
        mut target: Target,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, ProxyError> {
        let (mut head, body) = request.into_parts();
        let is_chunked = !body.is_end_stream() && body.size_hint().exact().is_none();
        strip(&mut head.headers, true);
        if is_chunked {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if let Ok(authority) = target.authority.as_str().try_into() {
            head.headers.entry(HOST).or_insert(authority);
        }
        // Egress proxies commonly refuse CONNECT to port 80, so they get the request as it came.
        match proxy_for(&target).map_err(failed)?.filter(|_| !target.https) {
            Some(proxy) => {
                head.headers.extend(proxy.basic_auth().map(|it| (PROXY_AUTHORIZATION, it.clone())));
                let next = Origin::of(proxy.uri()).and_then(|it| it.target(Tls::default(), None));
                target = next.ok_or_else(|| failed("the egress proxy's address is not usable"))?;
            }
            None => head.uri = head.uri.path_and_query().cloned().map_or(Uri::default(), Uri::from),
        }
        head.version = Version::HTTP_11;
        head.extensions.clear();

        let (pool, body) = (self.pool(target), Arc::new(Mutex::new(body)));
        let request = move || Request::from_parts(head.clone(), lend(&body));
        let response = pool.exchange(request, Instant::now() + CONNECT_WITHIN).await;
        let mut response = response.map_err(failed)?.map(|body| Body::Untouched(Box::new(body)));
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        strip(response.headers_mut(), is_upgrade);
        *response.version_mut() = Version::HTTP_11;
        Ok(response)
    }

    fn pool(&self, target: Target) -> Arc<Pool> {
        let network = || Box::new(Network::new(target.clone(), Arc::clone(&self.admin_port)));
        let make = || Pool::new(target.clone(), network());
        self.pools.get_or_make(Digest::of_hash(&target), Instant::now(), make)
    }
}

fn strip(headers: &mut HeaderMap, keeps_upgrade: bool) {
    let upgrade = headers.get(UPGRADE).filter(|_| keeps_upgrade).cloned();
    headers::strip_connection_headers(headers);
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

/// A connection that turns out to be closed has read nothing of the body, so the next can have it.
fn lend(body: &Arc<Mutex<Incoming>>) -> RequestBody {
    if body.lock().is_end_stream() {
        return RequestBody::Whole(Default::default());
    }
    let body = Arc::clone(body);
    let frames = stream::poll_fn(move |cx| Pin::new(&mut *body.lock()).poll_frame(cx));
    RequestBody::Streamed(StreamBody::new(frames).map_err(io::Error::other).boxed_unsync())
}

fn failed(cause: impl std::fmt::Display) -> ProxyError {
    tracing::debug!(message = "a host that is not intercepted gave no answer", %cause);
    Code::UpstreamUnreachable
        .because("seawall only passes on traffic for this host, and could get no answer from it.")
}

pub async fn upgraded(upgrade: OnUpgrade) -> Option<Box<dyn Io>> {
    Some(Box::new(TokioIo::new(upgrade.await.ok()?)))
}

/// Copies both ways. `work` ends with the first side to finish, so that a peer which never closes
/// cannot hold off shutdown.
pub async fn splice(caller: Box<dyn Io>, origin: Box<dyn Io>, work: Work) {
    let (from_caller, to_caller) = tokio::io::split(caller);
    let (from_origin, to_origin) = tokio::io::split(origin);
    let up = Box::pin(copy(from_caller, to_origin));
    let down = Box::pin(copy(from_origin, to_caller));
    let (Either::Left((first, other)) | Either::Right((first, other))) =
        future::select(up, down).await;
    drop(work);
    if first.is_ok() {
        let _ = timeout(MAX_HALF_CLOSED, other).await;
    }
}

async fn copy(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut from = BufReader::with_capacity(BUFFER, from);
    net::unheld(tokio::io::copy_buf(&mut from, &mut to)).await?;
    to.shutdown().await
}
