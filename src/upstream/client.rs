//! A small client for seawall's own requests: the admin API, Prometheus, Slack, Sentry and a
//! trace collector.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response,
    header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST, USER_AGENT},
};
use http_body_util::{BodyExt, Limited};
use percent_encoding::percent_decode_str;
use tokio::time::{Instant, timeout_at};
use url::{Position, Url};

use super::{Freshness, Network, Pool, Protocols, RequestBody, SendFailure};
use crate::policy::{EgressProxy, Secret, Target, Tls};

const MAX_ANSWER: usize = 128 << 20;

/// Its errors name the host and nothing more of the URL, which for a webhook is the secret.
pub struct Client {
    base: Url,
    pool: Arc<Pool>,
    /// Sent with every request.
    pub headers: HeaderMap,
    /// For a whole exchange.
    pub timeout: Duration,
}

impl Client {
    /// A user and password in `url` become basic authentication.
    pub fn new(url: &str) -> anyhow::Result<Self> {
        Self::with_tls(url, Tls::default())
    }

    pub fn with_tls(url: &str, tls: Tls) -> anyhow::Result<Self> {
        let base = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.context("expected a URL that starts with http:// or https://")?;
        let https = base.scheme() == "https";
        let target = Target {
            https,
            authority: base[Position::BeforeHost..Position::AfterPort].parse()?,
            base_path: String::new(),
            http2: false,
            tls,
            proxy: https.then(proxy_from_environment).flatten(),
        };
        let agent = HeaderValue::from_static(concat!("seawall/", env!("CARGO_PKG_VERSION")));
        let mut headers = HeaderMap::from_iter([(USER_AGENT, agent)]);
        if !base.username().is_empty() {
            let pair = format!("{}:{}", base.username(), base.password().unwrap_or_default());
            let encoded = STANDARD.encode(Vec::from_iter(percent_decode_str(&pair)));
            headers.insert(AUTHORIZATION, format!("Basic {encoded}").try_into()?);
        }
        let network = Box::new(Network::new(target.clone(), Arc::default()));
        let pool = Arc::new(Pool::new(target, network));
        headers.insert(HOST, pool.host().clone());
        Ok(Self { base, pool, headers, timeout: Duration::from_secs(30) })
    }

    pub fn with_bearer(mut self, token: &str) -> anyhow::Result<Self> {
        let value = format!("Bearer {}", token.trim()).try_into();
        self.headers.insert(AUTHORIZATION, value.context("the token holds a control character")?);
        Ok(self)
    }

    pub fn host(&self) -> &str {
        self.pool.target().authority.as_str()
    }

    /// `path`, which may have a query, goes after the URL's own. An empty one means the URL as it
    /// is. A body is JSON unless `headers` says otherwise.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: impl Into<Bytes>,
    ) -> anyhow::Result<Response<Bytes>> {
        let target = match path {
            "" => self.base[Position::BeforePath..Position::AfterQuery].to_owned(),
            _ => format!("{}{path}", self.base.path().trim_end_matches('/')),
        };
        let (mut headers, body) = (self.headers.clone(), body.into());
        if method != Method::GET {
            headers.insert(CONTENT_LENGTH, body.len().into());
            headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        }
        let mut request = Request::builder().method(method).uri(target).body(body)?;
        *request.headers_mut() = headers;

        let deadline = Instant::now() + self.timeout;
        let late = || anyhow!("nothing came within {}", humantime::format_duration(self.timeout));
        let answer = timeout_at(deadline, self.exchange(request, deadline)).await;
        answer.unwrap_or_else(|_| Err(late())).context(format!("no answer from {}", self.host()))
    }

    async fn exchange(
        &self,
        request: Request<Bytes>,
        deadline: Instant,
    ) -> anyhow::Result<Response<Bytes>> {
        let mut idle =
            self.pool.reuse(Protocols::Http1, Freshness::Recent, Instant::now(), || false);
        let (head, body) = loop {
            let (connection, reused) = match idle.take() {
                Some(connection) => (connection, true),
                None => (self.pool.open(Protocols::Http1, deadline + self.timeout).await?, false),
            };
            match self.pool.send(connection, request.clone().map(RequestBody::Whole)).await {
                Ok(response) => break response.into_parts(),
                Err(SendFailure::Closed) if reused => {}
                Err(SendFailure::Closed) => bail!("the connection closed as soon as it opened"),
                Err(SendFailure::Failed(error)) => return Err(error.into()),
            }
        };
        let body = Limited::new(body, MAX_ANSWER).collect().await;
        Ok(Response::from_parts(head, body.map_err(anyhow::Error::from_boxed)?.to_bytes()))
    }
}

/// Sentry's and OpenTelemetry's own clients follow these variables, so operators expect it.
fn proxy_from_environment() -> Option<EgressProxy> {
    let variable = |name: &str| {
        let value = std::env::var(name).or_else(|_| std::env::var(name.to_ascii_lowercase()));
        value.ok().filter(|value| !value.is_empty())
    };
    Some(EgressProxy {
        url: Secret::new(variable("HTTPS_PROXY")?),
        no_proxy: format!("localhost,127.0.0.0/8,::1,{}", variable("NO_PROXY").unwrap_or_default()),
    })
}
