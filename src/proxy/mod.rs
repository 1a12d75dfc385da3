//! What happens to a call, from its arrival to its answer. Start at [`pipeline`].

mod address;
mod admission;
mod answer;
mod attempt;
mod body;
pub mod browser;
mod call;
mod cors;
mod fallback;
mod flow;
mod headers;
mod intake;
mod keyed;
mod live;
mod outcome;
mod payload;
pub mod peers;
pub mod pipeline;
mod refusal;
mod remembered;
mod report;
mod tunnel;
mod upstream_state;
mod work;

pub use address::Port;
pub use admission::{Priority, ScopedBreaker, Switch};
pub use answer::refusal_response;
pub use body::Body;
pub use call::Call;
pub use intake::Arrival;
pub use live::{LiveRoute, LiveUpstream, Proxy, Snapshot};
pub use outcome::{FailedAttempt, Outcome, Source, Stop};
pub use payload::Payload;
pub use refusal::{Code, Refusal};
pub use upstream_state::UpstreamState;
pub use work::{Work, Workload};
