//! The answer to `GET /api/report`, which the page and `seawall report` both show.

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    policy::{Unit, UpstreamMode},
    telemetry::{Rescue, Tally, Would},
};

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub started_at: Timestamp,
    pub taken_at: Timestamp,
    /// In the policy's order.
    pub upstreams: Vec<UpstreamReport>,
}

#[derive(Serialize, Deserialize)]
pub struct UpstreamReport {
    pub name: String,
    /// Not `Mixed` if it has had calls, and all were enforced.
    pub mode: UpstreamMode,
    #[serde(flatten)]
    pub figures: Figures,
    /// The figures that are above zero, in sentences.
    pub sections: Vec<Section>,
    pub suggestions: Vec<Suggestion>,
}

#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub calls: u64,
    /// To enforced calls.
    pub did: Did,
    /// To observed calls, each of which is counted once.
    pub would: IndexMap<Would, Tally>,
    /// Calls that were identical to one that had just failed.
    pub client_retries: Tally,
    pub limits: Vec<Limit>,
}

#[derive(Serialize, Deserialize)]
pub struct Did {
    pub rescued: IndexMap<Rescue, u64>,
    /// Answered with a refusal that was remembered.
    pub hopeless_spared: u64,
    /// Refused by a breaker.
    pub kept_from_failing: u64,
    pub duplicates_stopped: u64,
    /// Writes that failed and may have happened, less those that settling then found.
    pub not_resent: u64,
    /// Failures that got a stale or a default answer.
    pub stand_ins: u64,
    /// For want of room under a limit.
    pub refused: u64,
}

/// What the provider's throttles on one route have shown.
#[derive(Serialize, Deserialize)]
pub struct Limit {
    pub route: String,
    pub throttles: u64,
    /// While it was throttling, if that went on for long enough to tell.
    pub accepted_per_second: Option<f64>,
    pub stated: Vec<StatedLimit>,
}

/// From the provider's headers, which name no period.
#[derive(Serialize, Deserialize)]
pub struct StatedLimit {
    pub limit: u64,
    pub unit: Unit,
}

#[derive(Serialize, Deserialize)]
pub struct Section {
    pub title: String,
    pub sentences: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Suggestion {
    /// The route that the line belongs on. With none, it belongs on the upstream.
    pub route: Option<String>,
    /// One line of YAML.
    pub line: String,
    pub why: String,
}
