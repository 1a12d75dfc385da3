//! A small client for seawall's own requests: the admin API, Prometheus, Slack, Sentry and a
//! trace collector.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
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

use super::{Network, Pool, RequestBody, egress::proxy_in};
use crate::policy::{Target, Tls};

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
            // Sentry's and OpenTelemetry's own clients follow it, so operators expect that.
            proxy: proxy_in("HTTPS_PROXY").filter(|_| https),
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
        let request = move || request.clone().map(RequestBody::Whole);
        let (head, body) = self.pool.exchange(request, deadline + self.timeout).await?.into_parts();
        let body = Limited::new(body, MAX_ANSWER).collect().await;
        Ok(Response::from_parts(head, body.map_err(anyhow::Error::from_boxed)?.to_bytes()))
    }
}
