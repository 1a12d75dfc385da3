//! Small parts that know nothing of calls or policies.

mod digest;
mod scopes;
pub mod words;

pub use digest::{Digest, Digester};
pub use scopes::{Forgettable, Scopes};
