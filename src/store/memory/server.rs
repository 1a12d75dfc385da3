//! The server that replicas share, and all that a test can do to it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::data::Data;
use crate::store::{
    Error, JobHead,
    backend::KeyState,
    rollback::{Admitted, Cause, Position},
};

#[derive(Clone, Default)]
pub struct MemoryServer(Arc<Mutex<ServerState>>);

pub struct Snapshot(Data);

#[derive(Default)]
pub(super) struct ServerState {
    pub data: Data,
    /// Counts restarts.
    run: u64,
    /// Whether the last restart was from a log.
    is_from_log: bool,
    /// Stands in for the time, from which Redis names its epochs.
    epochs: u64,
    faults: Option<StoreFaults>,
    cut_off: Vec<Option<String>>,
    pub lapsed: BTreeSet<String>,
}

pub struct StoreFaults {
    pub rng: Rng,
    /// The share of operations that fail, lose their reply or take very long.
    pub rate: f64,
}

/// When an operation may run.
#[derive(Clone, Copy)]
pub(super) enum During {
    Service,
    Repair(u64),
    Any,
}

impl MemoryServer {
    pub fn snapshot(&self) -> Snapshot {
        Snapshot(self.0.lock().data.clone())
    }

    /// From a snapshot, or else from a log that has every write.
    pub fn restart(&self, from: Option<&Snapshot>) {
        let state = &mut *self.0.lock();
        (state.run, state.is_from_log) = (state.run + 1, from.is_none());
        if let Some(Snapshot(data)) = from {
            state.data = data.clone();
        }
    }

    /// With faults, every operation also takes a little time.
    pub fn set_faults(&self, faults: Option<StoreFaults>) {
        self.0.lock().faults = faults;
    }

    /// Keeps one owner away for a while, or else all.
    pub async fn cut_off(&self, owner: Option<String>, span: Duration) {
        self.0.lock().cut_off.push(owner.clone());
        sleep(span).await;
        let cut_off = &mut self.0.lock().cut_off;
        cut_off.swap_remove(cut_off.iter().position(|it| *it == owner).unwrap());
    }

    pub fn jobs(&self) -> Vec<JobHead> {
        self.0.lock().data.jobs.iter().map(|it| it.row.head.clone()).collect()
    }

    /// Claims whose owners still have leases.
    pub fn pending_keys(&self) -> usize {
        let data = &self.0.lock().data;
        let keys = data.keys.values().filter(|it| it.held.state == KeyState::Pending);
        keys.filter(|it| data.leases.contains_key(&it.owner)).count()
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().data.parts.iter().any(|part| part.repair.is_some())
    }

    pub fn has_doubt(&self) -> bool {
        self.0.lock().data.doubt.is_some()
    }

    pub fn has_lapsed(&self, owner: &str) -> bool {
        self.0.lock().lapsed.contains(owner)
    }

    pub(super) fn with<T>(&self, look: impl FnOnce(&mut ServerState) -> T) -> T {
        look(&mut self.0.lock())
    }

    /// One round trip, on which anything may go wrong.
    pub(super) async fn exchange<T>(
        &self,
        owner: &str,
        operation: impl FnOnce(&mut ServerState) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (mut there, mut back, mut is_refused, mut is_lost) = (0, 0, false, false);
        if let Some(StoreFaults { rng, rate }) = &mut self.0.lock().faults {
            [there, back] = [(); 2].map(|()| rng.choice([0, 1, 5, 40]).unwrap());
            match (rng.f64() < *rate).then(|| rng.u8(..8)) {
                None => {}
                Some(0..2) => is_refused = true,
                Some(2..5) => is_lost = true,
                Some(5) => there = 1500,
                Some(_) => back = rng.choice([700, 1900, 11_000]).unwrap(),
            }
        }
        travel(there).await;
        let reply = self.with(|state| {
            let is_away = |it: &Option<String>| it.as_ref().is_none_or(|it| it == owner);
            match is_refused || state.cut_off.iter().any(is_away) {
                true => Err(Error::Failed("no connection".into())),
                false => operation(state),
            }
        });
        travel(back).await;
        if is_lost { Err(Error::Unsure("no reply".into())) } else { reply }
    }
}

impl ServerState {
    pub fn close(&mut self, part: usize, cause: Cause) {
        self.epochs += 1 << 32;
        self.data.close(part, cause, self.epochs);
    }

    /// As `lua/epoch.lua`.
    pub fn admit<T>(
        &mut self,
        (part, seen): (usize, Position),
        during: During,
        operation: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<Admitted<T>, Error> {
        let meta = &mut self.data.parts[part];
        let (found, has_moved) =
            (meta.position, std::mem::replace(&mut meta.run, self.run) != self.run);
        if (seen.epoch, seen.writes) > (found.epoch, found.writes) {
            self.close(part, Cause::Rollback);
        } else if found.epoch == 0 {
            self.epochs += 1 << 32;
            self.data.start_epoch(part, 0, self.epochs);
        } else if has_moved {
            self.close(
                part,
                if self.is_from_log { Cause::RestartFromLog } else { Cause::Rollback },
            );
        }
        let meta = &self.data.parts[part];
        let may_run = match during {
            During::Service => self.is_open(part, seen),
            During::Repair(epoch) => meta.repair.is_some() && meta.position.epoch == epoch,
            During::Any => true,
        };
        if !may_run {
            return Ok(Admitted::TurnedAway);
        }
        operation(self).map(|reply| Admitted::Ran(self.data.parts[part].position, reply))
    }

    pub fn is_open(&self, part: usize, seen: Position) -> bool {
        let meta = &self.data.parts[part];
        meta.repair.is_none() && [0, meta.position.epoch].contains(&seen.epoch)
    }
}

async fn travel(millis: u64) {
    if millis > 0 {
        sleep(Duration::from_millis(millis)).await;
    }
}
