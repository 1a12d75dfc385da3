//! A negative cache: refusals that the provider would only repeat, kept in bounded memory.

use std::{collections::HashMap, sync::Arc};

use quick_cache::{Weighter, sync::Cache};
use tokio::time::Instant;

use crate::{
    policy::{Canned, Remember},
    util::Digest,
};

const CAPACITY: u64 = 32 << 20;

pub struct NegativeCache {
    entries: Cache<Digest, Arc<CachedRefusal>, RefusalWeighter>,
}

struct CachedRefusal {
    upstream: Arc<str>,
    /// Refusals with no success between.
    count: u32,
    until: Instant,
    /// Kept once `count` is high enough.
    answer: Option<Canned>,
}

#[derive(Clone)]
struct RefusalWeighter;

impl Weighter<Digest, Arc<CachedRefusal>> for RefusalWeighter {
    fn weight(&self, _: &Digest, entry: &Arc<CachedRefusal>) -> u64 {
        (size_of::<CachedRefusal>() + entry.answer.as_ref().map_or(0, Canned::footprint)) as u64
    }
}

impl Default for NegativeCache {
    fn default() -> Self {
        Self { entries: Cache::with_weighter(4096, CAPACITY, RefusalWeighter) }
    }
}

impl NegativeCache {
    pub fn recall(&self, key: Digest, now: Instant) -> Option<Canned> {
        self.live(key, now)?.answer.clone()
    }

    /// Counts a refusal. True when it is the one from which repeats are answered locally.
    pub fn refused(
        &self,
        upstream: &Arc<str>,
        key: Digest,
        rule: &Remember,
        answer: impl FnOnce() -> Canned,
        now: Instant,
    ) -> bool {
        let count = self.count(key, now).saturating_add(1);
        let answer = (count >= rule.after).then(answer);
        let entry = CachedRefusal {
            upstream: Arc::clone(upstream),
            count,
            until: now + rule.lasts,
            answer,
        };
        self.entries.insert(key, Arc::new(entry));
        count == rule.after
    }

    /// Adopts another replica's count, unless this replica's is higher.
    pub fn adopt(
        &self,
        upstream: &Arc<str>,
        key: Digest,
        count: u32,
        until: Instant,
        answer: Option<Canned>,
        now: Instant,
    ) {
        if count >= self.count(key, now) {
            let entry = CachedRefusal { upstream: Arc::clone(upstream), count, until, answer };
            self.entries.insert(key, Arc::new(entry));
        }
    }

    /// The refusals with no success between.
    pub fn count(&self, key: Digest, now: Instant) -> u32 {
        self.live(key, now).map_or(0, |entry| entry.count)
    }

    /// True if that ended a run of refusals.
    pub fn succeeded(&self, key: Digest) -> bool {
        self.entries.remove(&key).is_some()
    }

    pub fn clear(&self) {
        self.entries.clear();
    }

    /// Forgets all of one upstream's refusals, and says how many were being answered locally.
    pub fn forget(&self, upstream: &str, now: Instant) -> usize {
        let count = self.counts(now).get(upstream).copied().unwrap_or(0);
        self.entries.retain(|_, entry| &*entry.upstream != upstream);
        count
    }

    /// The refusals that are being answered locally, by upstream.
    pub fn counts(&self, now: Instant) -> HashMap<Arc<str>, usize> {
        let mut counts = HashMap::new();
        for (_, entry) in self.entries.iter().filter(|(_, e)| e.answer.is_some() && now < e.until) {
            *counts.entry(Arc::clone(&entry.upstream)).or_default() += 1;
        }
        counts
    }

    fn live(&self, key: Digest, now: Instant) -> Option<Arc<CachedRefusal>> {
        self.entries.get(&key).filter(|entry| now < entry.until)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const KEY: Digest = Digest(1);
    const TEN_SECONDS: Duration = Duration::from_secs(10);

    fn refuse(cache: &NegativeCache, now: Instant) {
        let rule = Remember { lasts: TEN_SECONDS, by: Vec::new(), after: 3 };
        let answer = || Canned::copy_of(http::StatusCode::BAD_REQUEST, &Default::default(), b"no");
        cache.refused(&"texts".into(), KEY, &rule, answer, now);
    }

    #[test]
    fn answers_after_enough_refusals_in_a_row_and_for_a_time() {
        let (cache, now) = (NegativeCache::default(), Instant::now());
        (0..2).for_each(|_| refuse(&cache, now));
        cache.succeeded(KEY);
        (0..2).for_each(|_| refuse(&cache, now));
        assert!(cache.recall(KEY, now).is_none());

        refuse(&cache, now);
        assert_eq!(cache.recall(KEY, now).unwrap().body, "no");
        assert!(cache.recall(KEY, now + TEN_SECONDS).is_none());
    }

    #[test]
    fn forgets_one_upstream() {
        let (cache, now) = (NegativeCache::default(), Instant::now());
        (0..3).for_each(|_| refuse(&cache, now));
        assert_eq!([cache.forget("mail", now), cache.forget("texts", now)], [0, 1]);
        assert!(cache.recall(KEY, now).is_none());
    }
}
