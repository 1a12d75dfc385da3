//! Where a provider reports the tokens that a call used, and how they are labelled.

use super::selector::{Selector, Step};

/// The paths to one count within a report. The first that is there gives it.
pub type CountPaths = Vec<Vec<Step>>;

#[derive(Clone, Debug)]
pub struct UsagePolicy {
    /// With none, the route's calls spend no tokens.
    pub reports: Vec<ReportKey>,
    pub input: CountPaths,
    pub output: CountPaths,
    pub cache_read: CountPaths,
    pub cache_write: CountPaths,
    pub reasoning: CountPaths,
    pub total: CountPaths,
    pub cache_in_input: bool,
    pub reasoning_in_output: bool,
    pub estimate: bool,
    pub text_keys: Vec<String>,
    pub model_from: Vec<Selector>,
    /// Further labels, by name.
    pub by: Vec<(String, Selector)>,
}

/// The key of a report. The keys above it are not kept, since the end of an answer does not show them.
#[derive(Clone, Debug)]
pub struct ReportKey {
    pub name: String,
    /// 1 at the top level.
    pub depth: usize,
}
