//! The store that a fleet shares, in Redis or Valkey.

mod dial;
mod link;

pub use link::{Fault, Heard, Link, Script};
