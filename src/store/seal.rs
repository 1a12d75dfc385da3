//! Encryption and keyed hashes.
//!
//! A sealed record is `salt (24 bytes) ‖ ChaCha20-Poly1305 ciphertext ‖ tag`. The salt derives a
//! key for that record alone, so no count of writes wears the master key out, as random nonces
//! under one key would. The record's place is authenticated: it cannot be moved to another.

use aws_lc_rs::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey},
    hmac,
    rand::{SecureRandom, SystemRandom},
};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Error, Hash, OpenError};

pub const KEY_VARIABLE: &str = "SEAWALL_STORE_KEY";

/// Raised whenever an older seawall would misread what this one writes.
const FORMAT: u32 = 1;
const SALT: usize = 24;

#[derive(Clone)]
pub struct MasterKey {
    sealing: hmac::Key,
    hashing: hmac::Key,
}

impl MasterKey {
    /// `source` names where the text came from, for the error.
    pub fn parse(text: &str, source: &str) -> Result<Self, OpenError> {
        let bytes: [u8; 32] =
            hex::FromHex::from_hex(text.trim()).map_err(|_| OpenError::BadKey(source.into()))?;
        let master = hmac::Key::new(hmac::HMAC_SHA256, &bytes);
        let derive = |purpose: &str| {
            hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&master, purpose.as_bytes()).as_ref())
        };
        Ok(Self { sealing: derive("seawall seal"), hashing: derive("seawall hash") })
    }

    pub fn from_environment() -> Result<Option<Self>, OpenError> {
        let text = std::env::var_os(KEY_VARIABLE);
        text.map(|text| Self::parse(&text.to_string_lossy(), KEY_VARIABLE)).transpose()
    }

    pub fn stamp(&self) -> Stamp {
        Stamp { format: FORMAT, key_check: hex::encode(self.hash([b"key check".as_slice()])) }
    }

    pub(crate) fn hash<'a>(&self, parts: impl IntoIterator<Item = &'a [u8]>) -> Hash {
        let mut context = hmac::Context::with_key(&self.hashing);
        for part in parts {
            context.update(&(part.len() as u64).to_le_bytes());
            context.update(part);
        }
        let mut hash = Hash::default();
        hash.copy_from_slice(&context.sign().as_ref()[..size_of::<Hash>()]);
        hash
    }

    /// Seals what `write` appends to the buffer that it is given.
    pub(crate) fn seal(
        &self,
        place: &[u8],
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), Error>,
    ) -> Result<Bytes, Error> {
        let mut sealed = Vec::with_capacity(1024);
        sealed.extend(random::<SALT>());
        write(&mut sealed)?;
        let (salt, text) = sealed.split_at_mut(SALT);
        let (key, nonce) = self.record_key(salt)?;
        let tag = key.seal_in_place_separate_tag(nonce, Aad::from(place), text);
        sealed.extend(tag.map_err(|_| Error::Damaged)?.as_ref());
        Ok(sealed.into())
    }

    pub(crate) fn open(&self, place: &[u8], sealed: Bytes) -> Result<Bytes, Error> {
        let mut sealed = Vec::from(sealed);
        let (salt, text) = sealed.split_at_mut_checked(SALT).ok_or(Error::Damaged)?;
        let (key, nonce) = self.record_key(salt)?;
        let opened = key.open_in_place(nonce, Aad::from(place), text);
        let length = opened.map_err(|_| Error::Damaged)?.len();
        Ok(Bytes::from(sealed).slice(SALT..SALT + length))
    }

    fn record_key(&self, salt: &[u8]) -> Result<(LessSafeKey, Nonce), Error> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, hmac::sign(&self.sealing, salt).as_ref());
        let key = LessSafeKey::new(key.map_err(|_| Error::Damaged)?);
        // Each key seals one record, so a fixed nonce is still used only once.
        Ok((key, Nonce::assume_unique_for_key([0; 12])))
    }
}

/// What a backend writes when it creates a store, and checks before it touches one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub format: u32,
    #[serde(default)]
    pub key_check: String,
}

impl Stamp {
    /// Whether this seawall, with this key, can use the store that bears the stamp.
    pub fn admits(&self, key: Option<&MasterKey>, place: &str) -> Result<(), OpenError> {
        let place = place.to_owned();
        match key {
            _ if self.format > FORMAT => {
                Err(OpenError::NewerFormat { place, found: self.format, known: FORMAT })
            }
            None => Err(OpenError::NoKey(place)),
            Some(key) if key.stamp().key_check != self.key_check => Err(OpenError::WrongKey(place)),
            Some(_) => Ok(()),
        }
    }
}

#[expect(
    clippy::expect_used,
    reason = "nothing can be kept secret without the system's randomness"
)]
pub(super) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}
