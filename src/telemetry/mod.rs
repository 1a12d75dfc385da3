//! What the operator sees.

mod burst_filter;
mod exporters;
pub mod log;
mod metrics;
pub mod panics;
mod quantiles;
pub mod recent;
mod savings;
pub mod sentry;
mod tokens;
pub mod trace;
pub mod unrouted;

pub use exporters::Exporters;
pub use metrics::{
    Counter, CounterSnapshot, ErrorKind, RouteMetrics, SWITCHED_OFF, Scrape, UpstreamMetrics,
};
pub use quantiles::quantile_ms;
pub use savings::{Rescue, SavingsMetrics, Tally, Would};
pub use tokens::{TokenLabels, TokenMetrics, TokenSeries};
