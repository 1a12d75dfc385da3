//! What a run of failures is evidence of: whether it is more than chance, and which calls it
//! speaks for. The breaker and the pacer both ask.

use serde::{Deserialize, Serialize};
use strum::{EnumCount as _, VariantArray as _};

/// Fewer failed calls in a row than this say nothing, however clean the past.
pub const MIN_RUN: u32 = 5;
/// When so many different values of a trait have failed, the trait is not the cause.
const MANY_VALUES: usize = 5;
/// Explanations by two traits are made of the commonest values of each.
const SUSPECTS_PER_TRAIT: usize = 4;
/// Beside requests that always fail, so small a share of the failures needs no explanation.
const MAX_STRAY_SHARE: f64 = 1.0 / 3.0;
/// A value is pinned once it has failed so many times, and so many standard errors too often.
const MIN_PINNED: usize = 3;
const PINNED_Z: f64 = 3.0;
/// Unless they have been seen to, sends are not thought to fail by chance more often than this.
pub const MAX_PRESUMED_SHARE: f64 = 0.5;

/// A way in which the calls to one upstream differ.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::VariantArray,
    strum::EnumCount,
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
///
/// It keeps each narrow explanation of them: a few values of one trait, or one value of each of
/// two, as when a tenant and an endpoint fail at once. A call is covered if it would fail whichever
/// of these is true.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint(Vec<Vec<TraitValue>>);

type TraitValue = (Trait, u32);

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

    /// Adds, for each trait that is left out, a value that is far commoner among the calls that
    /// `failed` than among those that were `accepted`. Only calls that fit count.
    pub fn pin(&mut self, failed: &[Self], accepted: &[Self]) {
        for &which in Trait::VARIANTS.iter().rev() {
            let pins = *self;
            let fits = |it: &&Self| it.fit(&pins);
            let commonest = tally(failed.iter().filter(fits).copied(), which).into_iter().max();
            let (None, Some((MIN_PINNED.., value))) = (pins.get(which), commonest) else {
                continue;
            };
            let has_it = |calls: &[Self]| {
                Vec::from_iter(
                    calls.iter().filter(fits).map(|it| f64::from(it.get(which) == Some(value))),
                )
            };
            if z_score(&has_it(failed), &has_it(accepted)) > PINNED_Z {
                self.0[which as usize] = value;
            }
        }
    }

    /// Leaves out the traits in which they differ.
    pub fn shared_with(mut self, other: &Self) -> Self {
        for &which in Trait::VARIANTS {
            if !self.may_share(other, &[which]) {
                self.0[which as usize] = 0;
            }
        }
        self
    }

    fn may_have_any(&self, values: &[TraitValue]) -> bool {
        values.iter().any(|&(which, value)| self.get(which).is_none_or(|own| own == value))
    }
}

impl Footprint {
    /// Covers every call.
    pub const ALL: Self = Self(Vec::new());

    /// `failed` holds one item for each failed send. Fewer than `min_times` of them may have been
    /// unlucky, and need no explanation.
    pub fn of(failed: impl Iterator<Item = Traits> + Clone, min_times: usize) -> Self {
        let (mut explanations, mut suspects) = (Vec::new(), Vec::new());
        for &which in Trait::VARIANTS {
            let mut tally = tally(failed.clone(), which);
            tally.sort_unstable_by(|a, b| b.cmp(a));
            let blamed = tally.iter().filter(|(times, _)| *times >= min_times);
            let blamed = blamed.map(|&(_, value)| (which, value));
            if (1..MANY_VALUES).contains(&tally.len()) {
                explanations.push(blamed.clone().collect());
            }
            if tally.len() > 1 {
                suspects.extend(blamed.take(SUSPECTS_PER_TRAIT));
            }
        }
        let explains = |values: &Vec<TraitValue>| {
            failed.clone().filter(|it| !it.may_have_any(values)).nth(min_times - 1).is_none()
        };
        let (alone, partly): (Vec<_>, Vec<_>) =
            suspects.iter().map(|&it| vec![it]).partition(explains);
        explanations.extend(alone);
        for (index, first) in partly.iter().enumerate() {
            let pairs = partly[..index].iter().map(|second| [&first[..], second].concat());
            explanations.extend(pairs.filter(explains));
        }
        // So that equal footprints compare equal.
        explanations.iter_mut().for_each(|values| values.sort_unstable());
        explanations.sort_unstable();
        explanations.dedup();
        Self(explanations)
    }

    /// As [`Self::of`], with further explanations in which the few requests that `always_fail`
    /// account for their own failures. So they do not make a second cause look wider than it is.
    pub fn beside(
        always_fail: &[u32],
        failed: impl Iterator<Item = Traits> + Clone,
        min_times: usize,
    ) -> Self {
        let Self(mut explanations) = Self::of(failed.clone(), min_times);
        if (1..MANY_VALUES).contains(&always_fail.len()) {
            let requests = Vec::from_iter(always_fail.iter().map(|&it| (Trait::Request, it)));
            let rest = failed.clone().filter(|it| !it.may_have_any(&requests));
            if rest.clone().count() as f64 <= MAX_STRAY_SHARE * failed.count() as f64 {
                explanations.push(requests);
            } else {
                let of_rest = Self::of(rest, min_times).0.into_iter();
                explanations.extend(of_rest.map(|values| [values, requests.clone()].concat()));
            }
        }
        Self(explanations)
    }

    pub fn covers(&self, call: &Traits) -> bool {
        self.0.iter().all(|values| call.may_have_any(values))
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().any(Vec::is_empty)
    }

    pub fn without(mut self, which: Trait) -> Self {
        self.0.retain(|values| values.iter().all(|(blamed, _)| *blamed != which));
        self
    }
}

/// How many of the calls have each value of a trait, and the value.
pub(super) fn tally(calls: impl Iterator<Item = Traits>, which: Trait) -> Vec<(usize, u32)> {
    let mut values = Vec::from_iter(calls.filter_map(|call| call.get(which)));
    values.sort_unstable();
    values.chunk_by(u32::eq).map(|equal| (equal.len(), equal[0])).collect()
}

/// The two-sample z-test: how far the mean of `these` is above that of `others`, in standard errors.
pub fn z_score(these: &[f64], others: &[f64]) -> f64 {
    let (a, b) = (these.len() as f64, others.len() as f64);
    let [ours, theirs]: [f64; 2] = [these, others].map(|it| it.iter().sum());
    let mean = (ours + theirs) / (a + b);
    let squares: f64 = these.iter().chain(others).map(|it| (it - mean).powi(2)).sum();
    let score = (ours / a - theirs / b) / (squares / (a * b)).sqrt();
    if score.is_finite() { score } else { 0.0 }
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
    fn a_value_that_fails_only_together_with_another_is_not_blamed() {
        let call = |model, request| {
            Traits::default().with(Trait::Model, model).with(Trait::Request, request)
        };
        let bad_model = (2..9).map(|request| call(1, request));
        let footprint = Footprint::of(bad_model.chain([call(2, 1), call(3, 1)].repeat(8)), 2);
        assert!(footprint.covers(&call(1, 20)) && footprint.covers(&call(3, 1)));
        assert!(!footprint.covers(&call(2, 20)) && !footprint.covers(&call(3, 20)));
    }

    #[test]
    fn requests_that_always_fail_do_not_widen_another_cause() {
        let call = |model, request| {
            Traits::default().with(Trait::Model, model).with(Trait::Request, request)
        };
        let dead = [call(2, 1), call(3, 2), call(4, 3)].repeat(4);
        let with = |others: Vec<Traits>| {
            Footprint::beside(&[1, 2, 3], dead.iter().copied().chain(others), 1)
        };
        let strays = with((10..15).map(|it| call(it, it)).collect());
        assert!(strays.covers(&call(2, 1)) && !strays.covers(&call(2, 99)));
        let bad_model = with((10..22).map(|it| call(1, it)).collect());
        assert!(bad_model.covers(&call(2, 1)) && bad_model.covers(&call(1, 99)));
        assert!(!bad_model.covers(&call(2, 99)));
        assert!(with((10..22).map(|it| call(it, it)).collect()).covers(&call(2, 99)));
        let of_one_model = Footprint::beside(&[1], [call(2, 1); 8].into_iter(), 1);
        assert!(!of_one_model.covers(&call(3, 1)));
    }

    #[test]
    fn only_a_value_that_fails_more_than_others_is_pinned() {
        let of = |credentials: [u64; 3]| {
            Vec::from_iter((0..12).map(|it| call(credentials[it % 3], it as u64 + 1)))
        };
        let mut pins = Traits::default();
        pins.pin(&of([1, 1, 2]), &[]);
        pins.pin(&of([1, 1, 2]), &of([1, 1, 2]));
        assert_eq!(pins, Traits::default());
        pins.pin(&of([1, 1, 2]), &of([2, 2, 3]));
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
