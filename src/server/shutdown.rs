//! Stopping without losing a call.
//!
//! A sidecar gets SIGTERM at the same time as its app, which may still have calls to make. So
//! seawall serves on until nothing is open and nothing has come for `shutdown.drain`.

use std::{io, time::Duration};

use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, sleep, timeout},
};

use super::Server;

const LOOK_EVERY: Duration = Duration::from_millis(25);
const SAVE_WITHIN: Duration = Duration::from_millis(500);

/// Made before seawall says that it is ready, so that no signal meets the default action.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// True for Ctrl-C.
    async fn next(&mut self) -> bool {
        tokio::select! {
            _ = self.terminate.recv() => false,
            _ = self.interrupt.recv() => true,
        }
    }
}

impl Server {
    pub async fn serve_until_signalled(&self, mut signals: Signals) {
        let by_hand = signals.next().await;
        // Whoever presses Ctrl-C has no more calls to make.
        let drain = self.proxy.snapshot().policy.shutdown.drain;
        self.stop(if by_hand { Duration::ZERO } else { drain }, signals.interrupt.recv()).await;
    }

    /// Serves on until no call has come for `quiet_for` and none is open, unless `interrupted`.
    pub async fn stop(&self, quiet_for: Duration, interrupted: impl Future) {
        let shutdown = self.proxy.snapshot().policy.shutdown.clone();
        let workload = &self.proxy.workload;
        workload.start_draining();
        tracing::info!(message = "stopping", open_calls = workload.open() as u64);

        let finish = async {
            // The last fifth of the time is for calls to end, not to begin.
            let _ = timeout(shutdown.grace * 4 / 5, self.quiet(quiet_for)).await;
            self.accepting.cancel();
            loop {
                self.quiet(LOOK_EVERY).await;
                self.workers.finish_writes().await;
                if workload.open() == 0 {
                    break;
                }
            }
        };
        let finish = async { tokio::join!(finish, self.durable.queue.stop()) };
        tokio::select! {
            finished = timeout(shutdown.grace, finish) => {
                if let Some(store) = self.durable.store.opened().filter(|_| finished.is_ok()) {
                    store.leave().await;
                }
            }
            _ = interrupted => {}
        }
        if let Some(limits) = self.lasting_limits.clone() {
            let _ = timeout(SAVE_WITHIN, limits.save()).await;
        }
        match workload.open() as u64 {
            0 => tracing::info!(message = "stopped"),
            open_calls => tracing::warn!(message = "stopped with calls open", open_calls),
        }
    }

    async fn quiet(&self, long_enough: Duration) {
        let workload = &self.proxy.workload;
        let (mut begun, mut since) = (workload.begun_while_draining(), Instant::now());
        while workload.open() > 0 || since.elapsed() < long_enough {
            sleep(LOOK_EVERY).await;
            if begun != workload.begun_while_draining() {
                (begun, since) = (workload.begun_while_draining(), Instant::now());
            }
        }
    }
}
