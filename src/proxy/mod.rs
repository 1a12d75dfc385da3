//! What happens to a call, from its arrival to its answer. Start at [`pipeline`].

mod address;
mod admission;
mod attempt;
mod body;
pub mod browser;
mod call;
mod error;
mod fallback;
pub mod headers;
pub mod intake;
mod live;
mod outcome;
mod peers;
pub mod pipeline;
pub mod remembered;
pub mod repeats;
mod replay_body;
pub mod report;
pub mod response;
mod streaming_body;
mod tunnel;
mod upload;
mod upstream_state;
mod work;

pub use address::Port;
pub use admission::{Gate, Priority, ScopedBreaker, Switch};
pub use body::{Body, Piece};
pub use call::{Call, SendHook};
pub use error::{Code, ProxyError};
pub use live::{LiveRoute, LiveUpstream, Proxy, Snapshot};
pub use outcome::{FailedAttempt, Outcome, Source, Stop};
pub use peers::{Peers, SharedLimit};
pub use replay_body::ReplayBody;
pub use response::OwnLocation;
pub use upstream_state::UpstreamState;
pub use work::{Work, Workload};
