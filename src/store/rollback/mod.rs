//! Repair after a shared store has gone back to older data: a restart from a snapshot, or a
//! failover to a server that was behind.
//!
//! - **Detection.** Each part of the store numbers its writes, within an *epoch*. Every operation
//!   brings the last [`Position`] that its replica saw. A part that is behind it, or that finds
//!   itself on another server, *closes* in the same atomic step: it starts a new epoch, and turns
//!   all work away.
//! - **Repair.** Each replica writes back from its [`Journal`] what the part has lost. A record
//!   bears the number of its last write, and the last writer wins. The replica then leaves an
//!   [`Attestation`], and the part reopens once [`verdict`] is content with those.
//! - **Doubt.** If some lost writes are in nobody's journal, the jobs that they could have sent
//!   are taken as *suspects*, which count as interrupted in mid-send.
//!
//! An epoch is named by its first number, which is above all earlier ones, so numbers compare
//! across epochs.

mod journal;
mod peers;
#[cfg(test)]
mod tests;
mod verdict;
mod writes;

use std::{collections::BTreeMap, time::Duration};

use async_trait::async_trait;
use futures_util::future::join_all;
pub use journal::{Admitted, Journal};
use serde::Serialize;
pub use verdict::Attestation;
use verdict::Verdict;
pub use writes::{Enqueue, Image, KeyImage, Record};

use super::{Error, JobId, Time};

/// The part that holds the jobs and the leases. The others hold keys.
pub const JOBS: usize = 0;
/// How often a replica renews its lease. Under the lease clock's longest tick, so that one replica
/// alone keeps that in step.
pub const BEAT: Duration = Duration::from_secs(2);

/// Zero before the first contact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Position {
    pub epoch: u64,
    /// The number of the last write.
    pub writes: u64,
}

/// The start of an epoch. Writes numbered between the two were lost, if there were any.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fork {
    pub kept: u64,
    pub epoch: u64,
}

pub struct PartState {
    pub position: Position,
    /// The latest few, oldest first.
    pub forks: Vec<Fork>,
    /// While the part is closed.
    pub repair: Option<Repair>,
}

#[derive(Clone, Debug)]
pub struct Repair {
    pub fork: Fork,
    pub cause: Cause,
    /// The replicas that had leases in the data that was kept.
    pub roster: Vec<String>,
    pub attestations: BTreeMap<String, Attestation>,
    pub age: Duration,
}

/// Why a part closed, from the mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::FromRepr)]
#[repr(u8)]
pub enum Cause {
    /// A replica that missed an earlier repair has writes to restore.
    Latecomer = 0,
    /// The server has restarted from its own log of writes.
    RestartFromLog = 1,
    /// Anything else, which may have lost any amount.
    Rollback = 2,
}

/// A job is a suspect if it was last written before `below`, and was due by `due`.
#[derive(Clone, Copy, Debug)]
pub struct Doubt {
    pub below: u64,
    pub due: Time,
}

/// What a backend that can roll back adds to [`super::Backend`]. Those operations that are given
/// an epoch fail unless the part is closed in that epoch.
#[async_trait]
pub trait Repairable: Sync {
    fn journal(&self) -> &Journal;

    /// Whether a restart from the server's log loses nothing.
    fn syncs_every_write(&self) -> bool;

    /// With `close`, closes an open part for a [`Cause::Latecomer`].
    async fn inspect(&self, part: usize, close: bool) -> Result<PartState, Error>;

    /// Has every replica inspect every part after its next beat.
    async fn summon(&self) -> Result<(), Error>;

    /// Writes each image that is newer than its record. Returns the number of this write.
    async fn restore(&self, part: usize, epoch: u64, images: &[Image]) -> Result<u64, Error>;

    /// Also requeues those of this owner's jobs that it does not have `in_hand`.
    async fn attest(
        &self,
        part: usize,
        epoch: u64,
        attestation: &Attestation,
        in_hand: &[JobId],
    ) -> Result<(), Error>;

    async fn reopen(&self, part: usize, epoch: u64, doubt: Option<Doubt>) -> Result<(), Error>;
}

/// Follows each beat. Takes every repair one step further, and costs nothing if there is none.
pub async fn repair(store: &impl Repairable, now: Time) {
    let step = |part| async move {
        if store.journal().needs_inspection(part)
            && let Err(error) = repair_part(store, part, now).await
        {
            tracing::debug!(%error, "a part of the store will be inspected again");
        }
    };
    step(JOBS).await;
    join_all((JOBS + 1..store.journal().parts()).map(step)).await;
}

async fn repair_part(store: &impl Repairable, part: usize, now: Time) -> Result<(), Error> {
    let journal = store.journal();
    let mut state = store.inspect(part, false).await?;
    journal.adopt(part, &state, now);
    // What it restores may be older than what another latecomer has, so nobody may act on it yet.
    if state.repair.is_none() && journal.has_lost_writes(part) {
        state = store.inspect(part, true).await?;
        journal.adopt(part, &state, now);
    }
    let Some(repair) = state.repair else {
        journal.reopen(part);
        return Ok(());
    };
    let epoch = repair.fork.epoch;

    if !repair.attestations.contains_key(journal.owner()) {
        if part != JOBS && repair.attestations.is_empty() {
            store.summon().await?;
        }
        for batch in journal.lost_writes(part) {
            let number = store.restore(part, epoch, &batch).await?;
            journal.restored(part, &batch, number);
        }
        let (attestation, in_hand) = journal.attestation(part, &repair);
        return store.attest(part, epoch, &attestation, &in_hand).await;
    }
    journal.attested(part);

    let is_synced = store.syncs_every_write();
    let verdict = match part {
        JOBS => verdict::on_jobs(&repair, is_synced),
        // The roster is whole only once the part that holds it is.
        _ if journal.is_closed(JOBS) => Verdict::Wait,
        _ => verdict::on_keys(&repair, is_synced, &journal.roster()),
    };
    match verdict {
        Verdict::Wait => return Ok(()),
        Verdict::Whole => store.reopen(part, epoch, None).await?,
        Verdict::Doubt { below } => {
            store.reopen(part, epoch, Some(Doubt { below, due: now })).await?;
            journal.note_doubt(part, now);
        }
    }
    journal.reopen(part);
    Ok(())
}
