//! Recent writes that are matched by content, so that no record is taken for two of them.
//!
//! A *twin* is another write whose record could pass for this one's. One that was answered rules
//! out just the record that it was given. One that is under way, or whose reply was lost too, rules
//! out all: a single record could be either's. In bounded memory, where forgetting rules out all too.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::classify::Likeness;

/// How long after its send ended a write may still be carried out.
pub const MAX_COMMIT_DELAY: Duration = Duration::from_secs(60);
/// A record from this long before a send can seem to follow it, as both clocks are read in seconds.
const CLOCK_SLACK: Duration = Duration::from_secs(3);
const MAX_ENDED: usize = 32_768;
/// Of one write's twins, the most that another replica is told of one by one.
const MAX_REPORTED: usize = 64;

#[derive(Default)]
pub struct Twins {
    open: HashMap<u64, Likeness>,
    ended: VecDeque<EndedWrite>,
    /// A write sent before this may have a twin that is forgotten.
    blind_until: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
pub struct ContentWrite {
    /// Random, so that it differs between replicas.
    pub number: u64,
    pub likeness: Likeness,
    pub sent_at: Instant,
}

/// A twin, as one replica tells another of it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TwinReport {
    record: Option<u64>,
}

struct EndedWrite {
    number: u64,
    likeness: Likeness,
    at: Instant,
    /// `None` if it may have made a record whose id is not known.
    record: Option<u64>,
}

impl EndedWrite {
    fn matters_until(&self) -> Instant {
        self.at
            + CLOCK_SLACK
            + if self.record.is_some() { Duration::ZERO } else { MAX_COMMIT_DELAY }
    }
}

impl Twins {
    pub fn begin(&mut self, write: &ContentWrite) {
        self.open.insert(write.number, write.likeness);
    }

    /// For a write that surely made no record.
    pub fn withdraw(&mut self, write: &ContentWrite) {
        self.open.remove(&write.number);
    }

    pub fn end(&mut self, write: &ContentWrite, record: Option<u64>, at: Instant) {
        self.withdraw(write);
        if self.ended.len() == MAX_ENDED {
            let forgotten = self.ended.pop_front();
            self.blind_until = self.blind_until.max(forgotten.map(|it| it.matters_until()));
        }
        let ContentWrite { number, likeness, .. } = *write;
        self.ended.push_back(EndedWrite { number, likeness, at, record });
    }

    /// The one of the matching `records` that is this write's, if that is certain.
    pub fn only_candidate(
        &self,
        write: &ContentWrite,
        records: &[u64],
        peers: &[TwinReport],
    ) -> Option<u64> {
        let is_doubted =
            self.twins_of(write).chain(peers.iter().copied()).any(|it| it.record.is_none());
        let given =
            || self.ended.iter().map(|it| it.record).chain(peers.iter().map(|it| it.record));
        let mut free = records.iter().filter(|id| !given().any(|given| given == Some(**id)));
        free.next().copied().filter(|_| !is_doubted && free.next().is_none())
    }

    /// Gives a record to a write whose reply was lost.
    pub fn give(&mut self, write: &ContentWrite, record: u64, now: Instant) {
        self.ended.retain(|it| it.number != write.number);
        self.end(write, Some(record), now);
    }

    pub fn has_twin(&self, write: &ContentWrite) -> bool {
        self.twins_of(write).next().is_some()
    }

    /// For a write of another replica's.
    pub fn report(&self, write: &ContentWrite) -> Vec<TwinReport> {
        let mut twins = Vec::from_iter(self.twins_of(write).take(MAX_REPORTED + 1));
        twins.iter_mut().skip(MAX_REPORTED).for_each(|more| more.record = None);
        twins
    }

    fn twins_of(&self, &write: &ContentWrite) -> impl Iterator<Item = TwinReport> {
        let open = self.open.iter().map(|(number, likeness)| (*number, likeness, None));
        let ended = self.ended.iter().filter(move |it| it.matters_until() > write.sent_at);
        let known = open.chain(ended.map(|it| (it.number, &it.likeness, it.record)));
        let is_twin = move |(number, likeness, _): &(u64, &Likeness, _)| {
            *number != write.number && likeness.is_twin_of(&write.likeness)
        };
        let forgotten = (self.blind_until > Some(write.sent_at)).then_some(None);
        known
            .filter(is_twin)
            .map(|(.., record)| record)
            .chain(forgotten)
            .map(|record| TwinReport { record })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(number: u64, field: u32, sent_at: Instant) -> ContentWrite {
        let likeness = serde_json::json!({ "list": 1, "fields": [field, 0, 0, 0, 0, 0, 0] });
        ContentWrite { number, likeness: serde_json::from_value(likeness).unwrap(), sent_at }
    }

    #[test]
    fn a_lost_twin_rules_out_every_record_until_it_has_its_own_or_is_long_past() {
        let (mut twins, t0) = (Twins::default(), Instant::now());
        let (lost, own) = (write(1, 7, t0), write(2, 7, t0));
        twins.end(&lost, None, t0);
        assert_eq!(twins.only_candidate(&own, &[10], &[]), None);
        assert_eq!(twins.only_candidate(&write(3, 0, t0), &[10], &[]), None);
        assert_eq!(twins.only_candidate(&write(4, 8, t0), &[10], &[]), Some(10));
        assert_eq!(
            twins.only_candidate(&write(5, 7, t0 + 2 * MAX_COMMIT_DELAY), &[10], &[]),
            Some(10)
        );

        twins.give(&lost, 10, t0);
        assert_eq!(twins.only_candidate(&own, &[10], &[]), None);
        assert_eq!(twins.only_candidate(&own, &[10, 11], &[]), Some(11));
        assert_eq!(twins.only_candidate(&own, &[10, 11, 12], &[]), None);
        assert_eq!(Twins::default().only_candidate(&own, &[10, 11], &twins.report(&own)), Some(11));
    }

    #[test]
    fn memory_is_bounded_and_what_is_forgotten_counts_as_a_twin() {
        let (mut twins, t0) = (Twins::default(), Instant::now());
        (0..=MAX_ENDED as u64)
            .for_each(|number| twins.end(&write(number, 7, t0), Some(number), t0));
        assert_eq!(twins.ended.len(), MAX_ENDED);
        assert_eq!(twins.only_candidate(&write(u64::MAX, 8, t0), &[0], &[]), None);
        assert_eq!(twins.only_candidate(&write(u64::MAX, 8, t0 + CLOCK_SLACK), &[0], &[]), Some(0));
    }
}
