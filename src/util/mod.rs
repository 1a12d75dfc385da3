//! Small parts that know nothing of calls or policies.

pub mod cgroup;
mod digest;
pub mod file;
mod key_match;
pub mod memory;
mod scopes;
mod secret;
mod wait_line;
pub mod words;

pub use digest::{Digest, Digester};
pub use key_match::KeyMatch;
pub use scopes::{Forgettable, Scopes};
pub use secret::{SECRET_WORDS, sounds_secret};
pub use wait_line::{Ticket, WaitLine};
