//! The store's parts, each under a hash tag of its own, and the scripts that run in them.
//!
//! These are the keys of format 1. Each begins with the prefix and a colon, and only `void` has a
//! TTL, so `volatile-*` eviction spares the records.
//!
//! Under `{store}:`, for jobs and leases:
//! - `meta` (hash): the stamp (format and key check), the lease clock, sizes, the count of writes,
//!   the server's id and any repair under way.
//! - `owners` (sorted set): replicas, by the end of their lease.
//! - `held:OWNER` (set), `takes:OWNER` (hash): the jobs that a replica has taken.
//! - `job:ID` (hash): a queued call or dead letter: its state, and its sealed progress and request.
//! - `upstreams` (set): those with undelivered jobs.
//! - `due:UPSTREAM`, `undelivered:UPSTREAM` (sorted sets): jobs by due time, and by age.
//! - `endings` (sorted set): ended jobs, by the time of their deletion.
//! - `kinds` (set), `letters:KIND` (sorted sets), `dead-counts` (hash): dead letters, in one index
//!   for each upstream, route, reason, class and rule.
//!
//! Under `{k0}:` to `{k15}:`, for idempotency keys:
//! - `key:NAME` (hash): one key, with a record and a sealed result for each credential.
//! - `expiries` (sorted set): keys by expiry.
//! - `meta` (hash): their size, and the same fields for repairs as above.
//! - `void:TICKET` (string, for 5 minutes): a claim that was given up, in case it arrives late.
//!
//! The fleet's keys are under `{fleet}`. They expire, and are no part of the store.

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use indexmap::IndexSet;
use redis::{FromRedisValue, Value};
use serde_json::{Value as Json, json};

use super::{Link, LinkError, Script};
use crate::store::{
    Error, Hash,
    backend::Room,
    rollback::{Admitted, JOBS, Journal, Position},
};

/// Part of the format: it decides where a key is found.
pub const KEY_PARTS: usize = 16;

/// The keys that every script of a part declares. See `lua/common.lua` for the first two.
const OF_EVERY_PART: [&str; 3] = ["meta", "absent", "owners"];
const OF_JOBS: [&str; 4] = ["endings", "upstreams", "kinds", "dead-counts"];
const OF_KEYS: [&str; 1] = ["expiries"];
/// The longest chain takes four: from an owner to its jobs, to their indexes, to the change.
const MAX_RUNS: usize = 6;

/// A further key for a script to declare, without its part's tag.
pub struct KeyName(String);

impl KeyName {
    pub fn new(kind: &str, name: impl Display) -> Self {
        Self(format!("{kind}:{name}"))
    }
}

/// A script of `lua/FOLDER`, after the code that it shares with others.
macro_rules! script {
    ($folder:literal, $name:literal) => {{
        static SCRIPT: std::sync::LazyLock<super::Script> = std::sync::LazyLock::new(|| {
            super::Script::new(concat!(
                include_str!("lua/common.lua"),
                include_str!("lua/declared.lua"),
                include_str!("lua/epoch.lua"),
                include_str!(concat!("lua/", $folder, "/common.lua")),
                "return respond(function()\n",
                include_str!(concat!("lua/", $folder, "/", $name, ".lua")),
                "end)",
            ))
        });
        &*SCRIPT
    }};
}
pub(super) use script;

pub struct Parts {
    pub jobs: Part,
    pub keys: [Part; KEY_PARTS],
    max_size: u64,
}

pub struct Part {
    link: Link,
    journal: Arc<Journal>,
    /// Its place in the journal.
    pub index: usize,
    /// What its keys begin with.
    base: String,
    /// Bytes, as last heard.
    pub used: AtomicU64,
}

impl Parts {
    pub fn new(link: &Link, journal: &Arc<Journal>, max_size: u64) -> Self {
        let part = |index, tag: &str| Part {
            journal: Arc::clone(journal),
            index,
            link: link.clone(),
            base: link.key(format_args!("{{{tag}}}:")),
            used: AtomicU64::new(0),
        };
        let keys = std::array::from_fn(|index| part(JOBS + 1 + index, &format!("k{index}")));
        Self { jobs: part(JOBS, "store"), keys, max_size }
    }

    pub fn get(&self, index: usize) -> &Part {
        index.checked_sub(JOBS + 1).map_or(&self.jobs, |index| &self.keys[index])
    }

    pub fn of_key(&self, name: Hash) -> &Part {
        &self.keys[usize::from(name[0]) % KEY_PARTS]
    }

    pub fn used(&self) -> u64 {
        self.keys.iter().chain([&self.jobs]).map(|part| part.used.load(Relaxed)).sum()
    }

    pub fn has_room_for(&self, bytes: u64) -> bool {
        Room::NewWork.allows(self.used() + bytes, self.max_size)
    }

    /// How large a part may grow, given the others. `None` is without limit.
    pub fn allowance(&self, part: &Part, room: Room) -> Option<u64> {
        let elsewhere = self.used().saturating_sub(part.used.load(Relaxed));
        room.limit(self.max_size).map(|limit| limit.saturating_sub(elsewhere))
    }
}

impl Part {
    /// Waits for a repair, if it meets one.
    pub async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[KeyName],
        args: Json,
        blobs: &[&[u8]],
    ) -> Result<T, Error> {
        Ok(self.write(script, keys, args, blobs).await?.1)
    }

    /// As [`Part::run`], with the position that the journal needs.
    pub async fn write<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[KeyName],
        args: Json,
        blobs: &[&[u8]],
    ) -> Result<(Position, T), Error> {
        let args = &args;
        let send =
            |seen| async move { Ok(self.send(script, keys, args.clone(), blobs, seen).await?) };
        self.journal.run(self.index, send).await
    }

    /// For a script whose `during` says when it may run.
    pub async fn run_while_closed<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[KeyName],
        args: Json,
        blobs: &[&[u8]],
    ) -> Result<(Position, T), LinkError> {
        match self.send(script, keys, args, blobs, self.journal.position(self.index)).await? {
            Admitted::Ran(position, reply) => Ok((position, reply)),
            Admitted::TurnedAway => Err(LinkError::Refused("that repair is over".into())),
        }
    }

    /// Runs the script again for as long as it asks for more keys. See `lua/declared.lua`, and
    /// `respond` in `lua/epoch.lua`.
    async fn send<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[KeyName],
        mut args: Json,
        blobs: &[&[u8]],
        seen: Position,
    ) -> Result<Admitted<T>, LinkError> {
        args["seen"] = json!(seen);
        let own: &[&str] = if self.index == JOBS { &OF_JOBS } else { &OF_KEYS };
        let names = OF_EVERY_PART.iter().chain(own).copied().chain(keys.iter().map(|it| &*it.0));
        let mut declared = IndexSet::<_>::from_iter(names.map(|name| self.base.clone() + name));
        for run in 1..=MAX_RUNS {
            args["is_last_run"] = json!(run == MAX_RUNS);
            let (used, status, epoch, writes, reply): (i64, u8, u64, u64, Value) = self
                .link
                .run(script, &Vec::from_iter(&declared), (args.to_string(), blobs))
                .await?;
            self.used.store(used.try_into().unwrap_or(0), Relaxed);
            let lacking: Vec<(String, String)> = match status {
                0 => return Ok(Admitted::Ran(Position { epoch, writes }, read(reply)?)),
                1 => return Err(LinkError::Full),
                2 => return Ok(Admitted::TurnedAway),
                _ => read(reply)?,
            };
            let lacking = lacking.iter().map(|(kind, name)| KeyName::new(kind, name));
            declared.extend(lacking.map(|name| self.base.clone() + &name.0));
        }
        Err(LinkError::Refused("its records kept changing".into()))
    }
}

fn read<T: FromRedisValue>(reply: Value) -> Result<T, LinkError> {
    T::from_redis_value(reply).map_err(|_| LinkError::misshapen())
}
