//! One thread and runtime for each core. A connection stays on its worker, and so do the provider
//! connections that its calls use, so a call never waits for another thread.

use std::{future::pending, io, num::NonZeroUsize, sync::Arc, thread, time::Duration};

use futures_util::future::join_all;
use tokio::runtime::Handle;

use crate::net;

const WEDGED_AFTER: Duration = Duration::from_secs(3);

pub struct Workers(Vec<Worker>);

struct Worker {
    runtime: Handle,
    /// Each of its tasks holds a clone.
    load: Arc<()>,
}

impl Workers {
    /// With no count, follows the cores and the container's CPU limit.
    pub fn start(count: Option<NonZeroUsize>) -> io::Result<Self> {
        let count = count.map_or_else(thread::available_parallelism, Ok)?;
        let start = |number| {
            let runtime = net::runtime()?;
            let worker = Worker { runtime: runtime.handle().clone(), load: Arc::default() };
            let thread = thread::Builder::new().name(format!("worker-{number}"));
            thread.spawn(move || runtime.block_on(pending::<()>()))?;
            Ok(worker)
        };
        (0..count.get()).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// Runs a task on the worker that has the fewest.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let Some(worker) = self.0.iter().min_by_key(|worker| Arc::strong_count(&worker.load))
        else {
            return;
        };
        let (load, task) = (Arc::clone(&worker.load), Box::pin(task));
        worker.runtime.spawn(async move {
            task.await;
            drop(load);
        });
    }

    /// False when some worker cannot get round to an empty task.
    pub async fn are_alive(&self) -> bool {
        self.run_on_each(|| async {}).await
    }

    /// Has the answers of calls that have ended written, or else counted as work again.
    pub async fn finish_writes(&self) {
        let finish = || async {
            net::send_held();
            tokio::task::yield_now().await;
        };
        self.run_on_each(finish).await;
    }

    async fn run_on_each<F>(&self, task: impl Fn() -> F) -> bool
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let pings = join_all(self.0.iter().map(|worker| worker.runtime.spawn(task())));
        let answers = tokio::time::timeout(WEDGED_AFTER, pings).await;
        answers.is_ok_and(|answers| answers.iter().all(Result::is_ok))
    }
}
