//! Idempotency keys.
//!
//! A key and its job are in different slots, so no script can write both. An enqueue first takes
//! the key provisionally, and adding the job is what commits it. Whoever meets a provisional key
//! looks for the job: if that is there the key stands, and if its deadline has passed it is free.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Redis,
    jobs::job_key,
    parts::{KeyName, script},
    repair::ImageArgs,
    text,
};
use crate::store::{
    Error, FencingToken, Hash, JobId, KeyId, Time,
    backend::{ClaimState, Held, JobRow, KeyClaim, KeyState, OpenClaim, Room, Settlement},
    rivals::{self, MARK, MAX_NAMESAKES},
    rollback::{Enqueue, Image, KeyImage, Record},
};

/// From the lease clock as last seen to the deadline for adding a key's job, in milliseconds.
const ENQUEUE_WITHIN: i64 = 10_000;
/// A key that has changed hands this often in one claim is as good as pending.
const MAX_LOOKS: usize = 4;

#[derive(Serialize, Deserialize)]
struct KeyRecord {
    #[serde(with = "text")]
    ticket: i64,
    fingerprint: String,
    /// Only in a reply that says what holds a key.
    #[serde(default, skip_serializing)]
    scope: String,
    /// Likewise: the size of a result that was left out.
    #[serde(default, skip_serializing)]
    withheld: Option<u32>,
    #[serde(skip_deserializing)]
    expires: i64,
    /// Until it is settled.
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<String>,
    /// While it is provisional.
    #[serde(skip_serializing_if = "Option::is_none")]
    enqueue: Option<Enqueue>,
    /// The write that made it. The scripts set it, except in a repair.
    #[serde(default, with = "text")]
    version: u64,
}

pub enum KeyTaken {
    Ours(Option<Enqueue>),
    Held(Held),
}

impl Redis {
    pub(super) async fn claim_key(
        &self,
        claim: KeyClaim,
        now: Time,
    ) -> Result<Option<Held>, Error> {
        Ok(match self.take_key(claim, None, now).await? {
            KeyTaken::Ours(_) => None,
            KeyTaken::Held(held) => Some(held),
        })
    }

    pub(super) async fn insert_keyed(
        &self,
        job: &JobRow,
        (claim, result): (KeyClaim, Bytes),
        room: Room,
        now: Time,
    ) -> Result<Option<Held>, Error> {
        let taking = self.take_key(claim, Some((self.enqueue_of(job.head.id), &result)), now).await;
        let deadline = match taking.map_err(nothing_was_added)? {
            KeyTaken::Held(held) => return Ok(Some(held)),
            KeyTaken::Ours(None) => return Ok(None),
            KeyTaken::Ours(Some(enqueue)) => enqueue.deadline,
        };
        let added = self.insert_job(job, room, Some(deadline)).await;
        if added.is_ok() {
            let part = self.parts.of_key(claim.key.name).index;
            self.journal.confirm_enqueue(part, claim.key, claim.ticket);
        }
        if !matches!(added, Err(Error::Unsure(_))) {
            // If this fails, the next call under the key comes to the same conclusion.
            let _ = self.conclude(claim.key, claim.ticket.0, added.is_ok()).await;
        }
        added.map(|()| None)
    }

    pub(super) fn enqueue_of(&self, job: JobId) -> Enqueue {
        Enqueue { job, deadline: self.health.lock().lease_clock.saturating_add(ENQUEUE_WITHIN) }
    }

    pub(super) async fn take_key(
        &self,
        claim: KeyClaim,
        enqueue: Option<(Enqueue, &[u8])>,
        now: Time,
    ) -> Result<KeyTaken, Error> {
        let (enqueue, result) = enqueue.unzip();
        let part = self.parts.of_key(claim.key.name);
        let ours = KeyRecord {
            ticket: claim.ticket.0,
            fingerprint: hex::encode(claim.fingerprint),
            scope: String::new(),
            withheld: None,
            expires: claim.expires.0,
            owner: enqueue.is_none().then(|| self.owner().into()),
            enqueue,
            version: 0,
        };
        let keys = keys_of(claim.key, claim.ticket);
        let (mut dead, mut at_work, mut looks) = (Vec::new(), vec![self.owner().to_owned()], 0);
        while looks < MAX_LOOKS + at_work.len().min(MAX_NAMESAKES) {
            looks += 1;
            let allowance = self.parts.allowance(part, Room::NewWork);
            let args = json!({
                "id": id(claim.key), "record": ours, "now": now.0, "dead": dead,
                "max_result": claim.max_result,
                "allowance": allowance, "former_scope": claim.rivals.former_scope.map(hex::encode),
                "rivals": {
                    "reach": claim.rivals.reach, "most": MAX_NAMESAKES, "at_work": at_work,
                    "mark": hex::encode(MARK),
                    "request": hex::encode(rivals::request_part(&claim.fingerprint)),
                },
            });
            let (at, reply): (_, Option<(String, Option<Bytes>)>) =
                part.write(script!("keys", "claim"), &keys, args, result.as_slice()).await?;
            let (record, kept) = reply.ok_or(Error::Failed("the claim was given up".into()))?;
            let record: KeyRecord = serde_json::from_str(&record).map_err(|_| Error::Damaged)?;
            if record.ticket == ours.ticket {
                let KeyClaim { key, ticket, fingerprint, expires, .. } = claim;
                let (version, enqueue) = (record.version, record.enqueue);
                let state =
                    result.map_or(KeyState::Pending, |it| KeyState::Kept(it.to_vec().into()));
                let held = Some(KeyImage { fingerprint, expires, state, enqueue });
                let record = Record::Key { key, ticket, held };
                self.journal.note_key(part.index, at, Image { version, record })?;
                return Ok(KeyTaken::Ours(enqueue));
            }
            let (scope, fingerprint) = (read_hash(&record.scope)?, read_hash(&record.fingerprint)?);
            let withheld = record.withheld.map(KeyState::Withheld);
            let settled = kept.map(KeyState::Kept).or(withheld).unwrap_or(KeyState::Unknown);
            let state = match (&record.owner, record.enqueue) {
                (Some(owner), _) => {
                    dead.extend(self.dead_among(vec![owner.clone()]).await?);
                    (!dead.contains(owner)).then_some(KeyState::Pending)
                }
                (None, Some(enqueue)) => match self.was_added(enqueue).await? {
                    None => Some(KeyState::Pending),
                    Some(added) => {
                        self.conclude(KeyId { scope, ..claim.key }, record.ticket, added).await?;
                        None
                    }
                },
                (None, None) => Some(settled),
            };
            match state.map(|state| Held { scope, fingerprint, state }) {
                Some(held) if claim.yields_to(&held) => return Ok(KeyTaken::Held(held)),
                Some(_) => at_work.extend(record.owner),
                None => {}
            }
        }
        let (scope, fingerprint) = (claim.key.scope, claim.fingerprint);
        Ok(KeyTaken::Held(Held { scope, fingerprint, state: KeyState::Pending }))
    }

    /// `None` while it still may be.
    async fn was_added(&self, enqueue: Enqueue) -> Result<Option<bool>, Error> {
        let args = json!({ "id": enqueue.job });
        let (is_there, clock): (bool, i64) = self
            .parts
            .jobs
            .run(script!("jobs", "was_added"), &[job_key(enqueue.job)], args, &[])
            .await?;
        Ok((is_there || clock > enqueue.deadline).then_some(is_there))
    }

    async fn conclude(&self, key: KeyId, ticket: i64, added: bool) -> Result<(), Error> {
        let args = json!({ "id": id(key), "ticket": ticket.to_string(), "added": added });
        self.parts
            .of_key(key.name)
            .run(script!("keys", "conclude"), &[hash_of(key.name)], args, &[])
            .await
    }

    pub(super) async fn settle_key(
        &self,
        key: KeyId,
        ticket: FencingToken,
        how: &Settlement,
    ) -> Result<(), Error> {
        let (expires, result, room) = match how {
            Settlement::Free => (None, None, Room::Outcome),
            Settlement::Unknown { expires } => (Some(expires.0), None, Room::Outcome),
            Settlement::Keep { result, expires, room } => {
                (Some(expires.0), Some(&result[..]), *room)
            }
        };
        let part = self.parts.of_key(key.name);
        let args = json!({
            "id": id(key), "ticket": ticket.0.to_string(), "expires": expires,
            "allowance": self.parts.allowance(part, room),
        });
        let (at, fingerprint): (_, Option<String>) = part
            .write(script!("keys", "settle"), &keys_of(key, ticket), args, result.as_slice())
            .await?;
        let fingerprint = fingerprint.as_deref().map(read_hash).transpose()?;
        self.journal.note_settlement(part.index, at, (key, ticket), how, fingerprint)
    }

    pub(super) async fn forget_keys(&self, name: Hash, scope: Option<Hash>) -> Result<u64, Error> {
        let keys = [hash_of(name)];
        let forget = |dead: Vec<String>| {
            let args =
                json!({ "name": hex::encode(name), "scope": scope.map(hex::encode), "dead": dead });
            let script = script!("keys", "forget");
            self.parts.of_key(name).run::<(u64, Vec<String>)>(script, &keys, args, &[])
        };
        let (freed, owners) = forget(Vec::new()).await?;
        let dead = self.dead_among(owners).await?;
        Ok(freed + if dead.is_empty() { 0 } else { forget(dead).await?.0 })
    }

    pub(super) async fn read_open_claim(
        &self,
        key: KeyId,
        now: Time,
    ) -> Result<Option<OpenClaim>, Error> {
        let (script, args) =
            (script!("keys", "open_claim"), json!({ "id": id(key), "now": now.0 }));
        let reply: Option<(i64, Option<String>, bool)> =
            self.parts.of_key(key.name).run(script, &[hash_of(key.name)], args, &[]).await?;
        let Some((ticket, owner, has_expired)) = reply else { return Ok(None) };
        let state = match owner {
            None => ClaimState::Unknown,
            Some(owner) if self.dead_among(vec![owner.clone()]).await?.is_empty() => {
                ClaimState::Pending
            }
            Some(_) => ClaimState::Orphaned,
        };
        let claim = OpenClaim { ticket: FencingToken(ticket), state };
        Ok(Some(claim).filter(|_| !has_expired || state == ClaimState::Pending))
    }

    /// True if there may be more.
    pub(super) async fn sweep_keys(
        &self,
        part: usize,
        limit: usize,
        now: Time,
    ) -> Result<bool, Error> {
        let sweep = |dead: Option<Vec<String>>| {
            let args = json!({ "now": now.0, "limit": limit, "dead": dead });
            let script = script!("keys", "sweep");
            self.parts.keys[part].run::<(bool, Vec<String>)>(script, &[], args, &[])
        };
        let (has_more, owners) = sweep(None).await?;
        if !owners.is_empty() {
            sweep(Some(self.dead_among(owners).await?)).await?;
        }
        Ok(has_more)
    }

    async fn dead_among(&self, mut owners: Vec<String>) -> Result<Vec<String>, Error> {
        owners.retain(|owner| owner != self.owner());
        if owners.is_empty() {
            return Ok(owners);
        }
        let args = json!({ "owners": owners });
        self.parts.jobs.run(script!("jobs", "dead_owners"), &[], args, &[]).await
    }
}

/// A key's arguments for `restore.lua`.
pub fn image(
    version: u64,
    key: KeyId,
    ticket: FencingToken,
    held: Option<&KeyImage>,
    owner: &str,
) -> ImageArgs {
    let record = held.map(|held| KeyRecord {
        ticket: ticket.0,
        fingerprint: hex::encode(held.fingerprint),
        scope: String::new(),
        withheld: None,
        expires: held.expires.0,
        owner: (held.state == KeyState::Pending).then(|| owner.into()),
        enqueue: held.enqueue,
        version,
    });
    let result = match held.map(|held| &held.state) {
        Some(KeyState::Kept(result)) => result.clone(),
        _ => Bytes::new(),
    };
    ImageArgs {
        keys: keys_of(key, ticket).into(),
        json: json!({ "id": id(key), "ticket": ticket.0.to_string(), "record": record }),
        blobs: vec![result],
    }
}

/// What a claim touches.
fn keys_of(key: KeyId, ticket: FencingToken) -> [KeyName; 2] {
    [hash_of(key.name), KeyName::new("void", ticket.0)]
}

fn hash_of(name: Hash) -> KeyName {
    KeyName::new("key", hex::encode(name))
}

fn read_hash(text: &str) -> Result<Hash, Error> {
    hex::FromHex::from_hex(text).map_err(|_| Error::Damaged)
}

fn id(key: KeyId) -> String {
    hex::encode(key.to_bytes())
}

/// A provisional key whose job never comes frees itself, so there is nothing to be unsure of.
fn nothing_was_added(error: Error) -> Error {
    match error {
        Error::Unsure(cause) => Error::Failed(cause),
        other => other,
    }
}
