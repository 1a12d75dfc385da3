//! The fake provider. Its failures are the preset's own examples.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{net::TcpListener, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Scene, chat_stream,
    limit::FakeLimiter,
    load::CALL_NUMBER,
    scene::{Behaviour, Enforcer, SceneFault},
};
use crate::{
    policy::{Canned, LimitHeaders, Upstream},
    util::Digest,
};

type FakeBody = UnsyncBoxBody<Bytes, Infallible>;

pub(super) struct FakeProvider {
    responder: Arc<Responder>,
    _listening: AbortOnDropHandle<()>,
}

/// What the provider saw.
#[derive(Clone, Debug, Default)]
pub(super) struct Served {
    pub sends: usize,
    /// The sends that met the scene's fault.
    pub faulted: usize,
    pub duplicates: usize,
    /// What the accepted sends took from the limit, and when the last of them came.
    pub amount: f64,
    pub last_accepted: Duration,
}

struct Responder {
    scene: Scene,
    seed: u64,
    fault: Option<Canned>,
    refusal: Option<Canned>,
    limit_headers: Option<LimitHeaders>,
    state: Mutex<ResponderState>,
}

struct ResponderState {
    started: Instant,
    limiter: Option<FakeLimiter>,
    /// By call: how often it was sent, and whether it was carried out.
    calls: HashMap<usize, (u64, bool)>,
    /// When each worker is next free.
    workers: Vec<Duration>,
    served: Served,
    /// With when each was made.
    records: Vec<(Duration, String)>,
}

enum FakeReply {
    Failure(Canned),
    Success { headers: HeaderMap, takes: Duration, record: Option<String> },
    Lost,
}

impl FakeProvider {
    pub fn start(
        listener: TcpListener,
        scene: &Scene,
        preset: &Upstream,
        seed: u64,
    ) -> anyhow::Result<Self> {
        let responder = Arc::new(Responder::new(scene, preset, seed)?);
        let listening = tokio::spawn(listen(listener, Arc::clone(&responder)));
        Ok(Self { responder, _listening: AbortOnDropHandle::new(listening) })
    }

    pub fn start_clock(&self) -> Instant {
        let now = Instant::now();
        self.responder.state.lock().started = now;
        now
    }

    pub fn served(&self) -> Served {
        self.responder.state.lock().served.clone()
    }
}

async fn listen(listener: TcpListener, responder: Arc<Responder>) {
    while let Ok((stream, _)) = listener.accept().await {
        let responder = Arc::clone(&responder);
        tokio::spawn(async move {
            stream.set_nodelay(true).ok();
            let service = service_fn(|request| responder.answer(request));
            // A lost reply is meant to end the connection with an error.
            http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.ok();
        });
    }
}

impl Responder {
    fn new(scene: &Scene, preset: &Upstream, seed: u64) -> anyhow::Result<Self> {
        let example = |name: &String| {
            let found = preset.examples.iter().find(|example| *example.name == **name);
            let missing = || format!("the preset {} has no example {name}", scene.preset);
            found.map(|example| example.response.clone()).with_context(missing)
        };

        let (mut refusal, mut limit_headers) = (None, None);
        if let Some(throttle) = &scene.provider.throttle
            && let Enforcer::Refusal { example: name, limit_headers: reports, .. } =
                &throttle.enforcer
        {
            refusal = Some(example(name)?);
            let mut names = preset.routes.iter().flat_map(|route| &route.throttle.limit_headers);
            let names = names.find(|names| names.counts == throttle.unit());
            if *reports {
                limit_headers = Some(names.context("the preset knows no such headers")?.clone());
            }
        }
        let fault = scene.provider.fault.as_ref().and_then(|fault| fault.example.as_ref());
        let enforced = scene.provider.throttle.as_ref().filter(|_| refusal.is_some());
        Ok(Self {
            state: Mutex::new(ResponderState {
                started: Instant::now(),
                limiter: enforced.map(|throttle| FakeLimiter::new(throttle.limit)),
                calls: HashMap::new(),
                workers: vec![Duration::ZERO; scene.provider.workers.unwrap_or(0)],
                served: Served::default(),
                records: Vec::new(),
            }),
            fault: fault.map(example).transpose()?,
            scene: scene.clone(),
            seed,
            refusal,
            limit_headers,
        })
    }

    async fn answer(&self, request: Request<Incoming>) -> io::Result<Response<FakeBody>> {
        let number = request.headers().get(CALL_NUMBER).and_then(|value| value.to_str().ok());
        let call = number.and_then(|number| number.parse::<u32>().ok()).unwrap_or_default();
        let is_look = request.method() == Method::GET && self.scene.app.request.body.is_some();
        let body = request.into_body().collect().await.map_err(io::Error::other)?.to_bytes();
        let bytes_per_token = self.scene.provider.throttle.as_ref().and_then(|t| t.bytes_per_token);
        let size = bytes_per_token.map_or(1.0, |bytes| body.len() as f64 / bytes);

        let reply = match if is_look { self.list() } else { self.decide(call as usize, size) } {
            FakeReply::Lost => return Err(io::ErrorKind::ConnectionReset.into()),
            FakeReply::Failure(reply) => reply,
            FakeReply::Success { mut headers, takes, .. } if self.scene.provider.streams => {
                headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
                let mut response =
                    Response::new(StreamBody::new(chat_stream(takes)).boxed_unsync());
                *response.headers_mut() = headers;
                return Ok(response);
            }
            FakeReply::Success { mut headers, takes, record } => {
                if !takes.is_zero() {
                    tokio::time::sleep(takes).await;
                }
                self.state.lock().limiter.iter_mut().for_each(|limiter| limiter.complete(size));
                headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
                Canned {
                    status: StatusCode::OK,
                    headers,
                    body: record.unwrap_or("{}".into()).into(),
                }
            }
        };
        let mut response = Response::new(Full::new(reply.body).boxed_unsync());
        (*response.status_mut(), *response.headers_mut()) = (reply.status, reply.headers);
        Ok(response)
    }

    fn list(&self) -> FakeReply {
        let state = self.state.lock();
        let page = self.scene.provider.listing.as_ref().map(|listing| {
            let listed =
                state.records.iter().filter(|(at, _)| *at + listing.lag <= state.started.elapsed());
            listing
                .page
                .replace("{records}", &Vec::from_iter(listed.map(|(_, it)| &**it)).join(","))
        });
        FakeReply::Success { headers: HeaderMap::new(), takes: Duration::ZERO, record: page }
    }

    fn decide(&self, call: usize, size: f64) -> FakeReply {
        let ResponderState { started, limiter, calls, workers, served, records } =
            &mut *self.state.lock();
        let (now, (sends, is_done)) = (started.elapsed(), calls.entry(call).or_default());
        *sends += 1;
        served.sends += usize::from(call >= self.scene.app.warm_up);

        let fault = self.scene.provider.fault.as_ref();
        let is_hit = fault.is_some_and(|fault| self.hits(fault, now, call, *sends));
        served.faulted += usize::from(is_hit);
        if let Some(failure) = self.fault.as_ref().filter(|_| is_hit) {
            return FakeReply::Failure(failure.clone());
        }
        let mut headers = HeaderMap::new();
        if let (Some(limiter), Some(refusal)) = (limiter, &self.refusal) {
            limiter.advance(now.as_secs_f64());
            let is_admitted = limiter.admit(size);
            headers = self.report(limiter);
            if !is_admitted {
                return FakeReply::Failure(self.refuse(
                    refusal,
                    headers,
                    limiter.retry_after(size),
                ));
            }
        }
        served.duplicates += usize::from(std::mem::replace(is_done, true));
        served.amount += size;
        served.last_accepted = now;
        let record = self.scene.provider.listing.as_ref().map(|listing| {
            let record = listing.record.replace("{n}", &call.to_string());
            let record = record.replace("{id}", &records.len().to_string());
            record.replace("{date}", &httpdate::fmt_http_date(SystemTime::now()))
        });
        records.extend(record.clone().map(|record| (now, record)));
        let Behaviour { latency, spread, .. } = self.scene.provider;
        match fault.filter(|_| is_hit) {
            Some(fault) if fault.loses_replies() => FakeReply::Lost,
            Some(fault) => FakeReply::Success { headers, takes: fault.takes, record },
            None => {
                let mut takes = latency + spread.mul_f64(fastrand::f64());
                if let Some(free_at) = workers.iter_mut().min() {
                    *free_at = now.max(*free_at) + takes;
                    takes = *free_at - now;
                }
                FakeReply::Success { headers, takes, record }
            }
        }
    }

    /// Whether the fault hits this send. The roll is a hash of the seed, call and send, so that it
    /// does not depend on the order of arrival.
    fn hits(&self, fault: &SceneFault, now: Duration, call: usize, send: u64) -> bool {
        let parts = [self.seed, call as u64, send].map(u64::to_le_bytes);
        let roll = Digest::of(parts.iter().map(|part| &part[..]));
        (fault.from..fault.until).contains(&now)
            && (!fault.marked_only || self.scene.app.is_marked(call))
            && (!fault.loses_replies() || fault.loses_repeats || send == 1)
            && f64::from(roll.0 as u32) <= fault.share * f64::from(u32::MAX)
    }

    fn report(&self, limiter: &FakeLimiter) -> HeaderMap {
        let Some(names) = self.limit_headers.clone() else { return HeaderMap::new() };
        let values = [
            (names.limit, (limiter.depth() as u64).to_string()),
            (Some(names.remaining), (limiter.remaining() as u64).to_string()),
            (names.reset, format!("{}ms", (limiter.until_full() * 1000.0).ceil())),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name?, value.parse().ok()?))).collect()
    }

    fn refuse(&self, example: &Canned, limits: HeaderMap, wait: u64) -> Canned {
        let mut refusal = example.clone();
        refusal.headers.extend(limits);
        refusal.headers.remove(header::RETRY_AFTER);
        let enforcer = self.scene.provider.throttle.as_ref().map(|throttle| &throttle.enforcer);
        if let Some(Enforcer::Refusal { retry_after: true, .. }) = enforcer {
            refusal.headers.insert(header::RETRY_AFTER, wait.into());
        }
        refusal
    }
}
