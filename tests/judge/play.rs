//! The two clients.

use std::{convert::Infallible, fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, Request, Response, StatusCode, header::RETRY_AFTER};
use http_body_util::{BodyExt, Empty, Full, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use seawall::in_process::{
    BoxError, Dial, Dialed, Durable, LazyStore, Port, Protocols, Proxy, ProxyService, Time,
    parse_policy,
};
use tokio::{
    io::duplex,
    time::{Instant, sleep, timeout},
};
use tower::ServiceExt;

use crate::{
    provider::{Met, Provider},
    scene::{Call, Part, Scene},
    stalls,
};

/// Only what a user would have to write: that calls are reads, and how long one may take.
const POLICY: &str =
    "upstreams: { api: { url: 'http://127.0.0.1:9', effect: none, timeout: { attempt: 120s } } }";
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(120);
const ENDPOINTS: [&str; 6] = ["users", "reports", "items", "orders", "files", "notes"];
const PIPE_SIZE: usize = 4096;
/// The plain client gives up rather than wait longer, as seawall does.
const MAX_WAIT: f64 = 30.0;

pub struct CallResult {
    pub is_served: bool,
    pub seconds: f64,
    pub met: Met,
}

impl fmt::Display for CallResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { is_served, seconds, met: Met { times, faults, .. } } = self;
        let end = if *is_served { "served" } else { "failed" };
        write!(f, "{end} in {seconds:.2} s, sent {times:.3?}, met {faults:?}")
    }
}

/// Three attempts, with backoff and `Retry-After`.
pub fn plainly(scene: &Scene, jitter_seed: u64) -> Vec<CallResult> {
    play(scene, jitter_seed, |provider| {
        move |call| {
            let provider = Arc::clone(&provider);
            async move {
                for backoff in [0.1, 0.2] {
                    let (status, headers) = send_plainly(&provider, &call).await;
                    let asked =
                        headers.get(RETRY_AFTER).map(|it| it.to_str().unwrap().parse().unwrap());
                    if status.is_success() || asked > Some(MAX_WAIT) {
                        return status.is_success();
                    }
                    sleep(Duration::from_secs_f64(
                        asked.unwrap_or(backoff * (0.75 + fastrand::f64() / 2.0)),
                    ))
                    .await;
                }
                send_plainly(&provider, &call).await.0.is_success()
            }
        }
    })
}

async fn send_plainly(provider: &Provider, call: &Call) -> (StatusCode, HeaderMap) {
    let stall = stalls::of_next_send(provider, call);
    let (status, headers) = provider.answer(call).await;
    if let Some(stall) = stall.filter(|_| status.is_success()) {
        // The plain client has seawall's limit on the wait for a head.
        if stall > ATTEMPT_TIMEOUT && provider.scene.stalls.is_some_and(|it| !it.is_stream) {
            sleep(ATTEMPT_TIMEOUT).await;
            return (StatusCode::GATEWAY_TIMEOUT, HeaderMap::new());
        }
        sleep(stall).await;
    }
    (status, headers)
}

/// One attempt, to seawall.
pub fn through_seawall(scene: &Scene) -> Vec<CallResult> {
    play(scene, scene.seed, |provider| {
        let policy = [POLICY, scene.stalls.map_or("", |_| stalls::SETTINGS)].join("\n");
        let policy = parse_policy(&policy).unwrap_or_else(|problems| panic!("{problems}"));
        let store = LazyStore::new(policy.store.clone());
        let proxy =
            Proxy::new(policy, move |_| Box::new(Pipes(Arc::clone(&provider))), Default::default());
        let port = Port { upstream: None, loopback: true };
        let service = ProxyService::new(Durable::new(proxy, store, Time::now), port, false);
        move |call| {
            let (service, (ours, theirs)) = (service.clone(), duplex(PIPE_SIZE));
            let service = service_fn(move |request| service.clone().oneshot(request));
            tokio::spawn(
                server::conn::http1::Builder::new().serve_connection(TokioIo::new(theirs), service),
            );
            async move {
                let (mut sender, connection) =
                    client::conn::http1::handshake(TokioIo::new(ours)).await.unwrap();
                tokio::spawn(connection);
                let (head, body) = sender.send_request(request(&call)).await.unwrap().into_parts();
                head.status.is_success() && body.collect().await.is_ok()
            }
        }
    })
}

fn play<C, F>(
    scene: &Scene,
    jitter_seed: u64,
    client: impl FnOnce(Arc<Provider>) -> C,
) -> Vec<CallResult>
where
    C: Fn(Call) -> F,
    F: Future<Output = bool>,
{
    // Jitter comes from the thread's generator.
    fastrand::seed(jitter_seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let provider = Arc::new(Provider::new(scene));
        let client = client(Arc::clone(&provider));
        let results = scene.calls.iter().map(async |call| {
            sleep(Duration::from_secs_f64(call.at)).await;
            let began = Instant::now();
            let is_served = timeout(scene.patience, client(*call)).await == Ok(true);
            CallResult {
                is_served,
                seconds: began.elapsed().as_secs_f64(),
                met: provider.met(call),
            }
        });
        join_all(results).await
    })
}

fn request(call: &Call) -> Request<Full<Bytes>> {
    let text = if call.value(Part::Request) == 0 { 0 } else { call.number + 1 };
    let body = format!(r#"{{"model":"m{}","text":"{text}"}}"#, call.value(Part::Model));
    Request::post(format!(
        "/api/{}/{}",
        ENDPOINTS[call.value(Part::Endpoint)],
        call.value(Part::Resource)
    ))
    .header("host", "localhost")
    .header("authorization", format!("Bearer {}", call.value(Part::Credential)))
    .header("x-call", call.number)
    .body(body.into())
    .unwrap()
}

struct Pipes(Arc<Provider>);

#[async_trait]
impl Dial for Pipes {
    async fn dial(&self, _: Protocols) -> Result<Dialed, BoxError> {
        let (provider, (ours, theirs)) = (Arc::clone(&self.0), duplex(PIPE_SIZE));
        let service = service_fn(move |request| answer(Arc::clone(&provider), request));
        tokio::spawn(
            server::conn::http1::Builder::new().serve_connection(TokioIo::new(theirs), service),
        );
        Ok(Dialed { io: Box::new(ours), http2: false })
    }
}

async fn answer(
    provider: Arc<Provider>,
    request: Request<Incoming>,
) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>, Infallible> {
    let number: usize = request.headers()["x-call"].to_str().unwrap().parse().unwrap();
    request.into_body().collect().await.unwrap();
    if let Some(stalls) = provider.scene.stalls {
        return Ok(
            stalls::answer(Arc::clone(&provider), provider.scene.calls[number], stalls).await
        );
    }
    let mut response = Response::new(Empty::new().boxed_unsync());
    (*response.status_mut(), *response.headers_mut()) =
        provider.answer(&provider.scene.calls[number]).await;
    Ok(response)
}
