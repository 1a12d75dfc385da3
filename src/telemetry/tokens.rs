//! `seawall_tokens_total`, the one metric with label values from requests. So they are bounded:
//! only a call that succeeded adds one, and past the limits below each becomes `other`.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    str,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use smallvec::SmallVec;
use strum::{EnumCount, VariantArray};

use super::Scrape;
use crate::classify::{TokenKind, Usage};

/// For each label of an upstream.
const MAX_VALUES: usize = 100;
/// Combinations of values, for each upstream.
const MAX_SERIES: usize = 500;
/// In bytes. A model may be named by a long path.
const MAX_LENGTH: usize = 200;
const OTHER: &str = "other";
const ABSENT: &str = "none";

/// Each name, with what the request holds for it. The model comes first.
pub type TokenLabels<'l> = SmallVec<[(&'l str, Option<Cow<'l, [u8]>>); 2]>;

/// One upstream's.
#[derive(Default)]
pub struct TokenMetrics(Mutex<SeriesTable>);

#[derive(Default)]
struct SeriesTable {
    series: HashMap<Box<[u8]>, Arc<TokenSeries>>,
    /// By label.
    values: HashMap<String, HashSet<String>>,
}

pub struct TokenSeries {
    /// The model first.
    labels: Vec<(String, String)>,
    counts: [AtomicU64; TokenKind::COUNT],
}

impl TokenMetrics {
    /// The series with just these labels, if a call has made it.
    pub fn known(&self, labels: &TokenLabels) -> Option<Arc<TokenSeries>> {
        let key = key(labels
            .iter()
            .map(|(name, value)| (*name, value.as_deref().unwrap_or(ABSENT.as_bytes()))));
        self.0.lock().series.get(&*key).cloned()
    }

    pub fn series(&self, labels: &TokenLabels, has_succeeded: bool) -> Arc<TokenSeries> {
        let mut labels =
            Vec::from_iter(labels.iter().map(|(name, it)| (*name, text(it.as_deref()))));
        let key =
            |labels: &[(&str, &str)]| key(labels.iter().map(|(name, it)| (*name, it.as_bytes())));
        let mut table = self.0.lock();
        let has_room = table.series.len() < MAX_SERIES;
        for (name, value) in labels.iter_mut().filter(|(_, it)| ![ABSENT, OTHER].contains(it)) {
            let known = table.values.entry((*name).to_owned()).or_default();
            if has_succeeded && has_room && known.len() < MAX_VALUES {
                known.insert((*value).to_owned());
            } else if !known.contains(*value) {
                *value = OTHER;
            }
        }
        if !has_room && !table.series.contains_key(&*key(&labels)) {
            labels.iter_mut().for_each(|(_, value)| *value = OTHER);
        }
        let series = table.series.entry(key(&labels)[..].into()).or_insert_with(|| {
            let labels = labels.iter().map(|&(name, value)| (name.into(), value.into())).collect();
            Arc::new(TokenSeries { labels, counts: Default::default() })
        });
        Arc::clone(series)
    }

    pub fn add_to(&self, scrape: &mut Scrape, upstream: &str) {
        for series in self.all() {
            for (kind, count) in series.by_kind() {
                let own = series.labels.iter().map(|(name, value)| (&**name, &**value));
                let labels = Vec::from_iter(own.chain([("kind", kind), ("upstream", upstream)]));
                scrape.counter("seawall_tokens_total", "Tokens that calls used.", &labels, count);
            }
        }
    }

    /// By model, then by kind.
    pub fn by_model(&self) -> BTreeMap<String, BTreeMap<String, u64>> {
        let mut models = BTreeMap::<_, BTreeMap<_, _>>::new();
        for series in self.all() {
            let Some((_, model)) = series.labels.first() else { continue };
            let kinds = models.entry(model.clone()).or_default();
            series.by_kind().for_each(|(kind, n)| *kinds.entry(kind.to_owned()).or_default() += n);
        }
        models
    }

    /// Copied, so that no call waits for a scrape.
    fn all(&self) -> Vec<Arc<TokenSeries>> {
        self.0.lock().series.values().cloned().collect()
    }
}

impl TokenSeries {
    pub fn add(&self, usage: &Usage) {
        for &kind in TokenKind::VARIANTS.iter().filter(|&&kind| usage[kind] > 0) {
            self.counts[kind as usize].fetch_add(usage[kind], Relaxed);
        }
    }

    fn by_kind(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let kinds = TokenKind::VARIANTS.iter();
        kinds.map(|&kind| (kind.into(), self.counts[kind as usize].load(Relaxed)))
    }
}

fn text(value: Option<&[u8]>) -> &str {
    match value {
        None | Some([]) => ABSENT,
        Some(value) if value.len() > MAX_LENGTH || value.iter().any(u8::is_ascii_control) => OTHER,
        Some(value) => str::from_utf8(value).unwrap_or(OTHER),
    }
}

fn key<'l>(labels: impl Iterator<Item = (&'l str, &'l [u8])>) -> SmallVec<[u8; 128]> {
    let mut key = SmallVec::new();
    for (name, value) in labels {
        for part in [name.as_bytes(), value] {
            key.extend_from_slice(&part.len().to_le_bytes());
            key.extend_from_slice(part);
        }
    }
    key
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labelled(metrics: &TokenMetrics, values: [&str; 2], has_succeeded: bool) -> String {
        let labels = ["model", "team"].into_iter().zip(values.map(|it| Some(it.as_bytes().into())));
        let series = metrics.series(&labels.collect(), has_succeeded);
        Vec::from_iter(series.labels.iter().map(|(_, value)| &**value)).join(" ")
    }

    #[test]
    fn only_a_success_adds_a_value() {
        let metrics = TokenMetrics::default();
        assert_eq!(labelled(&metrics, ["m", ""], false), "other none");
        assert_eq!(labelled(&metrics, ["m", "a\n"], true), "m other");
        assert_eq!(labelled(&metrics, ["m", "a"], false), "m other");
    }

    #[test]
    fn values_and_their_combinations_are_bounded() {
        let metrics = TokenMetrics::default();
        for team in 0..MAX_VALUES {
            labelled(&metrics, ["m", &team.to_string()], true);
        }
        assert_eq!(labelled(&metrics, ["m", "late"], true), "m other");
        for number in 0..10_000 {
            labelled(&metrics, [&(number / 100).to_string(), &(number % 100).to_string()], true);
        }
        assert_eq!(metrics.all().len(), MAX_SERIES + 1);
        assert_eq!(labelled(&metrics, ["m", "7"], true), "m 7");
    }
}
