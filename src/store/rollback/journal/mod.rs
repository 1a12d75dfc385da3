//! What one replica knows of the store: how far each part had come, and what it wrote there.
//!
//! A write is confirmed to its caller only once it is in the journal. So whatever a replica has
//! acted on, it can restore.

mod repair;

use std::{collections::HashMap, pin::pin, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{
    BEAT, Fork, Image, JOBS, KeyImage, Position, Record, peers::PeerLog, writes::WriteLog,
};
use crate::store::{
    Error, FencingToken, Hash, JobId, JobState, KeyId, Time,
    backend::{JobChange, JobRow, KeyState, Settlement},
};

/// How long an operation waits for a repair. One in which every replica answers takes less.
const MAX_DELAY: Duration = Duration::from_secs(6);

const REPAIRING: &str = "Redis has restarted or changed, and the replicas are checking it";

pub struct Journal {
    owner: String,
    state: Mutex<JournalState>,
    /// Some part has closed or reopened.
    changed: Notify,
}

struct JournalState {
    parts: Vec<PartLog>,
    peers: PeerLog,
    /// Jobs that were taken and have not been given back.
    in_hand: HashMap<JobId, FencingToken>,
    summons: Option<u64>,
    lost_data_at: Option<Time>,
}

struct PartLog {
    position: Position,
    writes: WriteLog,
    is_closed: bool,
    needs_inspection: bool,
    /// From when a new epoch is seen until this replica has attested in it.
    fork: Option<Fork>,
    /// The same, if this replica saw writes that were lost.
    lost_below: Option<u64>,
}

/// A part's answer to an operation.
pub enum Admitted<T> {
    Ran(Position, T),
    TurnedAway,
}

impl Journal {
    /// Each limit is one part's: bytes for entries, and as many again for requests and answers.
    pub fn new(owner: String, limits: impl IntoIterator<Item = usize>) -> Self {
        let part = |limit| PartLog {
            position: Position::default(),
            writes: WriteLog::new(limit),
            is_closed: false,
            needs_inspection: true,
            fork: None,
            lost_below: None,
        };
        let (peers, in_hand, summons, lost_data_at) = Default::default();
        let parts = limits.into_iter().map(part).collect();
        let state = Mutex::new(JournalState { parts, peers, in_hand, summons, lost_data_at });
        Self { owner, state, changed: Notify::new() }
    }

    pub fn owner(&self) -> &str {
        &self.owner
    }

    pub fn position(&self, part: usize) -> Position {
        self.state.lock().parts[part].position
    }

    pub fn lost_data_at(&self) -> Option<Time> {
        self.state.lock().lost_data_at
    }

    /// The others must have seen a replica before it goes, to know that its writes may be missing.
    pub fn may_leave(&self) -> bool {
        let peers = &self.state.lock().peers;
        peers.joined.is_some_and(|at| at.elapsed() > 2 * BEAT) || peers.present.len() == 1
    }

    /// Fails while any part is under repair.
    pub fn check_open(&self) -> Result<(), Error> {
        let is_open = self.state.lock().parts.iter().all(|part| !part.is_closed);
        is_open.then_some(()).ok_or_else(|| Error::Failed(REPAIRING.into()))
    }

    pub async fn until_closed(&self) {
        self.until(|| self.check_open().err()).await;
    }

    /// Runs an ordinary operation, which waits for a repair if it meets one.
    pub async fn run<T, F: Future<Output = Result<Admitted<T>, Error>>>(
        &self,
        part: usize,
        operation: impl Fn(Position) -> F,
    ) -> Result<(Position, T), Error> {
        let deadline = Instant::now() + MAX_DELAY;
        let if_open = || {
            let parts = &self.state.lock().parts;
            // What has happened to the jobs has most likely happened to the keys as well.
            (!parts[part].is_closed && !parts[JOBS].is_closed).then(|| parts[part].position)
        };
        // What was turned away may have been a second copy, sent because the first got no reply.
        let mut may_have_run = false;
        let error = loop {
            let Ok(seen) = timeout_at(deadline, self.until(if_open)).await else {
                break Error::Failed(REPAIRING.into());
            };
            match operation(seen).await {
                Ok(Admitted::Ran(position, reply)) => {
                    self.state.lock().parts[part].advance(position);
                    return Ok((position, reply));
                }
                Ok(Admitted::TurnedAway) => self.close(part, seen),
                Err(error) => break error,
            }
            may_have_run = true;
        };
        Err(match error {
            Error::Failed(cause) if may_have_run => Error::Unsure(cause),
            error => error,
        })
    }

    /// The last beat that was noted, which says whether the roster must be sent again.
    pub fn last_beat(&self) -> u64 {
        self.state.lock().peers.beats.map_or(0, |(_, last)| last)
    }

    /// `summons` changes with each [`super::Repairable::summon`].
    pub fn note_beat(
        &self,
        at: Position,
        is_open: bool,
        summons: u64,
        roster: Option<Vec<String>>,
    ) {
        if !is_open {
            self.close(JOBS, self.position(JOBS));
        }
        let state = &mut *self.state.lock();
        if is_open || state.parts[JOBS].position.epoch == at.epoch {
            state.parts[JOBS].advance(at);
            state.peers.note_beat(at.writes, roster);
        }
        if state.summons.replace(summons) != Some(summons) {
            state.parts.iter_mut().for_each(|part| part.needs_inspection = true);
        }
    }

    pub fn note_insert(&self, at: Position, row: &JobRow, is_repeat: bool) -> Result<(), Error> {
        // By the time of a repeat the job may have moved on, so any other image of it is newer.
        let version = if is_repeat { 1 } else { at.writes };
        let record = Record::Job { row: row.clone(), is_suspect: false };
        self.state.lock().parts[JOBS].note(at, Image { version, record })
    }

    pub fn note_take(
        &self,
        at: Position,
        version: u64,
        row: &JobRow,
        is_suspect: bool,
    ) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        let record = Record::Job { row: row.clone(), is_suspect };
        state.parts[JOBS].note(at, Image { version, record })?;
        state.in_hand.insert(row.head.id, row.ticket);
        Ok(())
    }

    pub fn note_update(
        &self,
        at: Position,
        from: FencingToken,
        change: &JobChange,
        is_written: bool,
    ) -> Result<(), Error> {
        let JobChange { head, ticket, progress, request } = change.clone();
        let (id, is_kept) = (head.id, is_written && head.state == JobState::Sending);
        let state = &mut *self.state.lock();
        state.parts[JOBS].check_epoch(at)?;
        if is_written {
            let row = JobRow { head, ticket, progress, request };
            let record = Record::Job { row, is_suspect: false };
            state.parts[JOBS].note(at, Image { version: at.writes, record })?;
        }
        if !is_kept && state.in_hand.get(&id) == Some(&from) {
            state.in_hand.remove(&id);
        }
        Ok(())
    }

    pub fn note_key(&self, part: usize, at: Position, image: Image) -> Result<(), Error> {
        self.state.lock().parts[part].note(at, image)
    }

    /// From now on the key stands, even if its job is lost.
    pub fn confirm_enqueue(&self, part: usize, key: KeyId, ticket: FencingToken) {
        self.state.lock().parts[part].writes.confirm_enqueue(key, ticket);
    }

    /// `fingerprint` is the key's, if the ticket still held it.
    pub fn note_settlement(
        &self,
        part: usize,
        at: Position,
        (key, ticket): (KeyId, FencingToken),
        how: &Settlement,
        fingerprint: Option<Hash>,
    ) -> Result<(), Error> {
        let kept = match how {
            Settlement::Free => None,
            Settlement::Unknown { expires } => Some((KeyState::Unknown, *expires)),
            Settlement::Keep { result, expires, .. } => {
                Some((KeyState::Kept(result.clone()), *expires))
            }
        };
        let held = kept.zip(fingerprint).map(|((state, expires), fingerprint)| KeyImage {
            fingerprint,
            expires,
            state,
            enqueue: None,
        });
        let record = Record::Key { key, ticket, held };
        self.note_key(part, at, Image { version: at.writes, record })
    }

    fn close(&self, part: usize, seen: Position) {
        let parts = &mut self.state.lock().parts;
        if parts[part].position.epoch == seen.epoch && !parts[part].is_closed {
            parts[part].is_closed = true;
            if part == JOBS {
                parts.iter_mut().for_each(|part| part.needs_inspection = true);
            }
            self.changed.notify_waiters();
        }
    }

    async fn until<T>(&self, look: impl Fn() -> Option<T>) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            match look() {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }
}

impl PartLog {
    fn advance(&mut self, to: Position) {
        if self.position.epoch == 0 || self.position.epoch == to.epoch {
            self.position = Position { writes: self.position.writes.max(to.writes), ..to };
        }
    }

    /// A reply that comes after its epoch was left has missed the repair.
    fn check_epoch(&self, at: Position) -> Result<(), Error> {
        let is_current = at.epoch == self.position.epoch;
        is_current.then_some(()).ok_or_else(|| Error::Unsure(REPAIRING.into()))
    }

    fn note(&mut self, at: Position, image: Image) -> Result<(), Error> {
        self.check_epoch(at).map(|()| self.writes.add(at.writes, image))
    }
}
