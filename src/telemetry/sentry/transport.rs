//! Sends events as envelopes, and keeps to Sentry's rate limits.
//!
//! See <https://develop.sentry.dev/sdk/>.

use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use serde_json::{Value, json};
use tokio::{sync::mpsc::Receiver, time::Instant};
use tokio_util::sync::CancellationToken;
use url::{Position, Url};

use crate::{telemetry::exporters, upstream::Client};

const RETRYABLE: [StatusCode; 3] =
    [StatusCode::BAD_GATEWAY, StatusCode::SERVICE_UNAVAILABLE, StatusCode::GATEWAY_TIMEOUT];
const UNSTATED_LIMIT: Duration = Duration::from_secs(60);
const MAX_LIMIT: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Transport(Client);

impl Transport {
    pub fn new(dsn: &str) -> anyhow::Result<Self> {
        let dsn = Url::parse(dsn)?;
        let (prefix, project) =
            dsn.path().trim_end_matches('/').rsplit_once('/').context("it names no project")?;
        ensure!(!dsn.username().is_empty(), "it has no key");
        let (scheme, host) = (dsn.scheme(), &dsn[Position::BeforeHost..Position::AfterPort]);
        let mut client =
            Client::new(&format!("{scheme}://{host}{prefix}/api/{project}/envelope/"))?;
        let auth = format!(
            "Sentry sentry_version=7, sentry_key={}, sentry_client=seawall/{}",
            dsn.username(),
            env!("CARGO_PKG_VERSION")
        );
        client.headers.insert("x-sentry-auth", auth.try_into()?);
        let envelope = HeaderValue::from_static("application/x-sentry-envelope");
        client.headers.insert(CONTENT_TYPE, envelope);
        client.timeout = Duration::from_secs(10);
        Ok(Self(client))
    }

    pub fn host(&self) -> &str {
        self.0.host()
    }

    pub async fn run(self, mut queued: Receiver<Value>, stopping: CancellationToken) {
        let mut limited_until = Instant::now();
        loop {
            let next = stopping.run_until_cancelled(queued.recv()).await.flatten();
            let Some(event) = next.or_else(|| queued.try_recv().ok()) else { return };
            // Sentry asks that events be dropped while a limit lasts, not kept for later.
            if Instant::now() < limited_until {
                continue;
            }
            let answer = exporters::post(&self.0, envelope(&event), &RETRYABLE, &stopping).await;
            if let Some(limit) = answer.as_ref().ok().and_then(limit) {
                limited_until = Instant::now() + limit;
                tracing::warn!(
                    message = "Sentry asks for a pause",
                    for_ms = limit.as_millis() as u64
                );
            } else if let Err(cause) = answer.and_then(|answer| exporters::accepted(&answer)) {
                tracing::warn!(message = "cannot report to Sentry", cause = format!("{cause:#}"));
            }
        }
    }
}

fn envelope(event: &Value) -> Bytes {
    let (head, payload) = (json!({ "event_id": event["event_id"] }), event.to_string());
    let item = json!({ "type": "event", "length": payload.len() });
    format!("{head}\n{item}\n{payload}\n").into()
}

/// For how long Sentry wants no more errors. Any answer may say so, as `60:error;session:key, …`.
fn limit(answer: &Response<Bytes>) -> Option<Duration> {
    let on_errors = |quota: &str| {
        let mut parts = quota.split(':');
        let (wait, categories) = (exporters::seconds(parts.next()?)?, parts.next()?);
        categories.split(';').any(|it| matches!(it, "" | "default" | "error")).then_some(wait)
    };
    let quotas = answer.headers().get("x-sentry-rate-limits").and_then(|it| it.to_str().ok());
    let stated = quotas.and_then(|quotas| quotas.split(',').filter_map(on_errors).max());
    let refused = (answer.status() == StatusCode::TOO_MANY_REQUESTS)
        .then(|| exporters::retry_after(answer.headers()).unwrap_or(UNSTATED_LIMIT));
    stated.or(refused).map(|limit| limit.min(MAX_LIMIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_only_the_limits_that_cover_errors() {
        let seconds = |status: u16, name: &str, value: &str| {
            let answer = Response::builder().status(status).header(name, value);
            limit(&answer.body(Bytes::new()).unwrap()).map(|limit| limit.as_secs())
        };
        let quotas = "x-sentry-rate-limits";
        assert_eq!(seconds(200, quotas, "900:transaction:key"), None);
        assert_eq!(seconds(200, quotas, "900:transaction:key, 30:default;error:org"), Some(30));
        assert_eq!(seconds(429, quotas, "7.5::organization"), Some(7));
        assert_eq!(seconds(200, quotas, "1e18::key"), Some(86_400));
        assert_eq!(seconds(429, "retry-after", "12"), Some(12));
        assert_eq!(seconds(429, "retry-after", "-1"), Some(60));
        assert_eq!(seconds(200, "retry-after", "12"), None);
    }
}
