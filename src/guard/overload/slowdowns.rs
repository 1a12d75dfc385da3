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
        let slowdown = |kind: &Kind| kind.recent / kind.usual;
        let worst = self.kinds.iter().map(slowdown).fold(0.0, f64::max);
        let own =
            self.position(traits).map(|at| &self.kinds[at]).filter(|it| it.calls >= MIN_CALLS);
        own.is_some_and(|it| slowdown(it) < worst.sqrt().min(worst).min(MAX_SPARED))
    }

    fn position(&self, traits: &Traits) -> Option<usize> {
        self.kinds
            .iter()
            .position(|it| it.traits.may_share(traits, &[Trait::Endpoint, Trait::Model]))
    }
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
