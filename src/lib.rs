//! seawall stands between an application and the APIs that it calls.
//!
//! `docs/architecture.md` follows one call through these modules.

pub mod admin;
pub mod classify;
pub mod cli;
pub mod demo;
pub mod durable;
pub mod fleet;
pub mod guard;
mod net;
pub mod policy;
pub mod proxy;
pub mod resend;
pub mod server;
pub mod store;
pub mod telemetry;
pub mod upstream;
mod util;
