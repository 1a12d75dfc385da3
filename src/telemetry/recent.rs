//! The last calls that met a failure, for looking up by correlation id.
//!
//! They hold nothing of a request that the log does not. Memory is bounded for the whole process. Eviction is
//! from the largest group, so a flood of one kind of failure pushes out no other kind.

use std::{
    borrow::Cow,
    collections::VecDeque,
    sync::{Arc, LazyLock},
};

use foldhash::HashMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

use crate::policy::Class;

const MAX_KEPT: usize = 10_000;
/// Evicting several at once amortises the search for the largest group.
const DROPPED_AT_ONCE: usize = 16;

pub static RECENT: LazyLock<RecentFailures> = LazyLock::new(RecentFailures::default);

#[derive(Debug, Default, Serialize)]
pub struct Failure {
    pub at: Timestamp,
    pub correlation_id: String,
    pub upstream: Arc<str>,
    pub route: Arc<str>,
    /// `success` if a retry or a failover succeeded, and none if the caller left first.
    pub class: Option<Class>,
    pub status: Option<u16>,
    pub rule: Option<Arc<str>>,
    /// seawall's own error.
    pub code: Option<&'static str>,
    /// What the caller was told, if the call had no upstream. `upstream` and `route` are then empty.
    pub unrouted: Option<Cow<'static, str>>,
    pub source: Option<&'static str>,
    pub stopped: Option<&'static str>,
    pub outcome_unknown: bool,
    pub duration_ms: Option<u64>,
    pub attempts: u32,
    pub failed_attempts: Vec<AttemptFailure>,
}

#[derive(Debug, Serialize)]
pub struct AttemptFailure {
    pub at: Timestamp,
    pub class: Class,
    pub status: Option<u16>,
    pub rule: Cow<'static, str>,
    /// What the network or TLS said.
    pub cause: Option<String>,
    /// The provider's own id, which its support asks for.
    pub request_id: Option<String>,
}

#[derive(Default)]
pub struct RecentFailures(Mutex<FailureBuffers>);

#[derive(Default)]
struct FailureBuffers {
    groups: HashMap<FailureGroup, VecDeque<Arc<Failure>>>,
    kept: usize,
}

#[derive(PartialEq, Eq, Hash)]
struct FailureGroup {
    upstream: Arc<str>,
    class: Option<Class>,
    was_sent: bool,
}

impl RecentFailures {
    pub fn add(&self, failure: Failure) {
        let (upstream, class) = (Arc::clone(&failure.upstream), failure.class);
        let group = FailureGroup { upstream, class, was_sent: failure.attempts > 0 };
        let failure = Arc::new(failure);
        let FailureBuffers { groups, kept } = &mut *self.0.lock();
        if *kept >= MAX_KEPT
            && let Some(longest) = groups.values_mut().max_by_key(|group| group.len())
        {
            *kept -= longest.drain(..DROPPED_AT_ONCE.min(longest.len().div_ceil(2))).count();
            longest.shrink_to(2 * longest.len());
        }
        groups.entry(group).or_default().push_back(failure);
        *kept += 1;
    }

    pub fn newest_first(&self) -> Vec<Arc<Failure>> {
        let mut all = Vec::from_iter(self.0.lock().groups.values().flatten().cloned());
        all.sort_by_key(|failure| failure.at);
        all.reverse();
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_stays_bounded_and_pushes_out_only_its_own_oldest() {
        let recent = RecentFailures::default();
        let add = |upstream: &str, attempts, id: String| {
            let upstream = upstream.into();
            recent.add(Failure { upstream, attempts, correlation_id: id, ..Failure::default() });
        };
        add("quiet", 0, "elsewhere".into());
        add("noisy", 3, "sent".into());
        (0..3 * MAX_KEPT).for_each(|number| add("noisy", 0, number.to_string()));

        let kept = recent.newest_first();
        let has = |id: &str| kept.iter().any(|failure| failure.correlation_id == id);
        assert!((MAX_KEPT - DROPPED_AT_ONCE..=MAX_KEPT).contains(&kept.len()));
        assert!(has("elsewhere") && has("sent") && has("29999") && !has("0"));
    }
}
