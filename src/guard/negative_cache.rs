//! A negative cache: refusals that the provider would only repeat, kept in bounded memory.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use quick_cache::{Weighter, sync::Cache};
use tokio::time::Instant;

use crate::{
    policy::{Canned, Remember},
    util::Digest,
};

/// With `for: auto`, a refusal is remembered for this many times as long as it has been coming,
/// within these bounds. So a brief fault, as of a key that is just being issued, ends at once.
const GROWTH: u32 = 5;
const MIN_AUTO: Duration = Duration::from_millis(750);
const MAX_AUTO: Duration = Duration::from_secs(10);
/// With `for: auto`, repeats that come further apart do no harm, and go to the provider.
const MAX_GAP: Duration = Duration::from_secs(1);

pub struct NegativeCache {
    entries: Cache<Digest, Arc<CachedRefusal>, RefusalWeighter>,
}

/// Refusals of one request with no success between.
#[derive(Clone)]
pub struct RefusalRun {
    pub count: u32,
    /// Present once repeats are to be answered with it, for as long as it `lasts`.
    pub answer: Option<Canned>,
    pub lasts: Duration,
}

impl RefusalRun {
    pub fn counts_until(&self, now: Instant) -> Instant {
        now + self.lasts + MAX_AUTO
    }
}

struct CachedRefusal {
    upstream: Arc<str>,
    /// Refusals with no success between.
    count: u32,
    first_at: Instant,
    last_repeat: Mutex<Instant>,
    answer_until: Instant,
    /// When the count is forgotten.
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
        Self::new(Self::MAX_BYTES)
    }
}

impl NegativeCache {
    pub const MAX_BYTES: usize = 32 << 20;

    pub fn new(bytes: usize) -> Self {
        Self { entries: Cache::with_weighter(4096, bytes as u64, RefusalWeighter) }
    }

    pub fn recall(&self, key: Digest, rule: &Remember, now: Instant) -> Option<Canned> {
        let entry = self.live(key, now).filter(|entry| now < entry.answer_until)?;
        let mut last_repeat = entry.last_repeat.lock();
        if rule.lasts.is_none() && now > *last_repeat + MAX_GAP {
            return None;
        }
        *last_repeat = now;
        entry.answer.clone()
    }

    /// Counts a refusal.
    pub fn refused(
        &self,
        upstream: &Arc<str>,
        key: Digest,
        rule: &Remember,
        answer: impl FnOnce() -> Canned,
        now: Instant,
    ) -> RefusalRun {
        let earlier = self.live(key, now);
        let count = earlier.as_ref().map_or(1, |earlier| earlier.count.saturating_add(1));
        let span = earlier.map_or(Duration::ZERO, |earlier| now - earlier.first_at);
        let lasts = rule.lasts.unwrap_or((span * GROWTH).clamp(MIN_AUTO, MAX_AUTO));
        let run = RefusalRun { count, lasts, answer: (count >= rule.after).then(answer) };
        self.adopt(upstream, key, run.clone(), now);
        run
    }

    /// Takes in a run, which may be another replica's, unless this replica's is longer.
    pub fn adopt(&self, upstream: &Arc<str>, key: Digest, run: RefusalRun, now: Instant) {
        let earlier = self.live(key, now);
        if earlier.as_ref().is_some_and(|earlier| earlier.count > run.count) {
            return;
        }
        let entry = CachedRefusal {
            upstream: Arc::clone(upstream),
            count: run.count,
            first_at: earlier.map_or(now, |earlier| earlier.first_at),
            last_repeat: Mutex::new(now),
            answer_until: now + run.lasts,
            until: run.counts_until(now),
            answer: run.answer,
        };
        self.entries.insert(key, Arc::new(entry));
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
        for (_, entry) in
            self.entries.iter().filter(|(_, e)| e.answer.is_some() && now < e.answer_until)
        {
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
    use super::*;

    const KEY: Digest = Digest(1);
    const TEN_SECONDS: Duration = Duration::from_secs(10);
    const RULE: Remember = Remember { lasts: Some(TEN_SECONDS), by: Vec::new(), after: 3 };

    fn refuse(cache: &NegativeCache, now: Instant) {
        let answer = || Canned::copy_of(http::StatusCode::BAD_REQUEST, &Default::default(), b"no");
        cache.refused(&"texts".into(), KEY, &RULE, answer, now);
    }

    #[test]
    fn answers_after_enough_refusals_in_a_row_and_for_a_time() {
        let (cache, now) = (NegativeCache::default(), Instant::now());
        (0..2).for_each(|_| refuse(&cache, now));
        cache.succeeded(KEY);
        (0..2).for_each(|_| refuse(&cache, now));
        assert!(cache.recall(KEY, &RULE, now).is_none());

        refuse(&cache, now);
        assert_eq!(cache.recall(KEY, &RULE, now).unwrap().body, "no");
        assert!(cache.recall(KEY, &RULE, now + TEN_SECONDS).is_none());
    }

    #[test]
    fn forgets_one_upstream() {
        let (cache, now) = (NegativeCache::default(), Instant::now());
        (0..3).for_each(|_| refuse(&cache, now));
        assert_eq!([cache.forget("mail", now), cache.forget("texts", now)], [0, 1]);
        assert!(cache.recall(KEY, &RULE, now).is_none());
    }
}
