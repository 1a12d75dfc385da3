//! What the operator sees.

mod delivery;
mod exporters;
mod flood;
pub mod log;
mod metrics;
pub mod panics;
pub mod recent;
pub mod sentry;
pub mod trace;

pub use exporters::Exporters;
pub use metrics::{DURATION_BUCKETS, RouteMetrics, Scrape, UpstreamMetrics};
