//! The thread that talks to Sentry and to a trace collector, so that no call waits for either.
//! With neither in use, there is no thread.

use std::{io, sync::mpsc, time::Duration};

use futures_util::future::OptionFuture;
use tokio_util::sync::CancellationToken;

use super::{sentry, trace};
use crate::policy::Secret;

const MAX_FLUSH: Duration = Duration::from_secs(2);

/// Dropping it waits a moment for what is queued to be sent.
pub struct Exporters {
    stopping: CancellationToken,
    thread_ended: mpsc::Receiver<()>,
}

impl Exporters {
    /// Bad settings are logged and no more: they often come from a variable that is set for a whole
    /// cluster, and calls matter more than their telemetry.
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
