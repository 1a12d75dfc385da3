//! Gathers finished spans and posts them in batches. Past a bound they are dropped and counted.

use std::{io::Write, mem, sync::Arc};

use flate2::{Compression, write::GzEncoder};
use http::StatusCode;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{Span, TraceSettings};
use crate::telemetry::exporters;

const MAX_QUEUED: usize = 8192;
const BATCH: usize = 1024;
/// The statuses that OTLP calls retryable.
const RETRYABLE: [StatusCode; 4] = [
    StatusCode::TOO_MANY_REQUESTS,
    StatusCode::BAD_GATEWAY,
    StatusCode::SERVICE_UNAVAILABLE,
    StatusCode::GATEWAY_TIMEOUT,
];

/// Not a channel, which would wake the exporter's thread for every span.
#[derive(Default)]
pub(super) struct SpanQueue {
    queued: Mutex<Queued>,
    grown: Notify,
}

#[derive(Default)]
struct Queued {
    spans: Vec<Span>,
    dropped: u64,
}

impl SpanQueue {
    pub fn add(&self, span: Span) {
        let mut queued = self.queued.lock();
        if queued.spans.len() >= MAX_QUEUED {
            queued.dropped += 1;
            return;
        }
        queued.spans.push(span);
        if matches!(queued.spans.len(), 1 | BATCH) {
            drop(queued);
            self.grown.notify_one();
        }
    }

    async fn wait_for(&self, count: usize) {
        while self.queued.lock().spans.len() < count {
            self.grown.notified().await;
        }
    }
}

pub(super) async fn run(
    settings: TraceSettings,
    queue: Arc<SpanQueue>,
    stopping: CancellationToken,
) {
    loop {
        let gather = async {
            queue.wait_for(1).await;
            let _ = timeout(settings.delay, queue.wait_for(BATCH)).await;
        };
        let is_last_round = stopping.run_until_cancelled(gather).await.is_none();
        let Queued { spans, dropped } = mem::take(&mut *queue.queued.lock());
        if dropped > 0 {
            tracing::warn!(message = "the collector fell behind", dropped);
        }
        for batch in spans.chunks(BATCH) {
            if let Err(cause) = post(&settings, batch, &stopping).await {
                let (cause, dropped) = (format!("{cause:#}"), batch.len() as u64);
                tracing::warn!(message = "cannot send traces", cause, dropped);
            }
        }
        if is_last_round {
            return;
        }
    }
}

async fn post(
    settings: &TraceSettings,
    spans: &[Span],
    stopping: &CancellationToken,
) -> anyhow::Result<()> {
    let mut body = settings.encoding.request(&settings.resource, spans);
    if settings.gzip {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&body)?;
        body = encoder.finish()?;
    }
    exporters::accepted(
        &exporters::post(&settings.client, body.into(), &RETRYABLE, stopping).await?,
    )
}
