//! Socket and wake-up optimisations that the server and the upstream client share.

mod self_wake;
mod stream;

pub use self_wake::SelfWake;
pub use stream::{Stream, runtime, send_held, unheld};
