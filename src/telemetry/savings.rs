//! Counts what seawall has saved and, for observed calls, what it would have done.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use strum::{EnumCount, IntoStaticStr, VariantArray};

use super::Scrape;

/// What a call's success is owed to.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    EnumCount,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Rescue {
    Retry,
    /// For a throttle: its own, or those that had paused or paced its scope.
    Wait,
    Hedge,
    /// To a spare, or to another member of a pool.
    Failover,
    Settling,
}

/// The first thing that enforcing would have done to an observed call.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    EnumCount,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Would {
    Retry,
    AnswerFromMemory,
    StopDuplicate,
    /// A write that may have happened, and is not safe to send again.
    ReportUnknown,
    Wait,
    FailFast,
    Refuse,
    TimeOut,
    Pass,
}

/// Calls, and those of them that the provider served.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    pub calls: u64,
    pub succeeded: u64,
}

#[derive(Default)]
pub struct SavingsMetrics {
    rescued: [AtomicU64; Rescue::COUNT],
    observed: [ByResult; Would::COUNT],
    client_retries: ByResult,
}

/// The failed, then the succeeded.
#[derive(Default)]
struct ByResult([AtomicU64; 2]);

impl SavingsMetrics {
    pub fn count_rescued(&self, by: Rescue) {
        self.rescued[by as usize].fetch_add(1, Relaxed);
    }

    pub fn count_observed(&self, would: Would, has_succeeded: bool) {
        self.observed[would as usize].count(has_succeeded);
    }

    pub fn count_client_retry(&self, has_succeeded: bool) {
        self.client_retries.count(has_succeeded);
    }

    pub fn rescued(&self) -> impl Iterator<Item = (Rescue, u64)> {
        Rescue::VARIANTS.iter().copied().zip(self.rescued.iter().map(|it| it.load(Relaxed)))
    }

    pub fn observed(&self) -> impl Iterator<Item = (Would, Tally)> {
        Would::VARIANTS.iter().copied().zip(self.observed.iter().map(ByResult::tally))
    }

    pub fn client_retries(&self) -> Tally {
        self.client_retries.tally()
    }

    /// An upstream that has never been observed has no series for that.
    pub fn add_to(&self, scrape: &mut Scrape, upstream: &str, is_observed: bool) {
        let upstream = ("upstream", upstream);
        for (by, count) in self.rescued() {
            let help =
                "Calls that ended well thanks to a retry, wait, hedge, failover or settling.";
            scrape.counter("seawall_rescued_total", help, &[upstream, ("by", by.into())], count);
        }
        for (would, tally) in self.observed().filter(|(_, it)| is_observed || it.calls > 0) {
            let help = "Observed calls, by what enforcing would have done and how they ended.";
            let failed = tally.calls - tally.succeeded;
            for (result, count) in [("failure", failed), ("success", tally.succeeded)] {
                let labels = [upstream, ("would", would.into()), ("result", result)];
                scrape.counter("seawall_observed_total", help, &labels, count);
            }
        }
    }
}

impl ByResult {
    fn count(&self, has_succeeded: bool) {
        self.0[usize::from(has_succeeded)].fetch_add(1, Relaxed);
    }

    fn tally(&self) -> Tally {
        let [failed, succeeded] = self.0.each_ref().map(|it| it.load(Relaxed));
        Tally { calls: failed + succeeded, succeeded }
    }
}
