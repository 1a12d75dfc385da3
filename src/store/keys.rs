//! Idempotency keys: claimed before a send, settled after it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    ClaimState, Error, FencingToken, Hash, Kept, KeyId, MAX_SEALING, OpenClaim, Store,
    StoredResponse, Time,
    backend::{Held, KeyClaim, KeyState, Room, Settlement},
    record::Record,
    rivals::{Reach, Rivals, has_parts, request_part},
    with_timeout,
};

/// Such a body takes about as much room as the rest of its record, so a full store keeps it too.
const TINY_BODY: usize = 512;
/// An answer of up to this size does not wait for its turn to be sealed.
const SMALL_ANSWER: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub id: KeyId,
    /// Of all that a repeat must have in common with the first call: see [`super::fingerprint`].
    pub fingerprint: Hash,
    /// Counted from the end of the call.
    pub ttl: Duration,
    #[serde(default)]
    pub reach: Reach,
    /// Absent from a key that release 0.1.0 stored with a job.
    #[serde(default)]
    pub former: Option<FormerKey>,
}

/// What release 0.1.0 would have recorded for the same call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormerKey {
    pub scope: Hash,
    pub fingerprint: Hash,
    /// False if the call has doubtful headers that such a record says nothing of.
    pub is_proof: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Claimed {
    Ours,
    /// The key was used for another request.
    Conflict,
    /// The first call is still under way.
    Pending,
    Unknown,
    Kept(Kept),
    /// What is kept takes this many bytes, which is more than was allowed for.
    Withheld(u32),
    /// The key was used for this request, by a caller that may or may not be this one.
    InDoubt {
        is_unknown: bool,
    },
}

#[derive(Clone, Debug)]
pub enum KeyOutcome {
    DidNotHappen,
    Unknown,
    Happened(StoredResponse),
}

impl KeyOutcome {
    pub fn of_failure(is_unknown: bool) -> Self {
        if is_unknown { Self::Unknown } else { Self::DidNotHappen }
    }
}

impl Key {
    pub(super) fn claim(&self, ticket: FencingToken, now: Time) -> KeyClaim {
        KeyClaim {
            key: self.id,
            fingerprint: self.fingerprint,
            ticket,
            expires: now.plus(self.ttl),
            rivals: Rivals { former_scope: self.former_scope(), reach: self.reach },
            max_result: u32::MAX,
        }
    }

    fn former_scope(&self) -> Option<Hash> {
        self.former.map(|former| former.scope).filter(|scope| *scope != self.id.scope)
    }

    fn is_same_call(&self, held: &Held) -> bool {
        let is = |scope, fingerprint| (held.scope, held.fingerprint) == (scope, fingerprint);
        is(self.id.scope, self.fingerprint)
            || self.former.is_some_and(|it| it.is_proof && is(it.scope, it.fingerprint))
    }

    fn may_be_same_request(&self, held: &Held) -> bool {
        match self.former.filter(|_| !has_parts(&held.fingerprint)) {
            // Such a fingerprint can be compared only under the credential that went into it.
            Some(former) => held.scope != former.scope || held.fingerprint == former.fingerprint,
            None => request_part(&held.fingerprint) == request_part(&self.fingerprint),
        }
    }
}

impl Store {
    /// The [`KeyId::name`] of an `Idempotency-Key`.
    pub fn key_name(&self, upstream: &str, key: &[u8]) -> Hash {
        self.hash([b"key".as_slice(), upstream.as_bytes(), key])
    }

    /// After [`Error::Unsure`] the key may be ours, and must be settled like any other.
    pub async fn claim(
        &self,
        key: &Key,
        ticket: FencingToken,
        max_result: u32,
        now: Time,
    ) -> Result<Claimed, Error> {
        let claim = KeyClaim { max_result, ..key.claim(ticket, now) };
        let held = with_timeout(self.backend.claim(claim, now)).await;
        self.judge(Some(key), held)
    }

    pub async fn settle(
        &self,
        key: &Key,
        ticket: FencingToken,
        outcome: &KeyOutcome,
        now: Time,
    ) -> Result<(), Error> {
        let expires = now.plus(key.ttl);
        let settle = |how| with_timeout(self.backend.settle(key.id, ticket, how));
        let keep = |answer, room| {
            let result = Kept::Answer(answer).seal(&self.secret, &key.id.to_bytes())?;
            Ok::<_, Error>(Settlement::Keep { result, expires, room })
        };
        // Sealing copies the answer, which is of no use until the backend can take it.
        let _turn = match outcome {
            KeyOutcome::Happened(answer) if answer.body.len() > SMALL_ANSWER => {
                let bytes = answer.body.len().min(MAX_SEALING) as u32;
                with_timeout(async { Ok(self.sealing.acquire_many(bytes).await.ok()) }).await?
            }
            _ => None,
        };
        match outcome {
            KeyOutcome::DidNotHappen => settle(Settlement::Free).await,
            KeyOutcome::Unknown => settle(Settlement::Unknown { expires }).await,
            KeyOutcome::Happened(answer) => match settle(keep(answer.clone(), Room::Answer)?).await
            {
                Err(Error::Full) => {
                    let mut least = answer.clone();
                    if least.body.len() > TINY_BODY {
                        least.drop_body();
                    }
                    settle(keep(least, Room::Outcome)?).await
                }
                settled => settled,
            },
        }
    }

    pub async fn open_claim(&self, key: &Key, now: Time) -> Result<Option<OpenClaim>, Error> {
        with_timeout(self.backend.open_claim(key.id, now)).await
    }

    /// Gives a key whose outcome is unknown an answer after all. Any other key stays as it is.
    pub async fn confirm(&self, key: &Key, answer: StoredResponse, now: Time) -> Result<(), Error> {
        match self.open_claim(key, now).await? {
            None => Ok(()),
            Some(OpenClaim { state: ClaimState::Pending, .. }) => {
                Err(Error::Failed("a call under this key is under way".into()))
            }
            Some(OpenClaim { ticket, .. }) => {
                self.settle(key, ticket, &KeyOutcome::Happened(answer), now).await
            }
        }
    }

    /// Frees an `Idempotency-Key` whose outcome is unknown, whichever credential used it, so that
    /// the next repeat is sent. Keys with a result or a call under way stay. Returns how many.
    pub async fn forget(&self, upstream: &str, key: &str) -> Result<u64, Error> {
        with_timeout(self.backend.forget(self.key_name(upstream, key.as_bytes()), None)).await
    }

    /// As [`Store::forget`], for one caller's key.
    pub async fn forget_key(&self, key: &Key) -> Result<(), Error> {
        for scope in [key.id.scope].into_iter().chain(key.former_scope()) {
            with_timeout(self.backend.forget(key.id.name, Some(scope))).await?;
        }
        Ok(())
    }

    /// Reads the backend's answer to an offer of new work.
    pub(super) fn judge(
        &self,
        key: Option<&Key>,
        held: Result<Option<Held>, Error>,
    ) -> Result<Claimed, Error> {
        let held = held.inspect_err(|error| self.note_health(Some(error)))?;
        let Some((held, key)) = held.zip(key) else {
            self.note_health(None);
            return Ok(Claimed::Ours);
        };
        let is_same_call = key.is_same_call(&held);
        Ok(match held.state {
            _ if !is_same_call && !key.may_be_same_request(&held) => Claimed::Conflict,
            KeyState::Pending => Claimed::Pending,
            state if !is_same_call => Claimed::InDoubt { is_unknown: state == KeyState::Unknown },
            KeyState::Unknown => Claimed::Unknown,
            KeyState::Withheld(size) => Claimed::Withheld(size),
            KeyState::Kept(sealed) => {
                let id = KeyId { scope: held.scope, ..key.id };
                Claimed::Kept(Kept::open(&self.secret, &id.to_bytes(), sealed)?)
            }
        })
    }
}
