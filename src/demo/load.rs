//! The app: it makes a scene's calls, and never retries unless the scene says so.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderName, Method, Request};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Scene, scene::App};

/// Tells the fake provider which call a send belongs to.
pub(super) const CALL_NUMBER: HeaderName = HeaderName::from_static("x-demo-call");

/// How one call went. Times count from the start of the scene.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallResult {
    pub began: Duration,
    pub ended: Duration,
    pub is_marked: bool,
    pub succeeded: bool,
    /// How many times it was sent to the provider, or to the gateway in front of it.
    pub sends: usize,
}

struct LoadGenerator<'a> {
    app: &'a App,
    base: &'a str,
    started: Instant,
    client: Client<HttpConnector, Full<Bytes>>,
}

pub(super) async fn drive(scene: &Scene, started: Instant, base: &str) -> Vec<CallResult> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let generator = &LoadGenerator { app: &scene.app, base, started, client };
    let numbers = 0..scene.app.calls;
    let Some(per_second) = scene.app.per_second else {
        let mut calls = Vec::new();
        for number in numbers {
            calls.push(generator.call(number).await);
        }
        return calls.split_off(scene.app.warm_up);
    };
    join_all(numbers.map(async |number| {
        sleep_until(started + scene.app.start_of(number, per_second)).await;
        generator.call(number).await
    }))
    .await
    .split_off(scene.app.warm_up)
}

impl LoadGenerator<'_> {
    async fn call(&self, number: usize) -> CallResult {
        let (began, is_marked) = (self.started.elapsed(), self.app.is_marked(number));
        let mut call = CallResult { began, ended: began, is_marked, succeeded: false, sends: 0 };
        for _ in 0..=self.app.repeats {
            let answer =
                timeout(self.app.patience, self.send(number)).await.ok().and_then(Result::ok);
            let (succeeded, sends) = answer.unwrap_or((false, 1));
            call = CallResult {
                ended: self.started.elapsed(),
                succeeded,
                sends: call.sends + sends,
                ..call
            };
            if succeeded {
                break;
            }
        }
        call
    }

    async fn send(&self, number: usize) -> anyhow::Result<(bool, usize)> {
        let App { request, marked_path, marked_body, .. } = self.app;
        let prompt = "word ".repeat(fastrand::Rng::with_seed(number as u64).usize(40..360));
        let fill =
            |text: &str| text.replace("{n}", &number.to_string()).replace("{prompt}", &prompt);
        let is_marked = self.app.is_marked(number);
        let path = marked_path.as_ref().filter(|_| is_marked).unwrap_or(&request.path);
        let body = marked_body.as_ref().filter(|_| is_marked).or(request.body.as_ref());

        let method = if body.is_some() { Method::POST } else { Method::GET };
        let mut head = Request::builder().method(method).uri([self.base, &fill(path)].concat());
        for (name, value) in &request.headers {
            head = head.header(name, fill(value));
        }
        let body = body.map(|body| fill(body)).unwrap_or_default();
        let request = head.header(CALL_NUMBER, number).body(body.into())?;
        let (head, body) = self.client.request(request).await?.into_parts();
        body.collect().await?;
        let attempts = head.headers.get("seawall-attempts");
        let sends = attempts.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(1);
        Ok((head.status.is_success(), sends))
    }
}
