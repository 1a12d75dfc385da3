//! The TCP stream that the server and the upstream client share.

mod stream;

pub use stream::{Stream, poll_read, runtime, send_held, unheld};
