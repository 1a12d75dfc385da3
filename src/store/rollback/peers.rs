//! Which other replicas this one has seen, and when. Times are the numbers of its own beats.

use std::collections::{BTreeSet, VecDeque};

use tokio::time::Instant;

use super::Attestation;

const MAX_DEPARTURES: usize = 1024;

#[derive(Default)]
pub struct PeerLog {
    pub joined: Option<Instant>,
    /// The first and the last.
    pub beats: Option<(u64, u64)>,
    pub present: BTreeSet<String>,
    departures: VecDeque<Departure>,
    /// The latest departure for which there was no room.
    forgotten: u64,
}

struct Departure {
    owner: String,
    last_seen: u64,
    missed: u64,
}

impl PeerLog {
    /// `roster` is `None` if it has not changed since the last beat.
    pub fn note_beat(&mut self, beat: u64, roster: Option<Vec<String>>) {
        self.joined.get_or_insert_with(Instant::now);
        let (first, last_seen) = self.beats.unwrap_or((beat, beat));
        self.beats = Some((first, beat));
        let Some(roster) = roster else { return };
        let before = std::mem::replace(&mut self.present, BTreeSet::from_iter(roster));
        let left = before.into_iter().filter(|owner| !self.present.contains(owner));
        self.departures.extend(left.map(|owner| Departure { owner, last_seen, missed: beat }));
        for dropped in self.departures.drain(..self.departures.len().saturating_sub(MAX_DEPARTURES))
        {
            self.forgotten = dropped.missed;
        }
    }

    /// Adds who may have written after `kept`, when the data's own roster was `roster`.
    pub fn testify(&self, kept: u64, roster: &[String], to: &mut Attestation) {
        to.beats = self.beats;
        let Some((first, _)) = self.beats.filter(|(_, last)| *last > kept) else { return };
        to.newcomers.extend(self.present.iter().filter(|it| !roster.contains(it)).cloned());
        if first > kept {
            to.gone.extend(roster.iter().map(|owner| (owner.clone(), first)));
        }
        for Departure { owner, last_seen, missed } in &self.departures {
            if *last_seen > kept || *missed > kept && roster.contains(owner) {
                to.gone.insert(owner.clone(), *missed);
            }
        }
        to.gone.retain(|owner, _| !self.present.contains(owner));
        to.forgotten = to.forgotten.max((self.forgotten > kept).then_some(self.forgotten));
    }
}
