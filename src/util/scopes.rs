//! Live state by scope (a credential, a model, a sender), in bounded memory.

use crate::util::Digest;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

/// Sharding lessens lock contention between workers, and keeps each sweep short.
const SHARDS: usize = 16;
const FIRST_SWEEP: usize = 16;
/// Past 65,536 scopes in all, some that no call is using are forgotten before they are at rest.
const MAX_PER_SHARD: usize = 4096;

pub trait Forgettable {
    /// True when replacing it with a new one would lose nothing that matters.
    fn is_at_rest(&self, now: Instant) -> bool;
}

pub struct Scopes<T> {
    shards: [Mutex<Shard<T>>; SHARDS],
}

struct Shard<T> {
    entries: HashMap<Digest, Arc<T>>,
    sweep_at: usize,
}

impl<T> Default for Scopes<T> {
    fn default() -> Self {
        let shard = |_| Mutex::new(Shard { entries: HashMap::default(), sweep_at: FIRST_SWEEP });
        Self { shards: std::array::from_fn(shard) }
    }
}

impl<T: Forgettable> Scopes<T> {
    pub fn get(&self, scope: Digest) -> Option<Arc<T>> {
        self.shard(scope).lock().entries.get(&scope).cloned()
    }

    pub fn get_or_make(&self, scope: Digest, now: Instant, make: impl FnOnce() -> T) -> Arc<T> {
        let mut shard = self.shard(scope).lock();
        if shard.entries.len() >= shard.sweep_at {
            shard.sweep(now);
        }
        Arc::clone(shard.entries.entry(scope).or_insert_with(|| Arc::new(make())))
    }

    /// Holds no lock while the caller looks at an entry.
    pub fn iter(&self) -> impl Iterator<Item = Arc<T>> {
        let entries =
            |shard: &Mutex<Shard<T>>| Vec::from_iter(shard.lock().entries.values().cloned());
        self.shards.iter().flat_map(entries)
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        self.shards.iter().for_each(|shard| shard.lock().entries.retain(|_, entry| keep(entry)));
    }

    fn shard(&self, scope: Digest) -> &Mutex<Shard<T>> {
        &self.shards[scope.0 as usize % SHARDS]
    }
}

impl<T: Forgettable> Shard<T> {
    fn sweep(&mut self, now: Instant) {
        let mut room = MAX_PER_SHARD / 2;
        self.entries.retain(|_, entry| {
            if Arc::strong_count(entry) > 1 {
                return true;
            }
            let keep = room > 0 && !entry.is_at_rest(now);
            room -= usize::from(keep);
            keep
        });
        self.sweep_at = (2 * self.entries.len()).max(FIRST_SWEEP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Resting(bool);

    impl Forgettable for Resting {
        fn is_at_rest(&self, _: Instant) -> bool {
            self.0
        }
    }

    #[test]
    fn forgets_what_rests_and_keeps_what_is_busy_or_in_use() {
        let (scopes, now) = (Scopes::default(), Instant::now());
        scopes.get_or_make(Digest(0), now, || Resting(false));
        let _in_use = scopes.get_or_make(Digest(1), now, || Resting(true));
        for scope in 2..100_000 {
            scopes.get_or_make(Digest(scope), now, || Resting(true));
        }
        assert!(scopes.get(Digest(0)).is_some() && scopes.get(Digest(1)).is_some());
        assert!(scopes.iter().count() <= SHARDS * FIRST_SWEEP);
    }

    #[test]
    fn stays_bounded_when_nothing_rests() {
        let (scopes, now) = (Scopes::default(), Instant::now());
        for scope in 0..200_000 {
            scopes.get_or_make(Digest(scope), now, || Resting(false));
        }
        assert!(scopes.iter().count() <= SHARDS * MAX_PER_SHARD);
    }
}
