//! Limits log bursts: in each fixed window, the first events of a kind pass and the rest are
//! counted.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

const PERIOD: Duration = Duration::from_secs(5);
const MAX_IN_PERIOD: u64 = 50;

/// `T` describes a kind in its summary.
pub(super) struct BurstFilter<T> {
    kinds: HashMap<u64, KindWindow<T>>,
}

struct KindWindow<T> {
    ends: Instant,
    seen: u64,
    description: Option<T>,
}

impl<T> Default for BurstFilter<T> {
    fn default() -> Self {
        Self { kinds: HashMap::default() }
    }
}

impl<T> BurstFilter<T> {
    pub fn admits(&mut self, kind: u64, now: Instant, describe: impl FnOnce() -> T) -> bool {
        let fresh = || KindWindow { ends: now + PERIOD, seen: 0, description: None };
        let kind = self.kinds.entry(kind).or_insert_with(fresh);
        kind.seen += 1;
        if kind.seen > MAX_IN_PERIOD {
            kind.description.get_or_insert_with(describe);
        }
        kind.description.is_none()
    }

    /// Ends the periods that are over by `now`, or with `None` all, and gives what each held back.
    pub fn summarise(&mut self, now: Option<Instant>) -> Vec<(T, u64)> {
        let ended = self.kinds.extract_if(|_, kind| now.is_none_or(|now| now >= kind.ends));
        ended.filter_map(|(_, kind)| Some((kind.description?, kind.seen - MAX_IN_PERIOD))).collect()
    }

    pub fn next_end(&self) -> Option<Instant> {
        self.kinds.values().map(|kind| kind.ends).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_kind_hides_no_other_and_is_counted_in_full() {
        let (mut filter, now) = (BurstFilter::default(), Instant::now());
        assert_eq!((0..12_000).filter(|_| filter.admits(1, now, || "noisy")).count(), 50);
        assert!(filter.admits(2, now, || "rare"));
        assert_eq!(filter.summarise(Some(now)), []);
        assert_eq!(filter.summarise(Some(now + PERIOD)), [("noisy", 11_950)]);
        assert!(filter.admits(1, now + PERIOD, || "noisy"));
    }
}
