//! Replicas of seawall, each of which lives through several processes.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::yield_now,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    super::{
        caller::{self, Plan, Seen},
        provider::Provider,
    },
    script::Script,
};
use crate::{
    durable::Durable,
    proxy::Proxy,
    store::{
        LazyStore, MasterKey, Store, Time,
        memory::{MemoryBackend, MemoryServer},
    },
};

const GRACE: Duration = Duration::from_secs(25);

thread_local! {
    static START: std::cell::Cell<Instant> = std::cell::Cell::new(Instant::now());
}

/// One process. Its tasks cannot be ended, so killing it cuts it off from everything instead.
#[derive(Clone)]
pub struct Life {
    pub number: usize,
    pub replica: usize,
    pub durable: Arc<Durable>,
    pub killed: CancellationToken,
    pub began: Instant,
    pub began_at: Time,
    pub is_stopping: bool,
    /// It ended with work under way.
    pub crashed: bool,
}

pub struct Replicas<'s> {
    script: &'s Script,
    provider: &'s Arc<Provider>,
    server: &'s MemoryServer,
    lives: Mutex<Vec<Life>>,
}

fn clock() -> Time {
    Time(1_800_000_000_000).plus(START.get().elapsed())
}

impl Life {
    pub fn owner(&self) -> String {
        self.number.to_string()
    }
}

impl<'s> Replicas<'s> {
    pub fn start(
        script: &'s Script,
        provider: &'s Arc<Provider>,
        server: &'s MemoryServer,
    ) -> Self {
        START.set(Instant::now());
        let replicas = Self { script, provider, server, lives: Mutex::default() };
        (0..script.replicas).for_each(|replica| replicas.begin(replica));
        replicas
    }

    pub fn lives(&self) -> Vec<Life> {
        self.lives.lock().clone()
    }

    pub fn serving(&self, replica: usize) -> Option<Life> {
        self.lives.lock().iter().find(|it| it.replica == replica && !it.is_stopping).cloned()
    }

    pub fn owner(&self, replica: usize) -> String {
        self.lives.lock().iter().rfind(|it| it.replica == replica).unwrap().owner()
    }

    pub async fn restart(&self, replica: usize, by_kill: bool, down: Duration) {
        let Some(Life { number, durable, killed, .. }) = self.serving(replica) else { return };
        self.lives.lock()[number].is_stopping = true;
        let finish = async || {
            durable.queue.stop().await;
            while durable.proxy.workload.open() > 0 {
                sleep(Duration::from_millis(100)).await;
            }
        };
        if !by_kill && timeout(GRACE, finish()).await.is_ok() {
            durable.store.opened().unwrap().leave().await;
        } else {
            // What is under way in this instant reaches the provider, which can then tell of it.
            for _ in 0..32 {
                yield_now().await;
            }
            self.lives.lock()[number].crashed = true;
        }
        killed.cancel();
        tokio::spawn(async move { durable.queue.stop().await });
        sleep(down).await;
        self.begin(replica);
    }

    /// Makes a new keyed write to each replica. No other has a number from `first` on.
    pub async fn call_each(&self, first: usize) -> Vec<Seen> {
        let mut seen = Vec::new();
        for replica in 0..self.script.replicas {
            let (life, number) = (self.serving(replica).unwrap(), first + replica);
            let plan = Plan::write(number, Some(number), false);
            seen.push(caller::call(life.durable, plan, life.killed).await);
        }
        seen
    }

    fn begin(&self, replica: usize) {
        let (number, policy) = (self.lives.lock().len(), self.script.policy());
        let journal_size = if self.script.has_small_journal { 2000 } else { 1 << 20 };
        let backend = MemoryBackend::new(self.server, number.to_string(), 1 << 30, journal_size);
        let killed = backend.killed.clone();
        let key = MasterKey::parse(&"ab".repeat(32), "the test").unwrap();
        let store = LazyStore::with(policy.store.clone(), Store::new(Box::new(backend), key));

        let (provider, ends) = (Arc::clone(self.provider), killed.clone());
        let proxy = Proxy::new(
            policy,
            move |target| provider.dial(target, number, &ends),
            Default::default(),
        );
        let durable = Durable::new(proxy, store, clock);
        let upkeep = Arc::clone(&durable).maintain_store();
        tokio::spawn(killed.clone().run_until_cancelled_owned(upkeep));
        tokio::spawn(Arc::clone(&durable).deliver_queued());
        let (began, is_stopping, crashed) = (Instant::now(), false, false);
        self.lives.lock().push(Life {
            number,
            replica,
            durable,
            killed,
            began,
            began_at: clock(),
            is_stopping,
            crashed,
        });
    }
}
