//! A stand-in for Redis, for tests on paused time. It can fail, answer late and roll back, and is
//! repaired by the same [`rollback`] code.

mod data;
mod server;

use std::future;

use async_trait::async_trait;
use bytes::Bytes;
use data::{Data, KEYS, StoredJob, StoredKey, job_size};
use server::{During, ServerState};
pub use server::{MemoryServer, StoreFaults};
use tokio_util::sync::CancellationToken;

use super::{
    Error, Time,
    backend::*,
    rollback::{
        self, Admitted, Attestation, Cause, Doubt, Enqueue, Image, JOBS, Journal, KeyImage,
        PartState, Position, Record, Repair, Repairable,
    },
};

/// One owner's connection.
pub struct MemoryBackend {
    server: MemoryServer,
    journal: Journal,
    max_size: u64,
    /// Once the owner's process has been killed, no operation of it returns.
    pub killed: CancellationToken,
}

impl MemoryBackend {
    pub fn new(server: &MemoryServer, owner: String, max_size: u64, journal_size: usize) -> Self {
        let journal = Journal::new(owner, [journal_size; 2]);
        Self { server: server.clone(), journal, max_size, killed: CancellationToken::new() }
    }

    fn owner(&self) -> &str {
        self.journal.owner()
    }

    async fn send<T>(
        &self,
        at: (usize, Position),
        during: During,
        operation: impl FnOnce(&mut ServerState) -> Result<T, Error>,
    ) -> Result<Admitted<T>, Error> {
        let reply = self.server.exchange(self.owner(), |state| match self.killed.is_cancelled() {
            true => Ok(Admitted::TurnedAway),
            false => state.admit(at, during, operation),
        });
        let reply = reply.await;
        if self.killed.is_cancelled() { future::pending().await } else { reply }
    }

    async fn write<T>(
        &self,
        part: usize,
        operation: impl Fn(&mut Data) -> Result<T, Error>,
    ) -> Result<(Position, T), Error> {
        let send = |seen| self.send((part, seen), During::Service, |it| operation(&mut it.data));
        self.journal.run(part, send).await
    }

    async fn run<T>(&self, part: usize, operation: impl Fn(&mut Data) -> T) -> Result<T, Error> {
        Ok(self.write(part, |data| Ok(operation(data))).await?.1)
    }

    async fn step<T>(
        &self,
        part: usize,
        during: During,
        operation: impl FnOnce(&mut ServerState) -> T,
    ) -> Result<(Position, T), Error> {
        match self.send((part, self.journal.position(part)), during, |it| Ok(operation(it))).await?
        {
            Admitted::Ran(position, reply) => Ok((position, reply)),
            Admitted::TurnedAway => Err(Error::Failed("that repair is over".into())),
        }
    }

    fn stored_key(&self, claim: KeyClaim, state: KeyState, enqueue: Option<Enqueue>) -> StoredKey {
        let KeyClaim { key, ticket, fingerprint, expires, .. } = claim;
        let held = KeyImage { fingerprint, expires, state, enqueue };
        StoredKey { key, ticket, held, owner: self.owner().into(), version: 0 }
    }

    fn note_claim(&self, at: Position, ours: &StoredKey, version: u64) -> Result<(), Error> {
        let record =
            Record::Key { key: ours.key, ticket: ours.ticket, held: Some(ours.held.clone()) };
        self.journal.note_key(KEYS, at, Image { version, record })
    }

    fn stored_job(&self, row: JobRow, data: &mut Data) -> StoredJob {
        let version = data.count_write(JOBS);
        StoredJob { row, owner: self.owner().into(), version, is_suspect: false }
    }
}

#[async_trait]
impl Backend for MemoryBackend {
    async fn claim(&self, claim: KeyClaim, now: Time) -> Result<Option<Held>, Error> {
        let ours = self.stored_key(claim, KeyState::Pending, None);
        match self.write(KEYS, |data| data.claim(&claim, ours.clone(), self.max_size, now)).await? {
            (at, Ok(version)) => self.note_claim(at, &ours, version).map(|()| None),
            (_, Err(held)) => Ok(Some(match &held.state {
                KeyState::Kept(result) if result.len() > claim.max_result as usize => {
                    Held { state: KeyState::Withheld(result.len() as u32), ..held }
                }
                _ => held,
            })),
        }
    }

    async fn settle(&self, key: KeyId, ticket: FencingToken, how: Settlement) -> Result<(), Error> {
        let settle = |data: &mut Data| data.settle((key, ticket), &how, self.max_size);
        let (at, fingerprint) = self.write(KEYS, settle).await?;
        self.journal.note_settlement(KEYS, at, (key, ticket), &how, fingerprint)
    }

    async fn forget(&self, name: Hash, scope: Option<Hash>) -> Result<u64, Error> {
        self.run(KEYS, |data| {
            let mut keys = std::mem::take(&mut data.keys);
            let is_named = |key: KeyId| key.name == name && scope.is_none_or(|it| it == key.scope);
            let freed = keys.extract_if(.., |_, it| {
                is_named(it.key) && data.state_of(it, Time(0)) == Some(KeyState::Unknown)
            });
            let freed = freed.count() as u64;
            data.keys = keys;
            freed
        })
        .await
    }

    async fn open_claim(&self, key: KeyId, now: Time) -> Result<Option<OpenClaim>, Error> {
        self.run(KEYS, |data| {
            let stored = data.keys.get(&key.to_bytes())?;
            let state = match (data.state_of(stored, now)?, &stored.held.state) {
                (KeyState::Kept(_) | KeyState::Withheld(_), _) => return None,
                (KeyState::Pending, _) => ClaimState::Pending,
                (KeyState::Unknown, KeyState::Pending) => ClaimState::Orphaned,
                (KeyState::Unknown, _) => ClaimState::Unknown,
            };
            Some(OpenClaim { ticket: stored.ticket, state })
        })
        .await
    }

    async fn insert(
        &self,
        job: JobRow,
        claim: Option<(KeyClaim, Bytes)>,
        room: Room,
        now: Time,
    ) -> Result<Option<Held>, Error> {
        let enqueue = Some(Enqueue { job: job.head.id, deadline: 0 });
        let ours = claim.map(|(claim, result)| {
            (claim, self.stored_key(claim, KeyState::Kept(result), enqueue))
        });
        let add = |data: &mut Data| {
            if data.job(job.head.id).is_some() {
                return Ok(Ok(true));
            }
            if let Some((claim, ours)) = &ours {
                // Redis confirms the key before it is sent the job, so the key's reply is not lost.
                let keys = &data.parts[KEYS];
                if keys.repair.is_some() || keys.position.epoch != self.journal.position(KEYS).epoch
                {
                    return Err(Error::Failed("the keys are under repair".into()));
                }
                match data.claim(claim, ours.clone(), self.max_size, now)? {
                    Ok(version) => self.note_claim(data.parts[KEYS].position, ours, version)?,
                    Err(held) => return Ok(Err(held)),
                }
            }
            data.make_room(room, job_size(&job), self.max_size)?;
            let stored = self.stored_job(job.clone(), data);
            data.put(stored);
            Ok(Ok(false))
        };
        if ours.is_some() {
            self.run(KEYS, |_| ()).await?;
        }
        match self.write(JOBS, add).await? {
            (at, Ok(is_repeat)) => {
                self.journal.note_insert(at, &job, is_repeat)?;
                ours.iter()
                    .for_each(|(_, it)| self.journal.confirm_enqueue(KEYS, it.key, it.ticket));
                Ok(None)
            }
            (_, Err(held)) => Ok(Some(held)),
        }
    }

    async fn take(
        &self,
        upstream: &str,
        limit: usize,
        ticket: FencingToken,
        now: Time,
    ) -> Result<TakenJobs, Error> {
        let take = |data: &mut Data| Ok(data.take((upstream, limit), (self.owner(), ticket), now));
        let (at, (jobs, next_due)) = self.write(JOBS, take).await?;
        let mut taken = TakenJobs { next_due, ..TakenJobs::default() };
        for StoredJob { row, version, is_suspect, .. } in jobs {
            self.journal.note_take(at, version, &row, is_suspect)?;
            taken.suspects.extend(is_suspect.then_some(row.head.id));
            taken.jobs.push(row);
        }
        Ok(taken)
    }

    async fn update(
        &self,
        from: FencingToken,
        change: JobChange,
        room: Room,
    ) -> Result<bool, Error> {
        let update = |data: &mut Data| {
            let JobChange { head, ticket, progress, request } = change.clone();
            if data.job(head.id).is_none_or(|old| ![from, ticket].contains(&old.row.ticket)) {
                return Ok(false);
            }
            data.make_room(room, progress.len() as u64, self.max_size)?;
            let (doubt, is_given_back) = (data.doubt, head.state == JobState::Queued);
            let old = data.job(head.id).filter(|old| old.row.head.state == JobState::Sending);
            let is_suspect = is_given_back && old.is_some_and(|old| old.is_in(doubt));
            let stored = self.stored_job(JobRow { head, ticket, progress, request }, data);
            data.put(StoredJob { is_suspect, ..stored });
            Ok(true)
        };
        let (at, is_written) = self.write(JOBS, update).await?;
        self.journal.note_update(at, from, &change, is_written).map(|()| is_written)
    }

    async fn job(&self, id: JobId, with_request: bool) -> Result<Option<JobRow>, Error> {
        let row = self.run(JOBS, |data| data.job(id).map(|it| it.row.clone())).await?;
        Ok(row.map(|row| JobRow { request: row.request.filter(|_| with_request), ..row }))
    }

    async fn dead_letters(
        &self,
        filter: Filter,
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Vec<JobHead>, Error> {
        let letters = self.run(JOBS, |data| data.letters(&filter)).await?.into_iter();
        Ok(letters.filter(|it| after.is_none_or(|after| it.cursor() < after)).take(limit).collect())
    }

    async fn count_dead_letters(&self, filter: Filter) -> Result<u64, Error> {
        self.run(JOBS, |data| data.letters(&filter).len() as u64).await
    }

    async fn delete_dead_letters(&self, ids: Vec<JobId>) -> Result<u64, Error> {
        let goes = |head: &JobHead| head.state == JobState::Dead && ids.contains(&head.id);
        self.run(JOBS, |data| data.jobs.extract_if(.., |it| goes(&it.row.head)).count() as u64)
            .await
    }

    async fn backlog(&self) -> Result<Vec<Backlog>, Error> {
        self.run(JOBS, |data| data.backlog()).await
    }

    async fn maintain(&self, now: Time) -> Result<Upkeep, Error> {
        let seen = self.journal.position(JOBS);
        let beat = |state: &mut ServerState| {
            let lapsed = state.data.beat(self.owner(), now);
            state.lapsed.extend(lapsed);
            let roster = state.data.leases.keys().cloned().collect();
            (state.is_open(JOBS, seen), state.data.summons, roster, state.data.used())
        };
        let (at, (is_open, summons, roster, used)) = self.step(JOBS, During::Any, beat).await?;
        self.journal.note_beat(at, is_open, summons, Some(roster));
        rollback::repair(self, now).await;
        self.journal.check_open()?;
        Ok(Upkeep {
            again_in: rollback::BEAT,
            used,
            has_room: Room::NewWork.allows(used + 4096, self.max_size),
            lost_data_at: self.journal.lost_data_at(),
        })
    }

    async fn leave(&self) -> Result<(), Error> {
        if !self.journal.may_leave() {
            return Ok(());
        }
        self.run(JOBS, |data| data.dismiss(self.owner())).await
    }
}

#[async_trait]
impl Repairable for MemoryBackend {
    fn journal(&self) -> &Journal {
        &self.journal
    }

    fn syncs_every_write(&self) -> bool {
        true
    }

    async fn inspect(&self, part: usize, close: bool) -> Result<PartState, Error> {
        let inspect = |state: &mut ServerState| {
            if close && state.data.parts[part].repair.is_none() {
                state.close(part, Cause::Latecomer);
            }
            let meta = state.data.parts[part].clone();
            let repair = meta.repair.map(|(since, it)| Repair { age: since.elapsed(), ..it });
            PartState { position: meta.position, forks: meta.forks, repair }
        };
        Ok(self.step(part, During::Any, inspect).await?.1)
    }

    async fn summon(&self) -> Result<(), Error> {
        let summon = |it: &mut ServerState| it.data.summons = it.data.count_write(JOBS);
        self.step(JOBS, During::Any, summon).await.map(drop)
    }

    async fn restore(&self, part: usize, epoch: u64, images: &[Image]) -> Result<u64, Error> {
        let restore = |state: &mut ServerState| {
            images.iter().for_each(|image| state.data.restore(self.owner(), image.clone()));
            state.data.count_write(part)
        };
        Ok(self.step(part, During::Repair(epoch), restore).await?.1)
    }

    async fn attest(
        &self,
        part: usize,
        epoch: u64,
        attestation: &Attestation,
        in_hand: &[JobId],
    ) -> Result<(), Error> {
        let attest = |state: &mut ServerState| {
            if part == JOBS {
                state.data.release(self.owner(), in_hand);
            }
            state.data.attest(part, self.owner(), attestation);
        };
        self.step(part, During::Repair(epoch), attest).await.map(drop)
    }

    async fn reopen(&self, part: usize, epoch: u64, doubt: Option<Doubt>) -> Result<(), Error> {
        let reopen = |ServerState { data, .. }: &mut ServerState| {
            data.parts[part].repair = None;
            data.count_write(part);
            if let Some(Doubt { below, due }) = doubt.filter(|_| part == JOBS) {
                let below = data.doubt.map_or(below, |earlier| earlier.below.max(below));
                data.doubt = Some(Doubt { below, due });
            }
        };
        self.step(part, During::Repair(epoch), reopen).await.map(drop)
    }
}

mod tests {
    use super::*;
    use crate::store::behaviour::{Site, behaviour_suite};

    impl Site for MemoryServer {
        async fn open(&self, max_size: u64, now: Time) -> Box<dyn Backend> {
            // As if other replicas had gone on beating since the last one opened.
            self.with(|it| it.data.lease_clock += 60_000);
            let backend = MemoryBackend::new(self, now.to_string(), max_size, 1 << 20);
            backend.maintain(now).await.unwrap();
            Box::new(backend)
        }
    }

    behaviour_suite!(MemoryServer::default());
}
