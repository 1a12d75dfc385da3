//! Fingerprints of credentials and requests. They are stored and shared between replicas, so
//! the key and the encoding must never change.

use std::hash::Hasher;

use serde::{Deserialize, Serialize};
use siphasher::sip128::{Hasher128, SipHasher13};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Digest(pub u128);

impl Digest {
    /// For this process only: what `Hash` writes may differ between builds.
    pub fn of_hash(value: &impl std::hash::Hash) -> Self {
        let mut digester = Digester::new();
        value.hash(&mut digester.0);
        digester.finish()
    }

    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut digester = Digester::new();
        parts.into_iter().for_each(|part| digester.part(part));
        digester.finish()
    }

    pub fn and(self, part: &[u8]) -> Self {
        Self::of([&self.0.to_le_bytes(), part])
    }

    /// Joins two digests without hashing again.
    pub fn mix(self, other: Self) -> Self {
        Self(self.0.rotate_left(1) ^ other.0)
    }
}

pub struct Digester(SipHasher13);

impl Digester {
    pub fn new() -> Self {
        Self(SipHasher13::new_with_key(b"seawall digest 1"))
    }

    pub fn part(&mut self, part: &[u8]) {
        self.0.write(&(part.len() as u64).to_le_bytes());
        self.0.write(part);
    }

    /// A part tagged with its selector's index, so that a selector that finds nothing need add no
    /// part.
    pub fn numbered_part(&mut self, number: usize, part: &[u8]) {
        self.0.write(&(number as u64).to_le_bytes());
        self.part(part);
    }

    pub fn finish(&self) -> Digest {
        Digest(self.0.finish128().as_u128())
    }
}
