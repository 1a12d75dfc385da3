//! The last calls that met a failure or were queued, one entry for each, for looking up by an id.
//!
//! They show nothing of a request that the log does not, but a model's name. Memory is bounded for the
//! whole process. Eviction is from the largest group, so a flood of one kind pushes out no other.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use foldhash::HashMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{policy::Class, util::KeyMatch};

const MAX_KEPT: usize = 10_000;
/// Evicting several at once amortises the search for the largest group.
const DROPPED_AT_ONCE: usize = 16;

pub static RECENT: LazyLock<RecentFailures> = LazyLock::new(RecentFailures::default);

/// How a call stands whose story goes on after its caller's answer. Jobs store it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    Queued,
    Delivered,
    Dead,
    /// It is on the list of unknown outcomes. The stages below follow this one.
    Unknown,
    /// seawall found the write at the provider.
    Found,
    /// A harmless repeat of the call has taken its place.
    Repeated,
    Happened,
    DidNotHappen,
    Dismissed,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Failure {
    pub at: Timestamp,
    /// Of its job, dead letter or unknown outcome.
    pub id: Option<String>,
    pub stage: Option<Stage>,
    /// The idempotency key, which may hold personal data. It is searched, and never shown.
    #[serde(skip)]
    pub key: Option<Box<str>>,
    /// A queued call that has met no failure. It is only found by an id.
    #[serde(skip)]
    pub is_clean: bool,
    /// Another upstream's call, as a spare or a pool's member made it.
    pub is_part: bool,
    /// The caller's text.
    pub model: Option<Box<str>>,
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

#[derive(Clone, Debug, Serialize)]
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
    /// By serial number, so oldest first.
    groups: HashMap<FailureGroup, BTreeMap<u64, Arc<Failure>>>,
    /// Where each call that has an `id` is.
    places: HashMap<String, (FailureGroup, u64)>,
    kept: usize,
    serial: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct FailureGroup {
    upstream: Arc<str>,
    class: Option<Class>,
    was_sent: bool,
    is_clean: bool,
}

impl RecentFailures {
    /// Takes the place of any earlier entry with the same `id`.
    pub fn add(&self, failure: Failure) {
        let mut buffers = self.0.lock();
        if let Some(id) = &failure.id {
            buffers.take(id);
        }
        buffers.put(failure);
    }

    /// Replaces the entry with this `id`, if there is one, by whatever `change` gives.
    pub fn amend(&self, id: &str, change: impl FnOnce(Option<Failure>) -> Option<Failure>) {
        let mut buffers = self.0.lock();
        if let Some(failure) = change(buffers.take(id).map(Arc::unwrap_or_clone)) {
            buffers.put(failure);
        }
    }

    pub fn newest_first(&self) -> Vec<Arc<Failure>> {
        let mut all = Vec::from_iter(
            self.0.lock().groups.values().flatten().map(|(serial, it)| (*serial, Arc::clone(it))),
        );
        all.sort_unstable_by_key(|(serial, _)| Reverse(*serial));
        all.into_iter().map(|(_, failure)| failure).collect()
    }
}

impl FailureBuffers {
    fn take(&mut self, id: &str) -> Option<Arc<Failure>> {
        let (group, serial) = self.places.remove(id)?;
        self.groups.get_mut(&group)?.remove(&serial).inspect(|_| self.kept -= 1)
    }

    fn put(&mut self, failure: Failure) {
        if self.kept >= MAX_KEPT
            && let Some(longest) = self.groups.values_mut().max_by_key(|group| group.len())
        {
            let count = DROPPED_AT_ONCE.min(longest.len().div_ceil(2));
            for (_, oldest) in std::iter::from_fn(|| longest.pop_first()).take(count) {
                oldest.id.iter().for_each(|id| _ = self.places.remove(id));
                self.kept -= 1;
            }
        }
        let Failure { class, is_clean, .. } = failure;
        let upstream = Arc::clone(&failure.upstream);
        let group = FailureGroup { upstream, class, was_sent: failure.attempts > 0, is_clean };
        (self.kept, self.serial) = (self.kept + 1, self.serial + 1);
        if let Some(id) = &failure.id {
            self.places.insert(id.clone(), (group.clone(), self.serial));
        }
        self.groups.entry(group).or_default().insert(self.serial, Arc::new(failure));
    }
}

impl Failure {
    /// Whether a person who has this text may mean this call.
    pub fn is_known_as(&self, text: &str) -> bool {
        self.correlation_id == text
            || self.id.as_deref() == Some(text)
            || self.failed_attempts.iter().any(|it| it.request_id.as_deref() == Some(text))
            || self.key.as_ref().is_some_and(|key| KeyMatch::of(text, key) != KeyMatch::None)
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

    #[test]
    fn a_call_with_an_id_has_one_entry_and_leaves_nothing_behind() {
        let recent = RecentFailures::default();
        for number in 0..2 * MAX_KEPT {
            let id = Some(number.to_string());
            recent.add(Failure { id: id.clone(), ..Failure::default() });
            recent.add(Failure { id, class: Some(Class::Transient), ..Failure::default() });
            recent.amend(&number.to_string(), |old| Some(Failure { attempts: 2, ..old? }));
        }
        recent.amend("0", |old| old);

        let kept = recent.newest_first();
        assert!(kept.iter().all(|it| it.attempts == 2 && it.class.is_some()));
        assert_eq!(kept[0].id.as_deref(), Some("19999"));
        assert!(kept.len() <= MAX_KEPT && kept.len() == recent.0.lock().places.len());
    }
}
