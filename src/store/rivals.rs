//! When a key's record in one scope stands in the way of a claim in another.
//!
//! A renewed token moves a repeat to a new scope. It is then known by its key's name and by the
//! part of its fingerprint that does not depend on the caller.

use serde::{Deserialize, Serialize};

use super::{
    Hash,
    backend::{Held, KeyClaim, KeyState},
};

/// The records of one name that a claim need look at. A key with more users than this is one that
/// callers choose by chance.
pub const MAX_NAMESAKES: usize = 128;

/// Begins every fingerprint but those of release 0.1.0, which are one hash of everything.
pub const MARK: [u8; 2] = [0x5e, 0xa1];
/// The mark and the request's hash. The caller's hash follows.
const REQUEST_END: usize = 8;

/// The records in other scopes that hold a key as its own record would.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rivals {
    /// Any record in this scope, where release 0.1.0 would have put the key.
    pub former_scope: Option<Hash>,
    pub reach: Reach,
}

/// Which records of what may be the same request count, whatever their scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    #[default]
    None,
    Unknown,
    All,
}

pub fn fingerprint(request: Hash, caller: Hash) -> Hash {
    let mut fingerprint = caller;
    fingerprint[..REQUEST_END].copy_from_slice(&request[..REQUEST_END]);
    fingerprint[..MARK.len()].copy_from_slice(&MARK);
    fingerprint
}

pub(super) fn has_parts(fingerprint: &Hash) -> bool {
    fingerprint.starts_with(&MARK)
}

pub(super) fn request_part(fingerprint: &Hash) -> &[u8] {
    &fingerprint[..REQUEST_END]
}

impl KeyClaim {
    /// Whether a record of the same name, which has not expired, keeps this claim from its key.
    pub fn yields_to(&self, held: &Held) -> bool {
        let may_be_same_request = !has_parts(&held.fingerprint)
            || request_part(&held.fingerprint) == request_part(&self.fingerprint);
        match self.rivals.reach {
            _ if held.scope == self.key.scope => true,
            _ if Some(held.scope) == self.rivals.former_scope => true,
            Reach::None => false,
            Reach::Unknown => may_be_same_request && held.state == KeyState::Unknown,
            Reach::All => may_be_same_request,
        }
    }
}
