//! Tells the endpoints and models that wait in a service's queue from those that are always slow.

use std::collections::VecDeque;

use crate::guard::{Trait, Traits};

/// The kind of call that has gone unseen the longest is forgotten.
const MAX_KINDS: usize = 64;
/// The weights of a call in the two EWMAs.
const USUAL_WEIGHT: f64 = 1.0 / 256.0;
const RECENT_WEIGHT: f64 = 0.3;
/// The usual latency is known after so many calls.
const MIN_CALLS: f64 = 3.0;
/// Calls that take so many times as long as they used to are never spared.
const MAX_SPARED: f64 = 2.0;
/// After so many calls, a kind that has slowed down by this share of the worst hit surely queues,
/// however few of its calls were among the slow ones.
const MIN_CALLS_TO_BLAME: f64 = 30.0;
const MIN_OF_WORST: f64 = 0.5;
/// A kind waits like the others if, after so many calls, it takes so many times as long as it used
/// to, and has gained this share of the longest delay.
const MIN_CALLS_TO_COMPARE: f64 = 12.0;
const MIN_SLOWDOWN_ALIKE: f64 = 1.6;
const MIN_OF_LONGEST_DELAY: f64 = 0.4;

#[derive(Debug, Default)]
pub struct Slowdowns {
    kinds: VecDeque<Kind>,
}

#[derive(Debug)]
struct Kind {
    traits: Traits,
    calls: f64,
    usual: f64,
    recent: f64,
}

impl Slowdowns {
    /// `traits` must include the model. `is_calm` if the call seems to have met no queue.
    pub fn note(&mut self, traits: Traits, latency: f64, is_calm: bool) {
        let known = self.position(&traits).and_then(|at| self.kinds.remove(at));
        let new = is_calm.then_some(Kind { traits, calls: 0.0, usual: latency, recent: latency });
        let Some(mut kind) = known.or(new) else { return };
        kind.recent += (latency - kind.recent) * RECENT_WEIGHT;
        if is_calm {
            kind.calls += 1.0;
            kind.usual += (latency - kind.usual) * kind.calls.recip().max(USUAL_WEIGHT);
        }
        self.kinds.truncate(MAX_KINDS - 1);
        self.kinds.push_front(kind);
    }

    /// Whether such calls have slowed down far less than the worst hit.
    pub fn spares(&self, traits: &Traits) -> bool {
        let worst = self.worst();
        self.slowdown(traits, MIN_CALLS)
            .is_some_and(|it| it < worst.sqrt().min(worst).min(MAX_SPARED))
            && !self.waits_alike(traits)
    }

    /// Of some slow calls and their latencies, those that seem to have waited in a queue.
    pub fn queued(&self, slow_calls: impl Iterator<Item = (f64, Traits)>) -> Vec<Traits> {
        let min_blamed = (self.worst() * MIN_OF_WORST).max(MAX_SPARED);
        let is_blamed =
            |traits: &Traits| self.slowdown(traits, MIN_CALLS_TO_BLAME) >= Some(min_blamed);
        let all = Vec::from_iter(slow_calls.filter(|(_, traits)| !self.spares(traits)));
        // A healthy call may count as slow, but hardly among the slower half.
        let mut common = without_rare_kinds(&all);
        common.sort_by(|a, b| b.0.total_cmp(&a.0));
        common.truncate(common.len().div_ceil(2));
        all.iter()
            .filter(|call| common.contains(call) || is_blamed(&call.1))
            .map(|(_, traits)| *traits)
            .collect()
    }

    /// A queue adds the same seconds to every call, so a long call slows down by a smaller factor.
    fn waits_alike(&self, traits: &Traits) -> bool {
        let delay = |kind: &Kind| kind.recent - kind.usual;
        let most = self.kinds.iter().map(delay).fold(0.0, f64::max);
        self.position(traits).map(|at| &self.kinds[at]).is_some_and(|it| {
            it.calls >= MIN_CALLS_TO_COMPARE
                && it.slowdown() > MIN_SLOWDOWN_ALIKE
                && delay(it) >= MIN_OF_LONGEST_DELAY * most
        })
    }

    fn worst(&self) -> f64 {
        self.kinds.iter().map(Kind::slowdown).fold(0.0, f64::max)
    }

    /// `None` if fewer such calls have shown their usual latency.
    fn slowdown(&self, traits: &Traits, min_calls: f64) -> Option<f64> {
        let kind = &self.kinds[self.position(traits)?];
        (kind.calls >= min_calls).then(|| kind.slowdown())
    }

    fn position(&self, traits: &Traits) -> Option<usize> {
        self.kinds.iter().position(|it| are_one_kind(&it.traits, traits))
    }
}

impl Kind {
    fn slowdown(&self) -> f64 {
        self.recent / self.usual
    }
}

fn are_one_kind(a: &Traits, b: &Traits) -> bool {
    a.may_share(b, &[Trait::Endpoint, Trait::Model])
}

/// Leaves out each kind that has under a tenth of the calls, unless together they have over a
/// quarter. Too few of them come to tell whether they queue, or to be worth holding.
fn without_rare_kinds(calls: &[(f64, Traits)]) -> Vec<(f64, Traits)> {
    let is_common = |(_, call): &(f64, Traits)| {
        10 * calls.iter().filter(|(_, it)| are_one_kind(it, call)).count() >= calls.len()
    };
    let common = Vec::from_iter(calls.iter().copied().filter(is_common));
    if 4 * common.len() >= 3 * calls.len() { common } else { calls.to_vec() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(endpoint: u64) -> Traits {
        Traits::default().with(Trait::Endpoint, endpoint).with(Trait::Model, 1)
    }

    /// One kind usually takes 0.1 s and another 0.6 s. Says which of those, and of a third that was
    /// never seen, are spared once the two take so long.
    fn spared(latencies: [f64; 2]) -> [bool; 3] {
        let mut slowdowns = Slowdowns::default();
        for (latencies, is_calm) in [([0.1, 0.6], true), (latencies, false)] {
            for _ in 0..10 {
                slowdowns.note(kind(1), latencies[0], is_calm);
                slowdowns.note(kind(2), latencies[1], is_calm);
            }
        }
        [1, 2, 3].map(|endpoint| slowdowns.spares(&kind(endpoint)))
    }

    #[test]
    fn only_calls_that_are_no_slower_than_usual_are_spared() {
        assert_eq!(spared([0.6, 0.6]), [false, true, false]);
        assert_eq!(spared([1.1, 1.6]), [false; 3]);
    }
}
