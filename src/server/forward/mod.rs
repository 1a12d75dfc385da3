//! The forward proxy, which exists only when some upstream has `intercept`.
//!
//! A request for an intercepted host is rewritten into the call that an SDK with a base URL would
//! have made, so nothing after this module knows the difference. All else passes through.

mod authority;
mod ca_folder;
mod destination;
mod passthrough;

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use authority::CertificateAuthority;
pub use authority::{bundle, is_within};
pub use ca_folder::TrustFiles;
use destination::Origin;
use futures_util::future::BoxFuture;
use http::{
    HeaderMap, Method, Request, Response, StatusCode, Version, header::HOST, uri::PathAndQuery,
};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use parking_lot::Mutex;
use passthrough::{Passthrough, splice, upgraded};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tower::Service;

use super::{Launch, ProxyService};
use crate::{
    durable::Durable,
    policy::{Policy, Target, Tls, Upstream},
    proxy::{Body, Code, ProxyError, headers, response},
    upstream::{EgressProxies, Io},
};

/// The first byte of a TLS handshake (RFC 8446, section 5.1).
const TLS_HANDSHAKE: u8 = 22;

pub struct ForwardProxy {
    /// Those of the start. A running app would refuse the certificate of one that a reload adds.
    names: Vec<String>,
    ca: CertificateAuthority,
    /// `None` if the CA is not kept on disk.
    pub trust_files: Option<TrustFiles>,
    egress: EgressProxies,
    passthrough: Passthrough,
}

/// The forward proxy, as one connection has it.
pub struct ForwardService {
    proxy: Arc<ForwardProxy>,
    durable: Arc<Durable>,
    from_loopback: bool,
    /// Inside an intercepted tunnel, the origin that it was opened for.
    origin: Option<Origin>,
    /// What the connection becomes once it has been upgraded.
    sequel: Mutex<Option<BoxFuture<'static, Option<InterceptedTunnel>>>>,
}

/// The inside of a tunnel to an intercepted host, to be served as a connection of its own.
pub struct InterceptedTunnel {
    pub io: Box<dyn Io>,
    pub service: Arc<ForwardService>,
}

impl ForwardProxy {
    /// `None` if the policy intercepts nothing.
    pub fn start(
        policy: &Policy,
        launch: &Launch,
        admin_port: SocketAddr,
    ) -> anyhow::Result<Option<Arc<Self>>> {
        let names = policy.intercepted_names();
        if names.is_empty() {
            return Ok(None);
        }
        let (ca, trust_files) = if launch.ca_in_memory {
            (CertificateAuthority::covering(&names, Vec::new())?, None)
        } else {
            ca_folder::open(policy, &names).map(|(ca, files)| (ca, Some(files)))?
        };
        let (egress, passthrough) = (launch.egress.clone(), Passthrough::new(admin_port));
        Ok(Some(Arc::new(Self { names, ca, trust_files, egress, passthrough })))
    }

    /// What apps must trust, in PEM.
    pub fn roots(&self) -> String {
        self.ca.roots()
    }
}

impl ForwardService {
    pub fn new(proxy: Arc<ForwardProxy>, durable: Arc<Durable>, from_loopback: bool) -> Self {
        Self { proxy, durable, from_loopback, origin: None, sequel: Mutex::default() }
    }

    /// The origin of a request that is meant for a forward proxy, and not for a base URL.
    pub fn origin_of(&self, request: &Request<Incoming>) -> Option<Origin> {
        if self.origin.is_some() {
            return self.origin.clone();
        }
        // Every HTTP/2 request names an origin.
        let origin = Origin::of(request.uri()).filter(|_| request.version() != Version::HTTP_2)?;
        let is_connect = request.method() == Method::CONNECT;
        (self.from_loopback || is_connect || self.upstream_for(&origin).is_some()).then_some(origin)
    }

    pub async fn answer(
        self: Arc<Self>,
        origin: Origin,
        request: Request<Incoming>,
        over_limit: bool,
    ) -> Response<Body> {
        let answer = if over_limit {
            Err(super::service::too_many_connections())
        } else if request.method() == Method::CONNECT {
            self.open_tunnel(origin, request).await
        } else {
            self.forward(origin, request).await
        };
        answer.unwrap_or_else(|error| {
            let id = headers::ensure_correlation_id(&mut HeaderMap::new());
            response::render(None, &id, error.into())
        })
    }

    /// Runs what the connection has been upgraded to, if anything.
    pub async fn after_upgrade(&self) -> Option<InterceptedTunnel> {
        let sequel = self.sequel.lock().take()?;
        sequel.await
    }

    fn upstream_for(&self, origin: &Origin) -> Option<Arc<Upstream>> {
        let snapshot = self.durable.proxy.snapshot();
        origin
            .intercepted_by(&snapshot.policy)
            .filter(|_| origin.is_among(&self.proxy.names))
            .cloned()
    }

    async fn open_tunnel(
        &self,
        origin: Origin,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, ProxyError> {
        if self.origin.is_some() {
            return Err(Code::BadRequest.because("This connection is a tunnel already."));
        }
        let caller = hyper::upgrade::on(&mut request);
        if let Some(upstream) = self.upstream_for(&origin) {
            let patience = self.durable.proxy.snapshot().policy.limits.slow_caller;
            let inner = Self::new(self.proxy.clone(), self.durable.clone(), self.from_loopback);
            let accept = inner.accept(caller, origin, Arc::clone(&upstream.name), patience);
            *self.sequel.lock() = Some(Box::pin(accept));
        } else {
            // What a tunnel carries is TLS, as far as the choice of an egress proxy goes.
            let target = self.passthrough_target(&Origin { https: true, ..origin }, None)?;
            let far_end = self.proxy.passthrough.connect(Target { https: false, ..target }).await?;
            self.splice_after_upgrade(caller, async { Some(far_end) });
        }
        Ok(Response::default())
    }

    /// Some clients open a tunnel for plain HTTP too.
    async fn accept(
        self,
        caller: OnUpgrade,
        origin: Origin,
        upstream: Arc<str>,
        patience: Duration,
    ) -> Option<InterceptedTunnel> {
        let mut io = BufReader::with_capacity(1, upgraded(caller).await?);
        let https = *timeout(patience, io.fill_buf()).await.ok()?.ok()?.first()? == TLS_HANDSHAKE;
        let io: Box<dyn Io> = if https {
            let handshake = async {
                let config = self.proxy.ca.server_config(&origin.host, SystemTime::now())?;
                anyhow::Ok(timeout(patience, TlsAcceptor::from(config).accept(io)).await??)
            };
            let warn = |cause: &anyhow::Error| {
                let message = "a caller gave up its TLS handshake; it may not trust seawall's CA";
                tracing::warn!(message, upstream = &*upstream, %cause);
            };
            Box::new(handshake.await.inspect_err(warn).ok()?)
        } else {
            Box::new(io)
        };
        let service = Arc::new(Self { origin: Some(Origin { https, ..origin }), ..self });
        Some(InterceptedTunnel { io, service })
    }

    async fn forward(
        &self,
        origin: Origin,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, ProxyError> {
        let upstream = self.upstream_for(&origin);
        let path = request.uri().path_and_query().map_or("/", PathAndQuery::as_str);
        if let Some((port, path)) = upstream.as_ref().and_then(|it| origin.as_call_to(it, path)) {
            let too_long = |_| Code::HeadTooLarge.because("The request's path is too long.");
            *request.uri_mut() = path.try_into().map_err(too_long)?;
            // With no name by which it was addressed, seawall leaves a `Location` as it is.
            request.headers_mut().remove(HOST);
            let mut service = ProxyService::new(Arc::clone(&self.durable), port, false);
            let Ok(response) = service.call(request).await;
            return Ok(response);
        }
        let target = self.passthrough_target(&origin, upstream.as_deref())?;
        let caller = hyper::upgrade::on(&mut request);
        let mut response = self.proxy.passthrough.send(target, request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.splice_after_upgrade(caller, upgraded(hyper::upgrade::on(&mut response)));
        }
        Ok(response)
    }

    /// `upstream` is the one that intercepts other paths of the origin, and so knows the way there.
    fn passthrough_target(
        &self,
        origin: &Origin,
        upstream: Option<&Upstream>,
    ) -> Result<Target, ProxyError> {
        if !self.from_loopback {
            return Err(Code::Forbidden.because(
                "No upstream intercepts this, and seawall passes on other traffic only from loopback.",
            ));
        }
        let (tls, proxy) = match upstream.map(Upstream::url) {
            // The policy's client certificate is a credential, and stays within `url`.
            Some(url) => (Tls { client: None, ..url.tls.clone() }, url.proxy.clone()),
            None => (Tls::default(), self.durable.proxy.snapshot().policy.intercept.proxy.clone()),
        };
        let target = origin.target(tls, proxy).map(|target| self.proxy.egress.apply(target));
        target.ok_or_else(|| Code::BadRequest.because("The host is not a valid one."))
    }

    fn splice_after_upgrade(
        &self,
        caller: OnUpgrade,
        far_end: impl Future<Output = Option<Box<dyn Io>>> + Send + 'static,
    ) {
        let work = self.durable.proxy.workload.begin();
        *self.sequel.lock() = Some(Box::pin(async move {
            splice(upgraded(caller).await?, far_end.await?, work).await;
            None
        }));
    }
}
