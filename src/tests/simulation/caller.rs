//! An app that makes one call, over a connection of its own, and may leave at any moment.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use http::{HeaderMap, Method, Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::{client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::duplex,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{millis, provider::TURN};
use crate::{durable::Durable, proxy::Port, server::ProxyService};

pub const CREDENTIALS: usize = 2;

#[derive(Clone, Debug)]
pub struct Plan {
    pub number: usize,
    /// Tells a caller's repeats of one call apart.
    pub copy: usize,
    key: Option<usize>,
    pub is_queued: bool,
    /// Writes of the same text are twins.
    pub text: Option<usize>,
    pub credential: String,
    pub method: Method,
    pub timeout: Option<Duration>,
    priority: &'static str,
    starts_after: Duration,
    pub leaves_after: Duration,
}

#[derive(Debug)]
pub struct Seen {
    pub began: Instant,
    pub left: Option<Instant>,
    pub head: Option<(Instant, StatusCode, HeaderMap)>,
    /// `None` if it broke off.
    pub body: Option<String>,
}

impl Plan {
    pub fn random(rng: &mut Rng, number: usize, spread: Duration) -> Self {
        Self {
            method: rng
                .choice([Method::GET, Method::GET, Method::PUT, Method::POST, Method::POST])
                .unwrap(),
            timeout: (rng.u8(..5) == 0).then(|| millis(rng, &[30, 300, 3000])),
            priority: rng.choice(["high", "normal", "normal", "low"]).unwrap(),
            starts_after: spread.mul_f64(rng.f64()),
            leaves_after: if rng.u8(..5) == 0 {
                Duration::from_millis(rng.u64(..1500))
            } else {
                Duration::MAX
            },
            ..Self::healthy(number, rng.usize(..CREDENTIALS))
        }
    }

    /// The first hundred come at a rate that an overloaded provider can take, and the rest do not.
    pub fn in_a_spike(rng: &mut Rng, number: usize) -> Self {
        let (calm, spike) = (number.min(100) as u32, number.saturating_sub(100) as u32);
        let plan = Self::random(rng, number, Duration::ZERO);
        let leaves_after = if rng.u8(..10) == 0 { plan.leaves_after } else { 50 * TURN };
        Self { starts_after: calm * TURN * 2 + spike * TURN / 2, leaves_after, ..plan }
    }

    pub fn healthy(number: usize, credential: usize) -> Self {
        Self {
            number,
            copy: 0,
            key: None,
            is_queued: false,
            text: None,
            credential: format!("key-{credential}"),
            method: Method::GET,
            timeout: None,
            priority: "normal",
            starts_after: Duration::from_secs(1),
            leaves_after: Duration::MAX,
        }
    }

    pub fn write(number: usize, key: Option<usize>, is_queued: bool) -> Self {
        let (method, starts_after) = (Method::POST, Duration::ZERO);
        Self { method, key, is_queued, starts_after, ..Self::healthy(number, number % CREDENTIALS) }
    }

    fn request(&self) -> Request<Full<Bytes>> {
        let mut request = Request::builder()
            .method(&self.method)
            .uri("/main/thing")
            .header("authorization", &self.credential)
            .header("x-call", self.number)
            .header("x-correlation-id", self.copy)
            .header("seawall-priority", self.priority);
        if let Some(key) = self.key {
            request = request.header("idempotency-key", key);
        }
        if self.is_queued {
            request = request.header("prefer", "respond-async");
        }
        if let Some(timeout) = self.timeout {
            request = request.header("seawall-timeout", format!("{timeout:?}"));
        }
        let text = self.text.map(|text| format!(r#""text":"{text}""#)).unwrap_or_default();
        let body = if self.method == Method::GET { String::new() } else { format!("{{{text}}}") };
        request.body(body.into()).unwrap()
    }
}

impl Seen {
    pub fn header(&self, name: &str) -> &str {
        let value = self.head.as_ref().and_then(|(.., headers)| headers.get(name));
        value.map_or("", |value| value.to_str().unwrap())
    }
}

pub async fn call(durable: Arc<Durable>, plan: Plan, killed: CancellationToken) -> Seen {
    sleep(plan.starts_after).await;
    let (ours, theirs) = duplex(4096);
    let service = ProxyService::new(durable, Port { upstream: None, loopback: true }, false);
    let service = service_fn(move |request| service.clone().oneshot(request));
    let serving =
        server::conn::http1::Builder::new().serve_connection(TokioIo::new(theirs), service);
    tokio::spawn(killed.run_until_cancelled_owned(serving));
    let (mut sender, connection) =
        client::conn::http1::handshake(TokioIo::new(ours)).await.unwrap();
    let connection = tokio::spawn(connection);

    let mut seen = Seen { began: Instant::now(), left: None, head: None, body: None };
    let exchange = async {
        let (head, body) = sender.send_request(plan.request()).await.ok()?.into_parts();
        seen.head = Some((Instant::now(), head.status, head.headers));
        let body = body.collect().await.ok()?.to_bytes();
        seen.body = String::from_utf8(body.into()).ok();
        Some(())
    };
    let left = timeout(plan.leaves_after, exchange).await.is_err();
    seen.left = left.then(Instant::now);
    connection.abort();
    seen
}
