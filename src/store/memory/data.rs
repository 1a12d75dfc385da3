//! What the server holds, and each atomic change to it, as Redis's scripts make them.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::store::{
    Error, Time,
    backend::*,
    rollback::{Attestation, Cause, Doubt, Fork, Image, JOBS, KeyImage, Position, Record, Repair},
};

pub const KEYS: usize = 1;
/// In milliseconds of the lease clock.
const LEASE: i64 = 15_000;
const MAX_TICK: i64 = 3000;
const OVERHEAD: usize = 768;

#[derive(Clone, Default)]
pub struct Data {
    pub parts: [PartMeta; 2],
    pub keys: BTreeMap<Vec<u8>, StoredKey>,
    void: Vec<FencingToken>,
    /// In the order of arrival, which unlike that of their ids follows from the seed.
    pub jobs: Vec<StoredJob>,
    pub leases: BTreeMap<String, i64>,
    pub lease_clock: i64,
    ticked: Option<Time>,
    pub summons: u64,
    pub doubt: Option<Doubt>,
}

#[derive(Clone, Default)]
pub struct PartMeta {
    pub position: Position,
    /// The run of the server that the part was last used on.
    pub run: u64,
    pub forks: Vec<Fork>,
    pub repair: Option<(Instant, Repair)>,
}

#[derive(Clone)]
pub struct StoredKey {
    pub key: KeyId,
    pub ticket: FencingToken,
    pub held: KeyImage,
    pub owner: String,
    pub version: u64,
}

#[derive(Clone)]
pub struct StoredJob {
    pub row: JobRow,
    pub owner: String,
    pub version: u64,
    pub is_suspect: bool,
}

impl StoredJob {
    pub fn is_in(&self, doubt: Option<Doubt>) -> bool {
        doubt.is_some_and(|it| self.version < it.below && self.row.head.at <= it.due)
    }
}

impl Data {
    pub fn count_write(&mut self, part: usize) -> u64 {
        self.parts[part].position.writes += 1;
        self.parts[part].position.writes
    }

    pub fn start_epoch(&mut self, part: usize, kept: u64, epoch: u64) -> Fork {
        self.parts[part].position = Position { epoch, writes: epoch };
        self.parts[part].forks.push(Fork { kept, epoch });
        Fork { kept, epoch }
    }

    pub fn close(&mut self, part: usize, cause: Cause, epoch: u64) {
        let earlier = self.parts[part].repair.take().map(|(_, repair)| repair);
        let (kept, cause, mut roster) = match earlier {
            Some(earlier) => (earlier.fork.kept, earlier.cause.max(cause), earlier.roster),
            None => (self.parts[part].position.writes, cause, Vec::new()),
        };
        roster.extend(self.leases.keys().filter(|_| part == JOBS).cloned());
        let fork = self.start_epoch(part, kept, epoch);
        let (attestations, age) = Default::default();
        let repair = Repair { fork, cause, roster, attestations, age };
        self.parts[part].repair = Some((Instant::now(), repair));
    }

    pub fn used(&self) -> u64 {
        let keys = self.keys.values().map(|it| key_size(&it.held.state));
        keys.chain(self.jobs.iter().map(|it| job_size(&it.row))).sum()
    }

    pub fn job(&mut self, id: JobId) -> Option<&mut StoredJob> {
        self.jobs.iter_mut().find(|it| it.row.head.id == id)
    }

    /// What holds the key now, if anything does.
    pub fn state_of(&self, stored: &StoredKey, now: Time) -> Option<KeyState> {
        let was_added = |id| self.jobs.iter().any(|it| it.row.head.id == id);
        match &stored.held.state {
            KeyState::Pending if self.leases.contains_key(&stored.owner) => Some(KeyState::Pending),
            _ if stored.held.expires <= now => None,
            _ if stored.held.enqueue.is_some_and(|it| !was_added(it.job)) => None,
            KeyState::Pending => Some(KeyState::Unknown),
            state => Some(state.clone()),
        }
    }

    /// Gives the key's version if it is ours, or else what holds it.
    pub fn claim(
        &mut self,
        claim: &KeyClaim,
        mut ours: StoredKey,
        capacity: u64,
        now: Time,
    ) -> Result<Result<u64, Held>, Error> {
        let own = self.keys.get(&ours.key.to_bytes());
        if let Some(own) = own.filter(|own| own.ticket == ours.ticket) {
            return Ok(Ok(own.version));
        }
        let namesakes = self.keys.values().filter(|it| it.key.name == ours.key.name);
        let mut holders = own.into_iter().chain(namesakes).filter_map(|it| {
            let (scope, fingerprint) = (it.key.scope, it.held.fingerprint);
            Some(Held { scope, fingerprint, state: self.state_of(it, now)? })
        });
        if let Some(held) = holders.find(|held| claim.yields_to(held)) {
            return Ok(Err(held));
        }
        self.make_room(Room::NewWork, key_size(&ours.held.state), capacity)?;
        let version = self.count_write(KEYS);
        ours.version = version;
        self.keys.insert(ours.key.to_bytes(), ours);
        Ok(Ok(version))
    }

    /// Gives the key's fingerprint, if it is kept.
    pub fn settle(
        &mut self,
        (key, ticket): (KeyId, FencingToken),
        how: &Settlement,
        capacity: u64,
    ) -> Result<Option<Hash>, Error> {
        let version = self.count_write(KEYS);
        let (state, expires) = match how {
            Settlement::Free => {
                self.give_up(key, ticket);
                return Ok(None);
            }
            Settlement::Unknown { expires } => (KeyState::Unknown, *expires),
            Settlement::Keep { result, expires, room } => {
                self.make_room(*room, result.len() as u64, capacity)?;
                (KeyState::Kept(result.clone()), *expires)
            }
        };
        Ok(self.keys.get_mut(&key.to_bytes()).filter(|it| it.ticket == ticket).map(|stored| {
            stored.held = KeyImage { state, expires, enqueue: None, ..stored.held };
            stored.version = version;
            stored.held.fingerprint
        }))
    }

    fn give_up(&mut self, key: KeyId, ticket: FencingToken) {
        self.keys.retain(|_, it| (it.key, it.ticket) != (key, ticket));
        self.void.push(ticket);
    }

    pub fn make_room(&self, room: Room, bytes: u64, capacity: u64) -> Result<(), Error> {
        room.allows(self.used() + bytes, capacity).then_some(()).ok_or(Error::Full)
    }

    /// Without a request, keeps the one that is there.
    pub fn put(&mut self, mut job: StoredJob) {
        let Some(old) = self.job(job.row.head.id) else { return self.jobs.push(job) };
        let request = job.row.request.take().or(old.row.request.take());
        job.row.request = request.filter(|_| job.row.head.state != JobState::Done);
        *old = job;
    }

    pub fn take(
        &mut self,
        (upstream, limit): (&str, usize),
        (owner, ticket): (&str, FencingToken),
        now: Time,
    ) -> (Vec<StoredJob>, Option<Time>) {
        let waits = |it: &StoredJob| {
            it.row.head.upstream == upstream && it.row.head.state == JobState::Queued
        };
        if self.jobs.iter().all(|it| it.row.ticket != ticket) {
            let (version, doubt, mut bytes) = (self.count_write(JOBS), self.doubt, 0);
            let mut due = Vec::from_iter(self.jobs.iter_mut().filter(|it| waits(it)));
            due.sort_by_key(|it| it.row.head.at);
            for job in due.into_iter().filter(|it| it.row.head.at <= now).take(limit) {
                if bytes < TAKE_BYTES {
                    bytes += job.row.request.as_ref().map_or(0, |it| it.len());
                    job.is_suspect |= job.is_in(doubt);
                    (job.row.head.state, job.row.ticket) = (JobState::Sending, ticket);
                    (job.owner, job.version) = (owner.into(), version);
                }
            }
        }
        let mut taken =
            Vec::from_iter(self.jobs.iter().filter(|it| it.row.ticket == ticket).cloned());
        taken.sort_by_key(|it| it.row.head.at);
        if !taken.is_empty() {
            self.renew_lease(owner);
        }
        (taken, self.jobs.iter().filter(|it| waits(it)).map(|it| it.row.head.at).min())
    }

    fn renew_lease(&mut self, owner: &str) {
        self.leases.insert(owner.into(), self.lease_clock + LEASE);
    }

    /// Gives the owners whose leases have just ended.
    pub fn beat(&mut self, owner: &str, now: Time) -> Vec<String> {
        let since = self.ticked.replace(now).map_or(0, |ticked| now.0 - ticked.0);
        self.lease_clock += since.clamp(0, MAX_TICK);
        self.count_write(JOBS);
        self.renew_lease(owner);
        let lapsed = self.leases.iter().filter(|(_, end)| **end <= self.lease_clock);
        let lapsed = Vec::from_iter(lapsed.map(|(owner, _)| owner.clone()));
        lapsed.iter().for_each(|owner| self.dismiss(owner));
        self.jobs.retain(|it| it.row.head.keep_until.is_none_or(|until| until > now));
        lapsed
    }

    pub fn dismiss(&mut self, owner: &str) {
        self.count_write(JOBS);
        self.leases.remove(owner);
        self.release(owner, &[]);
    }

    pub fn release(&mut self, owner: &str, in_hand: &[JobId]) {
        for StoredJob { row, .. } in self.jobs.iter_mut().filter(|it| it.owner == owner) {
            if row.head.state == JobState::Sending && !in_hand.contains(&row.head.id) {
                (row.head.state, row.ticket) = (JobState::Queued, FencingToken::random());
            }
        }
    }

    pub fn restore(&mut self, owner: &str, Image { version, record }: Image) {
        match record {
            Record::Job { row, is_suspect } => {
                self.renew_lease(owner);
                match self.job(row.head.id).filter(|old| old.version >= version) {
                    Some(old) if old.row.head.state == JobState::Done => {}
                    Some(old) => old.row.request = old.row.request.take().or(row.request),
                    None => self.put(StoredJob { row, owner: owner.into(), version, is_suspect }),
                }
            }
            Record::Key { key, ticket, held: None } => self.give_up(key, ticket),
            Record::Key { key, ticket, held: Some(held) } => {
                let is_newer = self.keys.get(&key.to_bytes()).is_none_or(|it| it.version < version);
                if is_newer && !self.void.contains(&ticket) {
                    let stored = StoredKey { key, ticket, held, owner: owner.into(), version };
                    self.keys.insert(key.to_bytes(), stored);
                }
            }
        }
    }

    pub fn attest(&mut self, part: usize, owner: &str, attestation: &Attestation) {
        let (_, repair) = self.parts[part].repair.as_mut().unwrap();
        repair.attestations.insert(owner.into(), attestation.clone());
    }

    /// Newest first.
    pub fn letters(&self, filter: &Filter) -> Vec<JobHead> {
        let fits = |head: &&JobHead| {
            let Some(death) = &head.death else { return false };
            filter.since.is_none_or(|it| head.at >= it)
                && filter.until.is_none_or(|it| head.at < it)
                && filter.upstream.as_ref().is_none_or(|it| *it == head.upstream)
                && filter.route.as_ref().is_none_or(|it| *it == head.route)
                && filter.class.is_none_or(|it| it == death.class)
                && filter.admits(death.reason)
                && (filter.rule.is_none() || filter.rule == death.rule)
        };
        let mut letters =
            Vec::from_iter(self.jobs.iter().map(|it| &it.row.head).filter(fits).cloned());
        letters.sort_by_key(|head| std::cmp::Reverse(head.cursor()));
        letters
    }

    pub fn backlog(&self) -> Vec<Backlog> {
        let mut upstreams = BTreeMap::<&str, Backlog>::new();
        let heads = self.jobs.iter().map(|it| &it.row.head);
        for head in heads.filter(|head| head.state != JobState::Done) {
            let entry = upstreams.entry(&head.upstream).or_default();
            entry.upstream.clone_from(&head.upstream);
            if head.state == JobState::Dead {
                entry.dead += 1;
            } else {
                entry.depth += 1;
                entry.oldest = entry.oldest.into_iter().chain([head.queued_at]).min();
            }
        }
        upstreams.into_values().collect()
    }
}

pub fn job_size(row: &JobRow) -> u64 {
    (OVERHEAD + row.progress.len() + row.request.as_ref().map_or(0, |it| it.len())) as u64
}

fn key_size(state: &KeyState) -> u64 {
    (OVERHEAD + if let KeyState::Kept(result) = state { result.len() } else { 0 }) as u64
}
