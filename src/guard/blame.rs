//! What a run of failures is evidence of: whether it is more than chance, and which calls it
//! speaks for. The breaker and the pacer both ask.

use serde::{Deserialize, Serialize};
use strum::{EnumCount as _, VariantArray as _};

/// Fewer failed calls in a row than this say nothing, however clean the past.
pub const MIN_RUN: u32 = 5;
/// When so many different values of a trait have failed, the trait is not the cause.
const MANY_VALUES: usize = 5;
/// A value is pinned once it has failed so many times, and in one of so many failures.
const MIN_PINNED: usize = 3;
const PINNED_ONE_IN: usize = 4;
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
    /// The ids in the path, or else the whole of it.
    Resource,
    /// The query and the body.
    Request,
}

/// A hash of each trait of one call. Those that cost a read of the body may be left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traits([u32; Trait::COUNT]);

/// The calls that some failures speak for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint {
    /// In each trait, the values that failed. A trait is left out once many have.
    values: Vec<(Trait, Vec<u32>)>,
    /// Two faults, such as a tenant's and an endpoint's, together fail many values of each trait.
    /// So a call is spared unless others failed with no more of the commonest values than it has.
    commonest: Traits,
    /// A bit for each [`TraitSet`] of those values.
    spared: u32,
}

/// A bit for each [`Trait`].
type TraitSet = u8;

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

    /// Whether it has each value that `pins` has.
    pub fn fit(&self, pins: &Self) -> bool {
        self.may_share(pins, Trait::VARIANTS)
    }

    /// Adds, for each trait that is left out, a value that is common among the `failed` that fit.
    pub fn pin(&mut self, failed: impl Iterator<Item = Self> + Clone) {
        for &which in Trait::VARIANTS.iter().rev() {
            let pins = *self;
            let tally = tally(failed.clone().filter(|it| it.fit(&pins)), which);
            let all: usize = tally.iter().map(|(times, _)| times).sum();
            if let (None, Some(&(times, value))) = (pins.get(which), tally.iter().max())
                && times >= MIN_PINNED
                && times * PINNED_ONE_IN >= all
            {
                self.0[which as usize] = value;
            }
        }
    }

    fn shared_with(&self, other: &Self) -> TraitSet {
        let shared = Trait::VARIANTS.iter().filter(|&&which| self.may_share(other, &[which]));
        shared.map(|&which| 1 << which as u8).sum()
    }
}

impl Footprint {
    /// Covers every call.
    pub const ALL: Self =
        Self { values: Vec::new(), commonest: Traits([0; Trait::COUNT]), spared: 0 };

    /// `failed` holds one item for each failed send. A value that failed fewer than `min_times`
    /// may have been unlucky, and is left out.
    pub fn of(failed: impl Iterator<Item = Traits> + Clone, min_times: usize) -> Self {
        let mut footprint = Self::ALL;
        for &which in Trait::VARIANTS {
            let tally = tally(failed.clone(), which);
            let Some(&(_, commonest)) = tally.iter().max() else { continue };
            footprint.commonest.0[which as usize] = commonest;
            if tally.len() < MANY_VALUES {
                let blamed = tally.iter().filter(|(times, _)| *times >= min_times);
                footprint.values.push((which, blamed.map(|(_, value)| *value).collect()));
            }
        }
        let sets = Vec::from_iter(failed.map(|call| call.shared_with(&footprint.commonest)));
        let within = |set: TraitSet| sets.iter().filter(|&&it| it & !set == 0).count();
        let spared = (0..1 << Trait::COUNT).filter(|&set| within(set) < min_times.min(sets.len()));
        footprint.spared = spared.map(|set| 1 << set).sum();
        footprint
    }

    pub fn covers(&self, call: &Traits) -> bool {
        let has =
            |(which, values): &(_, Vec<_>)| call.get(*which).is_none_or(|it| values.contains(&it));
        self.values.iter().all(has) && self.spared >> call.shared_with(&self.commonest) & 1 == 0
    }

    pub fn is_empty(&self) -> bool {
        self.values.iter().any(|(_, values)| values.is_empty())
    }

    pub fn without(mut self, which: Trait) -> Self {
        self.values.retain(|(narrowed, _)| *narrowed != which);
        self.commonest.0[which as usize] = 0;
        self
    }
}

/// How many of the calls have each value of a trait, and the value.
fn tally(calls: impl Iterator<Item = Traits>, which: Trait) -> Vec<(usize, u32)> {
    let mut values = Vec::from_iter(calls.filter_map(|call| call.get(which)));
    values.sort_unstable();
    values.chunk_by(u32::eq).map(|equal| (equal.len(), equal[0])).collect()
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
    fn two_narrow_faults_do_not_speak_for_a_call_that_meets_neither() {
        let failed = (2..9).flat_map(|other| [call(1, other), call(other, 1)]);
        let footprint = Footprint::of(failed.clone(), 1);
        assert!(footprint.covers(&call(1, 20)) && footprint.covers(&call(20, 1)));
        assert!(!footprint.covers(&call(2, 3)));
        assert!(Footprint::of(failed.chain([call(4, 5)]), 1).covers(&call(2, 3)));
    }

    #[test]
    fn only_a_value_that_keeps_failing_is_pinned() {
        let mut pins = Traits::default();
        pins.pin((1..=8).map(|endpoint| call(1, endpoint)));
        assert!(call(1, 9).fit(&pins) && !call(2, 1).fit(&pins));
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
