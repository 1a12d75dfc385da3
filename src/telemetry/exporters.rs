//! The thread that posts to Sentry and to a trace collector, so that no call waits for either, and
//! the retries that the two share. With neither in use, there is no thread.

use std::{
    io,
    sync::mpsc,
    time::{Duration, SystemTime},
};

use anyhow::bail;
use bytes::Bytes;
use futures_util::future::OptionFuture;
use http::{HeaderMap, Method, Response, StatusCode, header::RETRY_AFTER};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{sentry, trace};
use crate::{policy::Secret, upstream::Client};

const MAX_FLUSH: Duration = Duration::from_secs(2);
const RETRY_WAITS: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(15)];
const MAX_WAIT: Duration = Duration::from_secs(300);

/// Dropping it waits a moment for what is queued to be sent.
pub struct Exporters {
    stopping: CancellationToken,
    thread_ended: mpsc::Receiver<()>,
}

impl Exporters {
    /// Bad settings are only logged: they often come from a variable that is set for a whole
    /// cluster, and must not stop calls.
    pub fn start(sentry_dsn: Option<&Secret>) -> io::Result<Self> {
        let (stopping, (running, thread_ended)) = (CancellationToken::new(), mpsc::channel());
        let events = sentry::install(sentry_dsn, stopping.clone()).unwrap_or_else(|cause| {
            tracing::warn!(message = "Sentry is off", cause = format!("{cause:#}"));
            None
        });
        let spans = trace::install(stopping.clone()).unwrap_or_else(|cause| {
            tracing::warn!(message = "traces are off", cause = format!("{cause:#}"));
            None
        });
        if events.is_some() || spans.is_some() {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let both =
                async { tokio::join!(OptionFuture::from(events), OptionFuture::from(spans)) };
            std::thread::Builder::new().name("export".into()).spawn(move || {
                runtime.block_on(both);
                drop::<mpsc::Sender<()>>(running);
            })?;
        }
        Ok(Self { stopping, thread_ended })
    }
}

impl Drop for Exporters {
    fn drop(&mut self) {
        self.stopping.cancel();
        let _ = self.thread_ended.recv_timeout(MAX_FLUSH);
    }
}

/// An empty variable counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Retries after no response, or a status in `retryable`. Once `stopping` is cancelled, it makes
/// one last attempt without waiting.
pub(super) async fn post(
    client: &Client,
    body: Bytes,
    retryable: &[StatusCode],
    stopping: &CancellationToken,
) -> anyhow::Result<Response<Bytes>> {
    for wait in RETRY_WAITS {
        let hint = match client.send(Method::POST, "", body.clone()).await {
            Ok(answer) if retryable.contains(&answer.status()) => retry_after(answer.headers()),
            Ok(answer) => return Ok(answer),
            Err(_) => None,
        };
        let wait = hint.unwrap_or(wait.mul_f64(0.75 + fastrand::f64() / 2.0)).min(MAX_WAIT);
        if stopping.run_until_cancelled(sleep(wait)).await.is_none() {
            break;
        }
    }
    client.send(Method::POST, "", body).await
}

pub(super) fn accepted(answer: &Response<Bytes>) -> anyhow::Result<()> {
    if !answer.status().is_success() {
        bail!("the answer was {}", answer.status());
    }
    Ok(())
}

pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    seconds(text).or_else(date)
}

pub(super) fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.trim().parse().ok()?).ok()
}
