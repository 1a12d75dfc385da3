//! Schedules that involve the store: keyed and queued writes to one, two or three replicas, which
//! are restarted and killed while the store fails, answers late and rolls back.

mod promises;
mod replicas;
mod script;
pub mod settling;

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;
pub use promises::{PATHS, check, describe, paths};
use replicas::{Life, Replicas};
use script::{Event, Script};
use tokio::time::{Instant, sleep};

use super::{
    caller::{self, Plan, Seen},
    provider::Provider,
};
use crate::store::{
    Job, JobState,
    memory::{MemoryServer, StoreFaults},
};

/// Long enough for the first replicas to have seen each other.
const WARM_UP: Duration = Duration::from_millis(2100);
/// Longer than a lease, and than the wait for a replica that does not come to a repair.
const QUIET: Duration = Duration::from_secs(18);

pub struct Played {
    script: Script,
    /// With the life that was asked. Calls to a replica that was down are left out.
    calls: Vec<(Plan, Seen, usize)>,
    pub provider: Arc<Provider>,
    server: MemoryServer,
    lives: Vec<Life>,
    /// When each snapshot was taken, and when the store went back to it.
    rollbacks: Vec<(Instant, Instant)>,
    jobs: Vec<Job>,
    /// One keyed write to each replica, once all is well again.
    afterwards: Vec<Seen>,
}

pub async fn play(mut rng: Rng, has_lookup: bool) -> Played {
    let script = Script::random(&mut rng);
    let script = if has_lookup { script.with_lookup(&mut rng) } else { script };
    let provider = Provider::new(rng.fork(), script.faults, script.honours_keys());
    let server = MemoryServer::default();
    let replicas = Replicas::start(&script, &provider, &server);
    sleep(WARM_UP).await;
    server.set_faults(script.store_faults.map(|rate| StoreFaults { rng: rng.fork(), rate }));

    let rollbacks = Mutex::new(Vec::new());
    let calls = script.calls.iter().map(async |(after, replica, plan)| {
        sleep(*after).await;
        let life = replicas.serving(*replica)?;
        let call = tokio::spawn(caller::call(life.durable, plan.clone(), life.killed));
        Some((plan.clone(), call.await.unwrap(), life.number))
    });
    let events = script.events.iter().map(async |(after, event)| {
        sleep(*after).await;
        match *event {
            Event::Stop { replica, by_kill, down } => {
                replicas.restart(replica, by_kill, down).await
            }
            Event::CutOff { replica, span } => {
                server.cut_off(replica.map(|it| replicas.owner(it)), span).await;
            }
            Event::RestartFromLog => server.restart(None),
            Event::RollBack { behind, again } => {
                let (taken, snapshot) = (Instant::now(), server.snapshot());
                for wait in [behind].into_iter().chain(again) {
                    sleep(wait).await;
                    server.restart(Some(&snapshot));
                    rollbacks.lock().push((taken, Instant::now()));
                }
            }
        }
    });
    let (calls, _) = futures_util::future::join(join_all(calls), join_all(events)).await;
    let calls = calls.into_iter().flatten().collect();

    provider.recover();
    server.set_faults(None);
    let has_ended = |state| matches!(state, JobState::Done | JobState::Dead);
    for _ in 0..60 {
        sleep(QUIET).await;
        if !server.is_closed() && server.jobs().iter().all(|job| has_ended(job.state)) {
            break;
        }
    }
    let afterwards = replicas.call_each(100).await;
    let store = Arc::clone(replicas.serving(0).unwrap().durable.store.opened().unwrap());
    let mut jobs = Vec::new();
    for head in server.jobs() {
        jobs.extend(store.job(head.id, true).await.unwrap());
    }
    let (lives, rollbacks) = (replicas.lives(), rollbacks.into_inner());
    Played { script, calls, provider, server, lives, rollbacks, jobs, afterwards }
}
