//! The journal's share of each step of a repair.

use super::{Journal, PartLog};
use crate::store::{
    JobId, Time,
    rollback::{Attestation, Fork, Image, JOBS, PartState, Repair},
};

/// These two bound one write of a repair.
const BATCH_RECORDS: usize = 200;
const BATCH_BYTES: usize = 1 << 20;

impl Journal {
    pub fn parts(&self) -> usize {
        self.state.lock().parts.len()
    }

    pub fn is_closed(&self, part: usize) -> bool {
        self.state.lock().parts[part].is_closed
    }

    pub fn needs_inspection(&self, part: usize) -> bool {
        let part = &self.state.lock().parts[part];
        part.needs_inspection || part.is_closed
    }

    pub fn roster(&self) -> Vec<String> {
        self.state.lock().peers.present.iter().cloned().collect()
    }

    /// Moves on to the part's epoch, and works out which writes did not come along.
    pub fn adopt(&self, part: usize, found: &PartState, now: Time) {
        let state = &mut *self.state.lock();
        let log = &mut state.parts[part];
        let (seen, epoch) = (log.position, found.position.epoch);
        log.is_closed |= found.repair.is_some();
        if seen.epoch == epoch || seen.epoch == 0 {
            return log.advance(found.position);
        }
        let since = || found.forks.iter().filter(|fork| fork.epoch > seen.epoch);
        let kept = since().map(|fork| fork.kept).min().unwrap_or(0);
        let kept = log.fork.map_or(kept, |unfinished| unfinished.kept.min(kept));
        (log.position, log.is_closed, log.fork) =
            (found.position, true, Some(Fork { kept, epoch }));
        if let Some(fork) = since().find(|fork| seen.writes > fork.kept) {
            log.lost_below = Some(fork.epoch);
            // All parts of one server find the same, and one line says it.
            if state.lost_data_at.replace(now) != Some(now) {
                let lost = if kept == 0 { "everything" } else { "recent writes" };
                tracing::error!(lost, "Redis has lost data: the replicas restore what they wrote");
            }
        }
    }

    pub fn has_lost_writes(&self, part: usize) -> bool {
        let log = &self.state.lock().parts[part];
        log.lost().next().is_some() || log.forgotten().is_some()
    }

    pub fn lost_writes(&self, part: usize) -> Vec<Vec<Image>> {
        let (mut batches, mut bytes) = (Vec::<Vec<Image>>::new(), 0);
        for image in self.state.lock().parts[part].lost() {
            match batches.last_mut() {
                Some(batch) if batch.len() < BATCH_RECORDS && bytes < BATCH_BYTES => {
                    batch.push(image.clone());
                }
                _ => {
                    batches.push(vec![image.clone()]);
                    bytes = 0;
                }
            }
            bytes += image.record.size();
        }
        batches
    }

    pub fn restored(&self, part: usize, images: &[Image], number: u64) {
        let log = &mut self.state.lock().parts[part];
        log.position.writes = log.position.writes.max(number);
        images.iter().for_each(|image| log.writes.renumber(image, number));
    }

    /// With the jobs that this replica has in hand.
    pub fn attestation(&self, part: usize, repair: &Repair) -> (Attestation, Vec<JobId>) {
        let state = self.state.lock();
        let log = &state.parts[part];
        let (lost_below, forgotten) = (log.lost_below, log.forgotten());
        let mut attestation = Attestation { lost_below, forgotten, ..Attestation::default() };
        if part != JOBS {
            return (attestation, Vec::new());
        }
        if let Some(fork) = log.fork {
            state.peers.testify(fork.kept, &repair.roster, &mut attestation);
        }
        // A job whose last write is lost and forgotten could never be given back: its stored
        // ticket is an older one.
        let is_current = |id: &JobId| forgotten.is_none() || log.writes.has_job(*id);
        (attestation, state.in_hand.keys().copied().filter(is_current).collect())
    }

    pub fn attested(&self, part: usize) {
        let log = &mut self.state.lock().parts[part];
        (log.fork, log.lost_below) = (None, None);
    }

    pub fn note_doubt(&self, part: usize, now: Time) {
        let is_news = self.state.lock().lost_data_at.replace(now) != Some(now);
        if part == JOBS {
            tracing::error!(
                "Redis may have lost data that no replica can restore: queued calls that may have \
                 been sent become dead letters, and recent idempotency keys may be forgotten"
            );
        } else if is_news {
            tracing::error!("Redis may have lost idempotency keys that no replica can restore");
        }
    }

    pub fn reopen(&self, part: usize) {
        self.attested(part);
        let log = &mut self.state.lock().parts[part];
        (log.is_closed, log.needs_inspection) = (false, false);
        self.changed.notify_waiters();
    }
}

impl PartLog {
    fn lost(&self) -> impl Iterator<Item = &Image> {
        self.fork.into_iter().flat_map(|fork| self.writes.between(fork.kept, fork.epoch))
    }

    fn forgotten(&self) -> Option<u64> {
        Some(self.writes.forgotten).filter(|it| self.fork.is_some_and(|fork| *it > fork.kept))
    }
}
