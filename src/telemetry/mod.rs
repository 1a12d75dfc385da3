//! What the operator sees.

mod flood;
pub mod log;
mod metrics;

pub use metrics::{RouteMetrics, Scrape, UpstreamMetrics};
