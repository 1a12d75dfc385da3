//! seawall stands between an application and the APIs that it calls.
//!
//! `docs/architecture.md` follows one call through these modules.

pub mod classify;
pub mod cli;
pub mod guard;
pub mod policy;
pub mod store;
