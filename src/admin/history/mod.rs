//! The last ten minutes of each upstream's traffic, in steps of five seconds.
//!
//! Each step is the difference between two snapshots of the upstream's counters, so calls pay
//! nothing for it. A step in which an upstream had no calls costs one sum and takes no memory.

mod tally;

use std::{
    collections::{HashMap, VecDeque},
    ops::RangeInclusive,
    sync::{Arc, Weak},
    time::Duration,
};

use indexmap::IndexMap;
use parking_lot::Mutex;
pub use tally::Tally;
use tokio::time::{Instant, interval_at};

use super::off_thread;
use crate::{
    proxy::{Proxy, Snapshot, UpstreamState},
    telemetry::{Counter, CounterSnapshot},
};

pub(super) const STEP: Duration = Duration::from_secs(5);
pub(super) const STEPS: u64 = 120;

#[derive(Default)]
pub struct History {
    /// The number of the step that is still filling.
    current: u64,
    upstreams: HashMap<Arc<str>, Series>,
}

#[derive(Default)]
struct Series {
    /// An upstream that is removed and added again has new counters.
    state: Weak<UpstreamState>,
    activity: u64,
    totals: IndexMap<Counter, u64>,
    /// Each step's number, and by how much the counters at these places in `totals` rose in it.
    steps: VecDeque<(u64, Vec<(usize, u64)>)>,
}

pub(super) async fn keep(history: Arc<Mutex<History>>, proxy: Arc<Proxy>) {
    let mut steps = interval_at(Instant::now() + STEP, STEP);
    loop {
        steps.tick().await;
        let (history, proxy) = (Arc::clone(&history), Arc::clone(&proxy));
        if let Some(mut history) = history.try_lock()
            && !history.is_behind(&proxy.snapshot())
        {
            history.current += 1;
            continue;
        }
        let end_step = move || {
            let mut history = history.lock();
            history.catch_up(&proxy.snapshot());
            history.current += 1;
        };
        let _ = off_thread(end_step).await;
    }
}

impl History {
    /// Adds what has been counted since the last look to the current step.
    pub fn catch_up(&mut self, snapshot: &Snapshot) {
        self.upstreams.retain(|name, series| {
            let live = snapshot.upstream(name);
            live.is_some_and(|live| series.state.ptr_eq(&Arc::downgrade(&live.state)))
        });
        for state in snapshot.upstreams().map(|upstream| &upstream.state) {
            let new = || Series { state: Arc::downgrade(state), ..Series::default() };
            let series = self.upstreams.entry(Arc::clone(&state.name)).or_insert_with(new);
            let activity = state.metrics.activity();
            if std::mem::replace(&mut series.activity, activity) != activity {
                series.record(self.current, state.metrics.snapshot());
            }
        }
    }

    /// The sum of the steps of these ages. The current step's is 0.
    pub fn tally(&self, upstream: &str, ages: RangeInclusive<u64>) -> Tally {
        let mut tally = Tally::default();
        self.visit(upstream, ages, |_, counter, rise| tally.add(counter, rise));
        tally
    }

    /// [`STEPS`] of them, the current one last.
    pub fn tallies(&self, upstream: &str) -> Vec<Tally> {
        let mut tallies = vec![Tally::default(); STEPS as usize];
        self.visit(upstream, 0..=STEPS - 1, |age, counter, rise| tallies[age].add(counter, rise));
        tallies.reverse();
        tallies
    }

    /// The age of the last step in which anything was counted, if that is still kept.
    pub fn quiet_for(&self, upstream: &str) -> Option<u64> {
        let (last, _) = self.upstreams.get(upstream)?.steps.back()?;
        Some(self.current - last).filter(|&age| age < STEPS)
    }

    fn visit(
        &self,
        upstream: &str,
        ages: RangeInclusive<u64>,
        mut see: impl FnMut(usize, &Counter, u64),
    ) {
        let Some(series) = self.upstreams.get(upstream) else { return };
        let aged = series.steps.iter().map(|(step, rises)| (self.current - step, rises));
        for (age, rises) in aged.filter(|(age, _)| ages.contains(age)) {
            for &(place, rise) in rises {
                if let Some((counter, _)) = series.totals.get_index(place) {
                    see(age as usize, counter, rise);
                }
            }
        }
    }

    fn is_behind(&self, snapshot: &Snapshot) -> bool {
        snapshot.upstreams().any(|upstream| {
            let seen = self.upstreams.get(&upstream.state.name).map_or(0, |it| it.activity);
            seen != upstream.state.metrics.activity()
        })
    }
}

impl Series {
    fn record(&mut self, step: u64, totals: CounterSnapshot) {
        self.steps.retain(|(old, _)| old + STEPS >= step);
        let open = self.steps.pop_back_if(|(last, _)| *last == step);
        let mut rises = HashMap::<_, _>::from_iter(open.into_iter().flat_map(|(_, rises)| rises));
        for (counter, total) in totals {
            let (place, before) = self.totals.insert_full(counter, total);
            if let rise @ 1.. = total.saturating_sub(before.unwrap_or(0)) {
                *rises.entry(place).or_default() += rise;
            }
        }
        self.steps.push_back((step, rises.into_iter().collect()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Class;

    #[test]
    fn puts_each_rise_in_its_step_and_forgets_the_old() {
        let mut history = History::default();
        for (step, total) in [(0, 1000), (200, 1005), (200, 1007), (202, 1008)] {
            history.current = step;
            let series = history.upstreams.entry("mail".into()).or_default();
            series.record(step, [(Counter::Calls(Class::Success), total)].into());
        }
        history.current = 203;

        let calls = Vec::from_iter(history.tallies("mail").iter().map(Tally::all_calls));
        assert_eq!((calls.len(), &calls[115..]), (120, &[0, 7, 0, 1, 0][..]));
        assert_eq!([1, 2, 3].map(|steps| history.tally("mail", 0..=steps).all_calls()), [1, 1, 8]);
        assert_eq!(history.upstreams["mail"].steps.len(), 2);
        assert_eq!(history.quiet_for("mail"), Some(1));
        history.current += STEPS;
        assert_eq!(history.quiet_for("mail"), None);
    }
}
