//! Small parts that know nothing of calls or policies.

mod digest;
mod key_match;
pub mod memory;
mod scopes;
mod secret;
pub mod words;

pub use digest::{Digest, Digester};
pub use key_match::KeyMatch;
pub use scopes::{Forgettable, Scopes};
pub use secret::{SECRET_WORDS, sounds_secret};
