//! Finds out whether several credentials, or several endpoints, share one limit.
//!
//! Under a limit of its own, a credential is throttled when it has just been busy, or whenever it
//! sends. Under a shared one, who sends makes no difference. So a z-test compares throttled and
//! accepted sends, in how much of the traffic just before them was their own credential's.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::RETENTION;
use crate::guard::{MIN_RUN, z_score};

const MAX_SENDS: usize = 384;
/// The numbers of earlier sends that are looked at, for limits of different lengths.
const LOOKBACKS: [usize; 3] = [6, 24, 96];
/// The test is repeated after so many throttles, and no sooner than this.
const TEST_EVERY: u32 = 4;
const MIN_TEST_GAP: Duration = Duration::from_millis(50);
/// A limit is shared if so many sends of each outcome differ by less than this score.
const SHARED_SAMPLES: usize = 24;
const SHARED_Z: f64 = 1.5;
/// Limits are separate if so many differ by more than this. That is remembered for a while.
const SEPARATE_SAMPLES: usize = 8;
const SEPARATE_Z: f64 = 3.5;
const SEPARATE_LASTS: Duration = Duration::from_secs(10);
const MAX_MEMBERS: usize = 256;

/// What keeps pacers apart: a hash of the throttle scope, and one of the endpoint.
pub type PacerKey = [u64; 2];

#[derive(Debug)]
pub struct Sharing {
    sends: VecDeque<LoggedSend>,
    /// The number of the send in `sends[0]`.
    front: u64,
    /// For each part of the key.
    verdicts: [Verdict; 2],
    last_at_limit: Instant,
    last_test: Instant,
    untested: u32,
}

#[derive(Clone, Copy, Debug)]
struct LoggedSend {
    key: PacerKey,
    is_repeat: bool,
    /// A send counts as accepted until its throttle comes.
    is_throttled: bool,
    /// It was throttled, and a limit was reported spent or is in evidence.
    is_at_limit: bool,
}

#[derive(Debug, Default)]
enum Verdict {
    #[default]
    Unknown,
    SeparateUntil(Instant),
    /// Only by those that have met the limit, so that a rare caller with its own is left alone.
    SharedBy(Vec<u64>),
    /// Even callers that have sent nothing of late meet it.
    SharedByAll,
}

impl Sharing {
    pub fn new(now: Instant) -> Self {
        let (sends, verdicts) = Default::default();
        Self { sends, front: 0, verdicts, last_at_limit: now, last_test: now, untested: 0 }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now > self.last_at_limit + RETENTION
    }

    /// The key with 0 for each part in which it shares a limit.
    pub fn widen(&self, key: PacerKey) -> PacerKey {
        [0, 1].map(|part| match &self.verdicts[part] {
            Verdict::SharedBy(members) if members.contains(&key[part]) => 0,
            Verdict::SharedByAll => 0,
            _ => key[part],
        })
    }

    /// Gives the send's number.
    pub fn sent(&mut self, key: PacerKey, is_repeat: bool) -> u64 {
        if self.sends.len() == MAX_SENDS {
            self.sends.pop_front();
            self.front += 1;
        }
        self.sends.push_back(LoggedSend {
            key,
            is_repeat,
            is_throttled: false,
            is_at_limit: false,
        });
        self.front + self.sends.len() as u64 - 1
    }

    /// True if a limit that seemed shared is not.
    pub fn throttled(&mut self, now: Instant, number: Option<u64>, is_at_limit: bool) -> bool {
        if is_at_limit {
            self.last_at_limit = now;
        }
        let index = number.and_then(|it| it.checked_sub(self.front)).map(|it| it as usize);
        let Some(index) = index.filter(|&it| it < self.sends.len()) else { return false };
        (self.sends[index].is_throttled, self.sends[index].is_at_limit) = (true, is_at_limit);
        self.untested += 1;
        if self.untested < TEST_EVERY || now < self.last_test + MIN_TEST_GAP {
            return false;
        }
        (self.untested, self.last_test) = (0, now);
        // Later sends may yet be throttled.
        let sends = &self.sends.make_contiguous()[..=index];
        let mut has_split = false;
        for (part, verdict) in self.verdicts.iter_mut().enumerate() {
            let was_shared = verdict.is_shared();
            *verdict = std::mem::take(verdict).revised(now, sends, part);
            has_split |= was_shared && !verdict.is_shared();
        }
        has_split
    }
}

impl Verdict {
    fn is_shared(&self) -> bool {
        matches!(self, Self::SharedBy(_) | Self::SharedByAll)
    }

    fn revised(self, now: Instant, sends: &[LoggedSend], part: usize) -> Self {
        if matches!(self, Self::SeparateUntil(end) if now < end) {
            return self;
        }
        let throttled = sends.iter().filter(|it| it.is_throttled).count();
        let (samples, score) = (throttled.min(sends.len() - throttled), difference(sends, part));
        if samples >= SEPARATE_SAMPLES && score > SEPARATE_Z {
            return Self::SeparateUntil(now + SEPARATE_LASTS);
        }
        let mut members = match self {
            Self::SharedByAll => return self,
            Self::SharedBy(members) => members,
            _ if samples >= SHARED_SAMPLES && score < SHARED_Z => Vec::new(),
            _ => return Self::Unknown,
        };
        let mut strangers = 0;
        for (index, send) in sends.iter().enumerate().filter(|(_, it)| it.is_at_limit) {
            let is_new = sends[..index].iter().all(|it| it.key[part] != send.key[part]);
            strangers += u32::from(is_new && index >= LOOKBACKS[1]);
            members.push(send.key[part]);
        }
        members.sort_unstable();
        members.dedup();
        match members.len() {
            count if count > MAX_MEMBERS || strangers >= MIN_RUN => Self::SharedByAll,
            0 | 1 => Self::Unknown,
            _ => Self::SharedBy(members),
        }
    }
}

/// The highest score among the ways in which a separate limit would show.
fn difference(sends: &[LoggedSend], part: usize) -> f64 {
    let score = |lookback, of_accepted: bool| {
        let mut samples = [Vec::new(), Vec::new()];
        // A retry follows a send of its own whatever the limit, though not an accepted one.
        for (index, send) in sends.iter().enumerate().filter(|(_, it)| of_accepted || !it.is_repeat)
        {
            let earlier =
                sends[..index].iter().rev().filter(|it| !(of_accepted && it.is_throttled));
            let (own, all) = earlier.take(lookback).fold((0, 0), |(own, all), it| {
                (own + u32::from(it.key[part] == send.key[part]), all + 1)
            });
            let share = (all > 0).then(|| f64::from(own) / f64::from(all));
            samples[usize::from(send.is_throttled)].extend(share);
        }
        z_score(&samples[1], &samples[0])
    };
    // A caller that is never accepted has less of what was accepted, and not more.
    let scores = LOOKBACKS.map(|it| score(it, false).max(score(it, true).abs()));
    scores.into_iter().fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays 100 calls a second for 4 s against token buckets that together take 50. Gives the
    /// number of pacers that the callers end with.
    fn pacers(seed: u64, callers: &[u64], bucket_of: fn(u64) -> usize, buckets: usize) -> usize {
        let (mut rng, mut now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let (mut sharing, mut tokens) = (Sharing::new(now), vec![0.0; buckets]);
        for _ in 0..400 {
            now += Duration::from_millis(10);
            tokens.iter_mut().for_each(|it| *it = f64::min(*it + 0.5 / buckets as f64, 3.0));
            let caller = *rng.choice(callers).unwrap();
            let (number, left) = (sharing.sent([caller, 1], false), &mut tokens[bucket_of(caller)]);
            if *left >= 1.0 {
                *left -= 1.0;
            } else {
                sharing.throttled(now, Some(number), true);
            }
        }
        let keys = callers.iter().map(|&caller| sharing.widen([caller, 1]));
        std::collections::BTreeSet::from_iter(keys).len()
    }

    #[test]
    fn callers_that_share_a_limit_get_one_pacer() {
        for callers in [vec![1, 2], vec![1, 1, 1, 2, 3], Vec::from_iter(1..1000)] {
            let found = (0..20).filter(|&seed| pacers(seed, &callers, |_| 0, 1) == 1).count();
            assert!(found >= 17, "{found} of 20 with {} callers", callers.len());
        }
    }

    #[test]
    fn callers_with_limits_of_their_own_keep_their_pacers() {
        for callers in [[1, 2, 3].as_slice(), &[1, 1, 1, 2, 2, 3]] {
            assert!((0..20).all(|seed| pacers(seed, callers, |it| it as usize - 1, 3) == 3));
        }
    }
}
