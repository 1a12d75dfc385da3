//! What a run of failures is evidence of: whether it is more than chance, and which calls it
//! speaks for. The breaker and the pacer both ask.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// Fewer failed calls in a row than this say nothing, however clean the past.
pub const MIN_RUN: u32 = 5;
/// When so many different values of a trait have failed, the trait is not the cause.
const MANY_VALUES: usize = 5;
/// Unless they have been seen to, sends are not thought to fail by chance more often than this.
pub const MAX_PRESUMED_SHARE: f64 = 0.5;

/// A way in which the calls to one upstream differ.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::VariantArray, strum::EnumCount,
)]
#[serde(rename_all = "snake_case")]
pub enum Trait {
    Credential,
    /// The method and the path, with ids left out.
    Endpoint,
    Model,
    /// The method and the whole path.
    Resource,
    /// The query and the body.
    Request,
}

/// A hash of each trait of one call. Those that cost a read of the body may be left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traits([u32; <Trait as strum::EnumCount>::COUNT]);

/// The calls that some failures speak for: in each trait, the values that failed, or any value
/// once many have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint(Vec<(Trait, Vec<u32>)>);

impl Traits {
    pub fn with(mut self, which: Trait, hash: u64) -> Self {
        self.0[which as usize] = (hash as u32).max(1);
        self
    }

    pub fn get(&self, which: Trait) -> Option<u32> {
        Some(self.0[which as usize]).filter(|&hash| hash != 0)
    }

    /// A trait that was left out may be any.
    pub fn may_share(&self, other: &Self, traits: &[Trait]) -> bool {
        traits.iter().all(|&it| self.get(it).zip(other.get(it)).is_none_or(|(a, b)| a == b))
    }
}

impl Footprint {
    /// Covers every call.
    pub const ALL: Self = Self(Vec::new());

    /// `failed` holds one item for each failed send. A value that failed fewer than `min_times`
    /// may have been unlucky, and is left out.
    pub fn of(failed: impl Iterator<Item = Traits> + Clone, min_times: u32) -> Self {
        let values_of = |&which: &Trait| {
            let mut times = SmallVec::<[(u32, u32); MANY_VALUES]>::new();
            for value in failed.clone().filter_map(|traits| traits.get(which)) {
                match times.iter_mut().find(|(known, _)| *known == value) {
                    Some((_, times)) => *times += 1,
                    None => times.push((value, 1)),
                }
                if times.len() == MANY_VALUES {
                    return None;
                }
            }
            let blamed = times.iter().filter(|(_, times)| *times >= min_times);
            (!times.is_empty()).then(|| (which, blamed.map(|(value, _)| *value).collect()))
        };
        Self(<Trait as strum::VariantArray>::VARIANTS.iter().filter_map(values_of).collect())
    }

    pub fn covers(&self, call: &Traits) -> bool {
        self.0.iter().all(|(which, values)| call.get(*which).is_none_or(|it| values.contains(&it)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().any(|(_, values)| values.is_empty())
    }

    pub fn without(mut self, which: Trait) -> Self {
        self.0.retain(|(narrowed, _)| *narrowed != which);
        self
    }
}

/// The chance that `run` sends in a row fail, where `failed` of `sent` others did: Laplace's rule
/// of succession, applied once for each send.
pub fn chance_of_run(run: u32, failed: u64, sent: u64) -> f64 {
    let (failed, sent) = (failed as f64, sent as f64);
    let most = MAX_PRESUMED_SHARE.max(failed / (sent + MIN_RUN as f64));
    let next = |earlier: f64| ((failed + earlier + 1.0) / (sent + earlier + 2.0)).min(most);
    // Longer runs are as good as certain.
    (0..run.min(100)).map(|earlier| next(earlier.into())).product()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(credential: u64, endpoint: u64) -> Traits {
        Traits::default().with(Trait::Credential, credential).with(Trait::Endpoint, endpoint)
    }

    #[test]
    fn a_footprint_covers_what_failed_and_widens_once_many_values_have() {
        let footprint = Footprint::of((1..=4).map(|endpoint| call(1, endpoint)), 1);
        assert!(footprint.covers(&call(1, 4)));
        assert!(!footprint.covers(&call(1, 5)) && !footprint.covers(&call(2, 4)));

        let footprint = Footprint::of((1..=5).map(|endpoint| call(1, endpoint)), 2);
        assert!(footprint.covers(&call(1, 9)) && !footprint.covers(&call(2, 4)));
    }

    #[test]
    fn one_unlucky_call_among_the_failures_is_not_blamed() {
        let failed = [call(1, 1), call(1, 1), call(2, 1), call(1, 1)];
        assert!(!Footprint::of(failed.into_iter(), 2).covers(&call(2, 1)));
    }

    #[test]
    fn a_run_says_more_the_cleaner_the_past() {
        assert!(chance_of_run(3, 0, 1000) < 1e-8);
        assert!(chance_of_run(3, 333, 1000) > 0.03);
        assert_eq!(chance_of_run(10, 0, 0), 0.5_f64.powi(10));
    }
}
