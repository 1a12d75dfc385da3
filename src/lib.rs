//! seawall stands between an application and the APIs that it calls.
//!
//! `docs/architecture.md` follows one call through these modules. The product is the binary: what
//! is public here is for it, the tests and the benchmarks, and may change in any release.

mod admin;
mod classify;
pub mod cli;
pub mod demo;
mod durable;
mod fleet;
mod guard;
mod net;
mod policy;
mod proxy;
mod resend;
mod server;
mod store;
mod telemetry;
#[cfg(test)]
mod tests;
mod upstream;
mod util;

/// What it takes to run the proxy inside a test, on paused time and with pipes for sockets.
pub mod in_process {
    pub use crate::{
        durable::Durable,
        policy::{Policy, Target, parse as parse_policy},
        proxy::{Commons, Port, Proxy, UpstreamState},
        server::ProxyService,
        store::{LazyStore, Time},
        upstream::{BoxError, Dial, Dialed, Protocols},
    };
}
