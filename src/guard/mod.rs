//! The state machines that a call consults. None reads a clock or does I/O: time and
//! randomness are arguments, so every decision can be tested exactly.

mod meter;
mod pacer;

pub use meter::{Allowance, Blocked, Cost, Meter};
pub use pacer::{Learned, Pacer, Sent};
