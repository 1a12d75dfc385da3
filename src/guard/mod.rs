//! The state machines that a call consults. None reads a clock or does I/O: time and
//! randomness are arguments, so every decision can be tested exactly.

mod backoff;
mod breaker;
mod budget;
mod buffer;
mod bulkhead;
mod limiter;
mod memory;
mod meter;
mod pacer;
mod pause;
mod scopes;

pub use backoff::backoff;
pub use breaker::{Admit, Breaker, Change, Outcome, Position, Reason, Ticket};
pub use budget::Budget;
pub use buffer::{BufferLimits, BufferShare, Reserved};
pub use bulkhead::Bulkhead;
pub use limiter::Limiter;
pub use memory::Memory;
pub use meter::{Allowance, Blocked, Cost, Meter};
pub use pacer::{Learned, Pacer, Sent};
pub use pause::Pause;
pub use scopes::{Forgettable, Scopes};
