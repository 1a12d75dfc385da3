//! The answer to `GET /api/status`, which the page and `seawall status` both show.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    guard::BreakerState,
    policy::{Class, UpstreamMode},
    proxy::Switch,
};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub started_at: Timestamp,
    pub draining: bool,
    pub policy: PolicyStatus,
    /// None while no store is in use.
    pub store_up: Option<bool>,
    /// The worst first.
    pub upstreams: Vec<UpstreamStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct PolicyStatus {
    pub reloaded_at: Option<Timestamp>,
    /// Why the files as they stand are refused.
    pub problems: Option<String>,
    pub needs_restart: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub name: String,
    pub provider: Option<String>,
    /// What to give its SDK.
    #[serde(default)]
    pub base_url: String,
    pub health: Health,
    /// What is wrong, in sentences.
    pub why: Vec<String>,
    /// What seawall is doing about it.
    pub doing: Vec<String>,
    /// What a change of the policy would gain.
    #[serde(default)]
    pub advice: Vec<String>,
    #[serde(flatten)]
    pub facts: Facts,
}

/// The worst first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Health {
    Failing,
    /// By the kill switch.
    Off,
    Degraded,
    Healthy,
    Idle,
}

#[derive(Serialize, Deserialize)]
pub struct Facts {
    #[serde(default)]
    pub mode: UpstreamMode,
    pub switch: Switch,
    /// The switch if it is set, and else the worst of the breakers.
    pub breaker: BreakerState,
    pub tripped: Shortlist<Tripped>,
    pub paused_scopes: u64,
    pub throttles: Shortlist<Throttle>,
    /// The calls that may await an answer at once, while it is overloaded.
    pub learned_concurrency: Option<u32>,
    pub traffic: Traffic,
    pub errors: Shortlist<TopError>,
    /// Since seawall started, the most first.
    #[serde(default)]
    pub tokens: Shortlist<ModelTokens>,
    pub in_flight: u64,
    pub waiting: u64,
    pub remembered: u64,
    pub queued: u64,
    pub dead_letters: u64,
    #[serde(default)]
    pub unknown_outcomes: u64,
    pub slow_after_ms: Option<u64>,
    /// The policy has `inject` on some route.
    pub injects_faults: bool,
}

/// The first few of a sorted list that may hold thousands, and its length.
#[derive(Default, Serialize, Deserialize)]
pub struct Shortlist<T> {
    pub total: u64,
    pub first: Vec<T>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ModelTokens {
    pub model: String,
    pub by_kind: BTreeMap<String, u64>,
}

/// A breaker that is not closed.
#[derive(Serialize, Deserialize)]
pub struct Tripped {
    /// Its route, host and `per` values, if it has any. This is callers' text.
    pub label: String,
    pub state: BreakerState,
    pub reason: String,
    pub probe_in_ms: u64,
}

/// A throttle scope that is paused, or kept to a learned limit.
#[derive(Serialize, Deserialize)]
pub struct Throttle {
    pub paused_for_ms: Option<u64>,
    pub requests_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub concurrency: Option<u32>,
}

/// The last minute or, if that was quiet, the minute up to the last call.
#[derive(Serialize, Deserialize)]
pub struct Traffic {
    pub minutes_ago: u64,
    pub calls: u64,
    /// By their class, or by dying in the queue.
    pub failed: u64,
    /// Queued calls that became dead letters.
    #[serde(default)]
    pub died: u64,
    pub by_class: IndexMap<Class, u64>,
    pub attempts: u64,
    pub failed_attempts: u64,
    pub cancelled: u64,
    #[serde(default)]
    pub hedges: u64,
    #[serde(default)]
    pub hedges_won: u64,
    pub shielded: BTreeMap<String, u64>,
    pub fallbacks: BTreeMap<String, u64>,
    pub retries_stopped: BTreeMap<String, u64>,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    /// From a send to its stream's first content.
    pub first_token_p50_ms: Option<f64>,
    pub first_token_p99_ms: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct TopError {
    pub route: String,
    pub class: Class,
    pub rule: String,
    /// Attempts in the last ten minutes.
    pub count: u64,
    /// Those within the minute that [`Traffic`] covers.
    pub fresh: u64,
    /// The provider's status, or else what the network said, when it last happened.
    pub status: Option<u16>,
    pub cause: Option<String>,
    /// Those that met it within a minute of then, the most often first. This is callers' text.
    #[serde(default)]
    pub models: Shortlist<String>,
}

impl<T> From<Vec<T>> for Shortlist<T> {
    fn from(mut all: Vec<T>) -> Self {
        const MAX_LISTED: usize = 10;
        let total = all.len() as u64;
        all.truncate(MAX_LISTED);
        Self { total, first: all }
    }
}

impl Traffic {
    pub fn failed_share(&self) -> f64 {
        self.share(self.failed)
    }

    pub fn share(&self, calls: u64) -> f64 {
        calls as f64 / self.calls.max(1) as f64
    }
}
