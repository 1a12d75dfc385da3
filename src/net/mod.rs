//! The TCP stream that the server and the upstream client share.

mod stream;

pub use stream::{Stream, runtime, send_held, unheld};
