//! What the operator sees.

mod burst_filter;
mod exporters;
pub mod log;
mod metrics;
pub mod panics;
pub mod recent;
pub mod sentry;
mod tokens;
pub mod trace;
pub mod unrouted;

pub use exporters::Exporters;
pub use metrics::{
    Counter, CounterSnapshot, DURATION_BUCKETS, ErrorKind, RouteMetrics, Scrape, UpstreamMetrics,
};
pub use tokens::{TokenMetrics, TokenSeries};
