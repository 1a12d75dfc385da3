//! A log-linear histogram of durations, as in HdrHistogram, for quantiles that a person reads.
//!
//! Prometheus's buckets are few, since each is a series, and a quantile from them can be off by half.

use std::{
    collections::BTreeMap,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

/// Each doubling has 2 to this power of buckets, so a bucket's middle is within 1.6% of its edges.
const PRECISION: u32 = 5;
/// Microseconds are counted up to `u32::MAX`, which is 71 minutes.
const BUCKETS: usize = ((u32::BITS - PRECISION + 1) << PRECISION) as usize;

/// Takes no memory until it is used.
#[derive(Default)]
pub struct FineHistogram(OnceLock<Box<[AtomicU64]>>);

impl FineHistogram {
    pub fn observe(&self, took: Duration) {
        let micros = u32::try_from(took.as_micros()).unwrap_or(u32::MAX);
        let shift = (micros | 1).ilog2().saturating_sub(PRECISION);
        let buckets = self.0.get_or_init(|| (0..BUCKETS).map(|_| AtomicU64::new(0)).collect());
        buckets[((shift << PRECISION) + (micros >> shift)) as usize].fetch_add(1, Relaxed);
    }

    /// Each bucket's number and count.
    pub fn counts(&self) -> impl Iterator<Item = (usize, u64)> {
        self.0.get().into_iter().flatten().map(|count| count.load(Relaxed)).enumerate()
    }
}

/// By nearest rank, from the counts of a [`FineHistogram`]'s buckets.
pub fn quantile_ms(counts: &BTreeMap<usize, u64>, quantile: f64) -> Option<f64> {
    let (rank, mut seen) = (quantile * counts.values().sum::<u64>() as f64, 0);
    let (&bucket, _) = counts.iter().find(|(_, count)| {
        seen += **count;
        seen as f64 >= rank
    })?;
    let shift = (bucket >> PRECISION).saturating_sub(1);
    let lowest = (bucket - (shift << PRECISION)) << shift;
    Some((lowest + (1 << shift) / 2) as f64 / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_within_two_percent_at_any_scale() {
        let mut rng = fastrand::Rng::with_seed(7);
        for scale in 0..32 {
            let mut micros = Vec::from_iter((0..300).map(|_| rng.u64(1..2 << scale)));
            let histogram = FineHistogram::default();
            micros.iter().for_each(|&it| histogram.observe(Duration::from_micros(it)));
            micros.sort_unstable();
            for (quantile, rank) in [(0.5, 149), (0.99, 296)] {
                let found = quantile_ms(&histogram.counts().collect(), quantile).unwrap();
                assert!((found * 1e3 / micros[rank] as f64 - 1.0).abs() < 0.02, "{scale}: {found}");
            }
        }
        FineHistogram::default().observe(Duration::MAX);
        assert_eq!(quantile_ms(&BTreeMap::new(), 0.5), None);
    }
}
