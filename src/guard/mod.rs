//! The state machines that a call consults. None reads a clock or does I/O: time and
//! randomness are arguments, so every decision can be tested exactly.

mod backoff;
mod breaker;
mod budget;
mod buffer;
mod bulkhead;
mod fading;
mod lease;
mod limiter;
mod memory;
mod meter;
mod pacer;
mod pause;
mod scopes;
mod share;

pub use backoff::backoff;
pub use breaker::{Admit, Breaker, Change, Outcome, Position, Reason, Ticket};
pub use budget::Budget;
pub use buffer::{BufferLimits, BufferShare, Reserved};
pub use bulkhead::Bulkhead;
pub use lease::{Ask, Due, Grant, Lease, Terms};
pub use limiter::Limiter;
pub use memory::Memory;
pub use meter::{Allowance, Blocked, Cost, Meter};
pub use pacer::{Learned, Lesson, Pacer, Sent};
use pacer::{seconds, seconds_between};
pub use pause::Pause;
pub use scopes::{Forgettable, Scopes};
pub use share::{Census, Share};
