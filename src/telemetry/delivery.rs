//! Posting to Sentry or a collector, which may be away for a moment.

use std::time::{Duration, SystemTime};

use anyhow::bail;
use bytes::Bytes;
use http::{HeaderMap, Method, Response, StatusCode, header::RETRY_AFTER};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::upstream::Client;

const WAITS: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(15)];
const MAX_WAIT: Duration = Duration::from_secs(300);

/// Tries again after no answer, or one with a status in `may_pass`. Once `stopping`, only once.
pub async fn post(
    client: &Client,
    body: Bytes,
    may_pass: &[StatusCode],
    stopping: &CancellationToken,
) -> anyhow::Result<Response<Bytes>> {
    for wait in WAITS {
        let hint = match client.send(Method::POST, "", body.clone()).await {
            Ok(answer) if may_pass.contains(&answer.status()) => retry_after(answer.headers()),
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

pub fn accepted(answer: &Response<Bytes>) -> anyhow::Result<()> {
    if !answer.status().is_success() {
        bail!("the answer was {}", answer.status());
    }
    Ok(())
}

pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    seconds(text).or_else(date)
}

pub fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.trim().parse().ok()?).ok()
}
