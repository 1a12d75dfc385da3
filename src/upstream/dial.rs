//! Opening a connection: name, TCP, the egress proxy and TLS.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use hyper_util::client::legacy::connect::{HttpConnector, proxy::Tunnel};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use super::{BoxError, proxy_for, resolve::Resolver, socket::UpstreamSocket, tls};
use crate::policy::Target;

/// A peer that vanished without a word is found in about twice this time, idle or not.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(15);

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocols {
    Http1,
    PreferHttp2,
}

pub struct Dialed {
    pub io: Box<dyn Io>,
    pub http2: bool,
}

/// A way to reach one target: the network, or in simulations a pipe.
#[async_trait]
pub trait Dial: Send + Sync {
    async fn dial(&self, protocols: Protocols) -> Result<Dialed, BoxError>;
}

pub struct Network {
    target: Target,
    resolver: Resolver,
    tcp: HttpConnector<Resolver>,
    tls: OnceLock<rustls::ClientConfig>,
    own_ports: Arc<[SocketAddr]>,
}

impl Network {
    /// `own_ports` are seawall's listeners, which no call may loop back into.
    pub fn new(target: Target, own_ports: Arc<[SocketAddr]>) -> Self {
        let resolver = Resolver::default();
        let mut tcp = HttpConnector::new_with_resolver(resolver.clone());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE_AFTER));
        tcp.set_keepalive_interval(Some(KEEPALIVE_AFTER / 3));
        tcp.set_keepalive_retries(Some(3));
        Self { target, resolver, tcp, tls: OnceLock::new(), own_ports }
    }

    async fn connect(&self) -> Result<TcpStream, BoxError> {
        let origin = self.target.origin()?;
        let stream = match proxy_for(&self.target)? {
            None => self.tcp.clone().oneshot(origin).await?,
            Some(proxy) => {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), self.tcp.clone());
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                tunnel.oneshot(origin).await?
            }
        };
        Ok(stream.into_inner())
    }

    fn refuse_loop(&self, stream: &TcpStream) -> Result<(), BoxError> {
        let (peer, local) = (stream.peer_addr()?, stream.local_addr()?);
        let on_this_host = peer.ip().is_loopback() || peer.ip() == local.ip();
        let is_peer = |own: &SocketAddr| {
            own.port() == peer.port()
                && (own.ip() == peer.ip() || (own.ip().is_unspecified() && on_this_host))
        };
        if self.own_ports.iter().any(is_peer) {
            return Err("the upstream's address is seawall's own".into());
        }
        Ok(())
    }

    /// Copies of one configuration share its cache of sessions to resume.
    fn tls(&self, protocols: Protocols) -> Result<TlsConnector, BoxError> {
        let mut config = match self.tls.get() {
            Some(config) => config.clone(),
            None => {
                let config = tls::client_config(&self.target.tls)?;
                self.tls.get_or_init(|| config).clone()
            }
        };
        config.alpn_protocols = match protocols {
            Protocols::Http1 => vec![b"http/1.1".into()],
            Protocols::PreferHttp2 => vec![b"h2".into(), b"http/1.1".into()],
        };
        Ok(Arc::new(config).into())
    }
}

#[async_trait]
impl Dial for Network {
    async fn dial(&self, protocols: Protocols) -> Result<Dialed, BoxError> {
        let attempt = self.resolver.begin_attempt();
        let stream = self.connect().await?;
        attempt.succeeded();
        self.refuse_loop(&stream)?;
        let stream = UpstreamSocket::new(stream);
        if !self.target.https {
            return Ok(Dialed { io: Box::new(stream), http2: protocols == Protocols::PreferHttp2 });
        }
        let host = self.target.authority.host().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned())?;
        let stream = self.tls(protocols)?.connect(name, stream).await?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(Dialed { io: Box::new(stream), http2 })
    }
}
