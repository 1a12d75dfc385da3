//! Sockets and wake-ups, made cheap for both sides of the proxy.

mod self_wake;
mod stream;

pub use self_wake::SelfWake;
pub use stream::{Stream, runtime, send_held, unheld};
