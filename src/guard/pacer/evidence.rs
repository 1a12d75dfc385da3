//! Tells a limit from chance, by a scope's latest throttles alone.
//!
//! A provider that is short of capacity throttles a share of calls whatever their rate, and
//! holding calls back would only delay them. A limit leaves one of two marks that chance does not.

use std::{collections::VecDeque, ops::RangeInclusive};

use super::{SURE_RUN, Sent, Throttle, seconds_between};
use crate::{
    guard::{
        Allowance, Footprint, MAX_PRESUMED_SHARE, MIN_RUN, Trait, Traits, blame::tally,
        chance_of_run,
    },
    policy::Unit,
};

const MAX_THROTTLES: usize = 64;
/// The chance below which a run of throttles is taken for a limit.
const SIGNIFICANCE: f64 = 1e-4;
/// The same under a pace, where there is other evidence already.
const RARE_RUN: f64 = 3e-4;
/// As the negative logarithm of a chance. It is tested at each throttle and for each length.
const MIN_SURPRISE: f64 = 12.0;
/// The latest throttles, which say which calls are to blame.
const RECENT: usize = 24;
/// The throttles that must lie on one line. The longer they go on, the likelier that is by chance.
const LINE_POINTS: RangeInclusive<usize> = 24..=32;
/// Fewer accepted sends show no rate.
const MIN_ACCEPTED: f64 = 12.0;
/// How far the time of a send may be from that of its arrival, in seconds.
const JITTER: f64 = 0.002;

#[derive(Debug, Default)]
pub(super) struct Throttles {
    /// In the order sent. A send between them counts as accepted, though its answer may be far off.
    sends: VecDeque<(Sent, Blamed)>,
    /// The latest sends that have not been throttled, by their serial numbers. One that failed in
    /// another way has no traits.
    others: VecDeque<(u64, Option<Traits>)>,
}

#[derive(Clone, Copy, Debug)]
struct Blamed {
    traits: Traits,
    is_repeat: bool,
}

impl Throttles {
    pub fn add(&mut self, throttle: &Throttle) {
        let Throttle { sent, traits, is_repeat, .. } = *throttle;
        self.others.retain(|(serial, _)| *serial != sent.serial());
        let place = self.sends.partition_point(|(earlier, _)| earlier.serial() < sent.serial());
        self.sends.insert(place, (sent, Blamed { traits, is_repeat }));
        if self.sends.len() > MAX_THROTTLES {
            self.sends.pop_front();
        }
    }

    pub fn note_send(&mut self, sent: Sent, traits: Traits) {
        self.others.truncate(MAX_THROTTLES - 1);
        self.others.push_front((sent.serial(), Some(traits)));
    }

    pub fn note_failure(&mut self, sent: Sent) {
        if let Some((_, traits)) = self.others.iter_mut().find(|it| it.0 == sent.serial()) {
            *traits = None;
        }
    }

    /// Of the latest that fit `pins`.
    pub fn footprint(&self, pins: &Traits) -> Footprint {
        let traits = self.sends.iter().rev().map(|(_, blamed)| blamed.traits);
        let latest = traits.filter(|it| it.fit(pins)).take(RECENT);
        // Among so many, one may well be there by chance.
        let min_times = if latest.clone().count() == RECENT { 2 } else { 1 };
        Footprint::beside(&self.always_throttled(), latest, min_times)
    }

    /// The requests that were throttled in several calls, and accepted in none.
    fn always_throttled(&self) -> Vec<u32> {
        let last = self.sends.back().map_or(0, |(sent, _)| sent.serial());
        let accepted = self.others.iter().filter(|it| it.0 < last).filter_map(|it| it.1);
        let is_accepted = |request| accepted.clone().any(|it| it.get(Trait::Request) == request);
        let firsts = self.sends.iter().filter(|(_, it)| !it.is_repeat).map(|(_, it)| it.traits);
        let mut requests = tally(firsts, Trait::Request);
        requests.retain(|&(times, request)| times > 1 && !is_accepted(Some(request)));
        requests.into_iter().map(|(_, request)| request).collect()
    }

    /// Compares the latest calls that were throttled, each once, with the sends between them.
    pub fn pin(&self, pins: &mut Traits) {
        let firsts = self.sends.iter().rev().filter(|(_, it)| !it.is_repeat).take(RECENT);
        let serial = |it: Option<&(Sent, _)>| it.map_or(0, |(sent, _)| sent.serial());
        let span = serial(firsts.clone().last())..serial(self.sends.back());
        let accepted = self.others.iter().filter(|(serial, _)| span.contains(serial));
        pins.pin(
            &Vec::from_iter(firsts.map(|(_, it)| it.traits)),
            &Vec::from_iter(accepted.filter_map(|it| it.1)),
        );
    }

    /// How many sends in a row were throttled, up to the latest that was.
    pub fn run(&self) -> usize {
        let last = self.sends.back().map_or(0, |(sent, _)| sent.serial());
        self.sends
            .iter()
            .rev()
            .zip(0..)
            .take_while(|((it, _), back)| it.serial() + back == last)
            .count()
    }

    /// Whether the latest run is more than chance, by how the sends before it fared since `from`.
    pub fn run_is_rare(&self, from: Sent) -> bool {
        let run = self.run();
        self.sends.get(self.sends.len() - run).is_some_and(|&(first, _)| {
            let sent = first.serial().saturating_sub(from.serial());
            let throttled = sent.saturating_sub(self.accepted(from, first, Unit::Requests) as u64);
            chance_of_run(run as u32, throttled, sent) < RARE_RUN
        })
    }

    /// Whether they are few yet, and the first came when the scope had sent about the whole limit.
    /// Sends then count it down, though none of their answers has come.
    pub fn just_began_at(&self, limit: &Allowance) -> bool {
        let Some(((first, _), size)) = self.sends.front().zip(limit.limit) else { return false };
        let used = first.before.measured_in(limit.unit);
        self.sends.len() < SURE_RUN && (size..size.saturating_mul(2)).contains(&used)
    }

    /// The first mark: so many of the latest sends were throttled that chance is no explanation.
    /// Chance is thought to throttle half at most, or `noise` if it has been seen to do more.
    pub fn are_too_many(&self, noise: f64) -> bool {
        let Some((last, _)) = self.sends.back() else { return false };
        let chance = noise.max(MAX_PRESUMED_SHARE);
        self.sends.iter().rev().zip(1..).any(|((first, _), throttled): (_, u32)| {
            let sent = (last.serial() - first.serial() + 1) as f64;
            let share = f64::from(throttled) / sent;
            // The Chernoff bound on a binomial tail.
            let part = |seen: f64, expected: f64| {
                if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 }
            };
            let surprise = sent * (part(share, chance) + part(1.0 - share, 1.0 - chance));
            let is_first_run =
                throttled as usize == self.sends.len() && share == 1.0 && throttled >= MIN_RUN;
            share > chance && surprise > MIN_SURPRISE
                || is_first_run && chance_of_run(throttled, 0, first.serial()) < SIGNIFICANCE
        })
    }

    /// How often chance throttles: the share of accepted sends that a throttle followed. So a run,
    /// as in an outage or a spent window, counts once.
    pub fn noise(&self) -> f64 {
        let serials = || self.sends.iter().map(|(sent, _)| sent.serial());
        let gaps = serials().zip(serials().skip(1)).map(|(a, b)| b.saturating_sub(a + 1));
        let (runs, accepted) = gaps.fold((0, 0), |(runs, all), gap| (runs + gap.min(1), all + gap));
        runs as f64 / accepted.max(1) as f64
    }

    /// Whether the latest were all of this call's credential and endpoint.
    pub fn are_like(&self, call: &Traits) -> bool {
        let mut latest = self.sends.iter().rev().take(RECENT);
        latest.all(|(_, it)| it.traits.may_share(call, &[Trait::Credential, Trait::Endpoint]))
    }

    /// Calls a second among the throttles.
    pub fn accepted_rate(&self) -> Option<f64> {
        let (&(first, _), &(last, _)) = self.sends.front().zip(self.sends.back())?;
        let failed =
            self.others.iter().filter(|it| it.0 > first.serial() && it.1.is_none()).count();
        let accepted = self.accepted(first, last, Unit::Requests) - 1.0 - failed as f64;
        (accepted >= MIN_ACCEPTED)
            .then(|| accepted / seconds_between(first.at, last.at).max(JITTER))
    }

    /// The second mark: a token bucket is empty at each throttle, so what it has accepted by then
    /// rises in a straight line with time.
    pub fn lie_on_a_line(&self) -> bool {
        let count = self.sends.len().clamp(*LINE_POINTS.start(), *LINE_POINTS.end());
        let Some(start) = self.sends.len().checked_sub(count) else { return false };
        let first = self.sends[start].0;
        let points = (0..count).map(|index| {
            let sent = self.sends[start + index].0;
            (
                seconds_between(first.at, sent.at),
                (sent.serial() - first.serial()) as f64 - index as f64,
            )
        });
        let (span, accepted) = points.clone().next_back().unwrap_or_default();
        let rate = accepted / span.max(JITTER);
        let (low, high) = points.fold((0.0_f64, 0.0_f64), |(low, high), (at, accepted)| {
            (low.min(accepted - rate * at), high.max(accepted - rate * at))
        });
        // Rare throttles cost too little to be worth a pace.
        (4.0..4.0 * count as f64).contains(&accepted)
            && high - low <= 1.25 + (rate * JITTER).min(0.5)
    }

    /// What was accepted between two sends, in `unit`.
    pub fn accepted(&self, from: Sent, to: Sent, unit: Unit) -> f64 {
        let is_between = |sent: &&Sent| (from.serial()..to.serial()).contains(&sent.serial());
        let throttled = self.sends.iter().map(|(sent, _)| sent).filter(is_between);
        let throttled: u64 = throttled.map(|sent| sent.cost.measured_in(unit)).sum();
        let sent = to.before.measured_in(unit).saturating_sub(from.before.measured_in(unit));
        sent.saturating_sub(throttled) as f64
    }
}
