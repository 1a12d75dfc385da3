//! The state machines that a call consults. None reads a clock or does I/O: time and
//! randomness are arguments, so every decision can be tested exactly.

mod backoff;
mod balance;
mod blame;
mod breaker;
mod budget;
mod buffer;
mod bulkhead;
mod critical_errors;
mod failed_requests;
mod hedge;
mod limiter;
mod meter;
mod negative_cache;
mod overload;
mod pacer;
mod pause;
mod repeat_holds;
mod slow_reads;
mod throttled_rate;
mod twins;

pub use backoff::backoff;
pub use balance::{Lot, MemberRecord, preference};
pub use blame::{Footprint, Trait, Traits};
use blame::{MAX_PRESUMED_SHARE, MIN_RUN, chance_of_run, z_score};
pub use breaker::{Admit, Breaker, BreakerOutcome, BreakerState, BreakerTicket, Transition};
pub use budget::Budget;
pub use buffer::{BufferLimits, BufferShare, Reserved};
pub use bulkhead::Bulkhead;
pub use critical_errors::CriticalErrors;
pub use failed_requests::{FailedRequests, FinalFailure, RequestKey};
pub use hedge::{HedgeBudget, LatencyHistogram, LatencyTail, MIN_HEDGE_DELAY};
pub use limiter::Limiter;
pub use meter::{Allowance, Blocked, Cost, Meter};
pub use negative_cache::{NegativeCache, RefusalRun};
pub use overload::{AdaptiveLimit, Flight, FlightEnd, Slowdowns, Triage};
pub use pacer::{Learned, Pacer, PacerKey, Sent, Sharing, Throttle, seconds, seconds_between};
pub use pause::PauseMeter;
pub use repeat_holds::{RepeatHold, RepeatHolds};
pub use slow_reads::SlowReads;
pub use throttled_rate::ThrottledRate;
pub use twins::{ContentWrite, MAX_COMMIT_DELAY, TwinReport, Twins};
