//! The interface that SQLite and Redis implement. `behaviour.rs` is its executable form.
//!
//! - **Durable and atomic.** An operation that returns `Ok` survives a crash, whole. A backend
//!   that can go back to older data makes up for that with [`rollback`](super::rollback).
//! - **Repeatable.** An answer can be lost, so an operation run twice with the same [`FencingToken`] has
//!   the effect of running once.
//! - **Owned.** Each opened backend is one *owner* of the claims and sends that it starts. It stays
//!   one for as long as its lease: a file lock, or a deadline that [`Backend::maintain`] renews.
//!   After that, its claims read as unknown and the jobs that it took return to the queue,
//!   under new tickets.
//! - **Clockless.** The time is an argument.

use std::{fmt, str::FromStr, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Error, Time, rivals::Rivals};
use crate::policy::Class;

pub const TAKE_BYTES: usize = 8 << 20;

#[async_trait]
pub trait Backend: Send + Sync {
    /// Takes a key that is free or has expired, and returns `None`; else says what holds it. A key
    /// whose owner is still at work never expires. Needs [`Room::NewWork`] only to take the key.
    /// A key with no record of its own is held by any that the claim [yields to](KeyClaim::yields_to).
    async fn claim(&self, claim: KeyClaim, now: Time) -> Result<Option<Held>, Error>;

    /// Ends a claim, even after its owner's lease, or replaces how it ended. Does nothing if
    /// another ticket holds the key.
    async fn settle(&self, key: KeyId, ticket: FencingToken, how: Settlement) -> Result<(), Error>;

    /// Frees the keys of this name whose outcome is unknown, in one scope or all, and counts them.
    async fn forget(&self, name: Hash, scope: Option<Hash>) -> Result<u64, Error>;

    /// The claim on a key that has neither a result nor expired.
    async fn open_claim(&self, key: KeyId, now: Time) -> Result<Option<OpenClaim>, Error>;

    /// Adds a job. With a claim, also takes that key and keeps the given result under it; if the
    /// key is held, adds nothing and says what holds it.
    async fn insert(
        &self,
        job: JobRow,
        claim: Option<(KeyClaim, Bytes)>,
        room: Room,
        now: Time,
    ) -> Result<Option<Held>, Error>;

    /// Marks up to `limit` of an upstream's due jobs as being sent under `ticket`, earliest first.
    /// Stops early once their requests reach [`TAKE_BYTES`]. If some jobs already have the ticket,
    /// returns those instead.
    async fn take(
        &self,
        upstream: &str,
        limit: usize,
        ticket: FencingToken,
        now: Time,
    ) -> Result<TakenJobs, Error>;

    /// Changes a job that still has the ticket `from`. True if it then has the change's ticket.
    async fn update(
        &self,
        from: FencingToken,
        change: JobChange,
        room: Room,
    ) -> Result<bool, Error>;

    /// `with_request: false` spares reading the large part.
    async fn job(&self, id: JobId, with_request: bool) -> Result<Option<JobRow>, Error>;

    /// Newest first, in falling order of [`Cursor`], from just past `after`.
    async fn dead_letters(
        &self,
        filter: Filter,
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Vec<JobHead>, Error>;

    async fn count_dead_letters(&self, filter: Filter) -> Result<u64, Error>;

    /// Deletes those of the jobs that are dead, and counts them.
    async fn delete_dead_letters(&self, ids: Vec<JobId>) -> Result<u64, Error>;

    /// One entry for each upstream that has undelivered jobs, by name.
    async fn backlog(&self) -> Result<Vec<Backlog>, Error>;

    /// Renews this owner's lease, requeues the sends of owners that lost theirs, and deletes a
    /// bounded number of expired keys and of jobs past `keep_until`.
    async fn maintain(&self, now: Time) -> Result<Upkeep, Error>;

    /// Gives up the lease, where the end of the process does not. It is the owner's last operation.
    async fn leave(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// How full the store may be after a write. The steps keep room for what matters more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    /// A record of a failure that its caller has already been told about.
    Spare,
    /// A claim or a queued call.
    NewWork,
    /// The answer to accepted work.
    Answer,
    /// The bare outcome of accepted work, which is never refused.
    Outcome,
}

impl Room {
    pub fn allows(self, used: u64, capacity: u64) -> bool {
        self.limit(capacity).is_none_or(|limit| used <= limit)
    }

    pub fn limit(self, capacity: u64) -> Option<u64> {
        let percent = match self {
            Self::Spare => 50,
            Self::NewWork => 80,
            Self::Answer => 95,
            Self::Outcome => return None,
        };
        Some(capacity / 100 * percent)
    }
}

/// A keyed hash.
pub type Hash = [u8; 16];

/// Names one operation, and then the version of the record that it wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FencingToken(pub i64);

impl FencingToken {
    pub fn random() -> Self {
        Self(i64::from_le_bytes(super::seal::random()))
    }
}

/// In two parts, so that an operator can name a key without knowing whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyId {
    /// Of the upstream and the key's text.
    pub name: Hash,
    /// Of the credential or the account.
    pub scope: Hash,
}

impl KeyId {
    pub fn to_bytes(self) -> Vec<u8> {
        [self.name, self.scope].concat()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct KeyClaim {
    pub key: KeyId,
    pub fingerprint: Hash,
    pub ticket: FencingToken,
    pub expires: Time,
    pub rivals: Rivals,
    /// A larger result may be withheld.
    pub max_result: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Held {
    pub scope: Hash,
    pub fingerprint: Hash,
    pub state: KeyState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum KeyState {
    /// A live owner is at work.
    Pending,
    Unknown,
    Kept(Bytes),
    /// A result of this size, which is over the claim's `max_result`.
    Withheld(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpenClaim {
    pub ticket: FencingToken,
    pub state: ClaimState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimState {
    Pending,
    /// Its owner ended before it could say what became of the call.
    Orphaned,
    /// Its owner settled it as unknown.
    Unknown,
}

#[derive(Clone, Debug)]
pub enum Settlement {
    Free,
    Unknown { expires: Time },
    Keep { result: Bytes, expires: Time, room: Room },
}

/// 48 bits of time, which keep indexes compact, then 80 that nobody can guess.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct JobId(pub [u8; 16]);

impl JobId {
    pub fn new(now: Time) -> Self {
        let mut id: [u8; 16] = super::seal::random();
        id[..6].copy_from_slice(&now.0.to_be_bytes()[2..]);
        Self(id)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::FromRepr)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum JobState {
    Queued = 0,
    Sending = 1,
    Done = 2,
    Dead = 3,
}

/// The part of a job that is not encrypted: times, and names from the policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobHead {
    pub id: JobId,
    pub upstream: String,
    pub route: String,
    pub state: JobState,
    /// When it was accepted, or last replayed.
    pub queued_at: Time,
    /// When it is due; once done or dead, when it ended.
    pub at: Time,
    /// Set once done or dead. Nothing else is ever swept.
    pub keep_until: Option<Time>,
    pub death: Option<Death>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Death {
    pub reason: DeathReason,
    pub class: Class,
    pub rule: Option<String>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DeathReason {
    /// The provider refused it in a way that time does not mend.
    Refused,
    Exhausted,
    Expired,
    /// It may have happened. This reason beats the others.
    OutcomeUnknown,
    /// Its outcome was unknown, until a person found that it did not happen.
    DidNotHappen,
    /// It may have happened, and is no dead letter: its request is masked, and cannot be replayed.
    Unconfirmed,
}

impl DeathReason {
    pub const UNKNOWN: [Self; 2] = [Self::OutcomeUnknown, Self::Unconfirmed];
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobRow {
    pub head: JobHead,
    pub ticket: FencingToken,
    pub progress: Bytes,
    /// Gone once the job is done.
    pub request: Option<Bytes>,
}

#[derive(Clone, Debug)]
pub struct JobChange {
    /// With the same id, upstream and route. `Sending` only if the job is, and it keeps its owner.
    pub head: JobHead,
    /// May be the one that the job has.
    pub ticket: FencingToken,
    pub progress: Bytes,
    /// `None` keeps the request, unless the job is now done.
    pub request: Option<Bytes>,
}

#[derive(Debug, Default)]
pub struct TakenJobs {
    pub jobs: Vec<JobRow>,
    /// Those of the jobs of which a send may be among writes that the store has lost.
    pub suspects: Vec<JobId>,
    /// When the first of the jobs that are still queued is due.
    pub next_due: Option<Time>,
}

/// Every part that is given must hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Died at or after this.
    pub since: Option<Time>,
    /// Died before this.
    pub until: Option<Time>,
    pub upstream: Option<String>,
    pub route: Option<String>,
    pub class: Option<Class>,
    pub rule: Option<String>,
    /// With none, any but [`DeathReason::Unconfirmed`].
    pub reason: Option<DeathReason>,
}

impl Filter {
    pub(super) fn admits(&self, reason: DeathReason) -> bool {
        self.reason.map_or(reason != DeathReason::Unconfirmed, |wanted| wanted == reason)
    }
}

/// A place in the list of dead letters, which stays valid while letters come and go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Cursor {
    pub at: Time,
    pub id: JobId,
}

impl JobHead {
    pub fn reason(&self) -> Option<DeathReason> {
        self.death.as_ref().map(|death| death.reason)
    }

    pub fn is_dead_letter(&self) -> bool {
        self.reason().is_some_and(|reason| reason != DeathReason::Unconfirmed)
    }

    pub fn is_unknown(&self) -> bool {
        self.reason().is_some_and(|reason| DeathReason::UNKNOWN.contains(&reason))
    }

    pub fn cursor(&self) -> Cursor {
        Cursor { at: self.at, id: self.id }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backlog {
    pub upstream: String,
    /// Queued or being sent.
    pub depth: u64,
    /// The earliest `queued_at` among those.
    pub oldest: Option<Time>,
    pub dead: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Upkeep {
    /// When to call again: soon if there is more to sweep, and always well within the lease.
    pub again_in: Duration,
    /// Bytes that count against `store.max_size`.
    pub used: u64,
    /// Whether new work would be taken.
    pub has_room: bool,
    /// When this owner last found that the store had lost what it once confirmed.
    pub lost_data_at: Option<Time>,
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for JobId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| "an id is 32 hex digits")
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.at.0, self.id)
    }
}

impl FromStr for Cursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('_');
        parts
            .and_then(|(at, id)| Some(Self { at: Time(at.parse().ok()?), id: id.parse().ok()? }))
            .ok_or("a cursor is the `next` of an earlier page")
    }
}

macro_rules! serialize_as_text {
    ($($name:ty),*) => {$(
        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }

        impl TryFrom<String> for $name {
            type Error = &'static str;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }
    )*};
}
serialize_as_text!(JobId, Cursor);
