//! Keeps the calls to an overloaded service within the concurrency learned for it.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{Candidate, Denied, Gate, Passage, Permit, Priority, traits};
use crate::{
    guard::{
        AdaptiveLimit, Blocked, Cost, Flight, FlightEnd, Footprint, Meter, Slowdowns, Trait,
        Traits, Triage, seconds, seconds_between,
    },
    policy::{Class, Effect},
    proxy::{Call, LiveRoute, attempt::Attempt},
    upstream::Fault,
};

/// The limit is for calls like those that queued, of the latest so many slow ones.
const MAX_SLOW_CALLS: usize = 64;
const MIN_MODELS_READ: usize = 12;
/// To learn a call's model costs a read of its body. So while all is well, reads are paced by
/// GCRA: one in this time for each so many bytes, with a burst for calls that come together.
const SAMPLE_GAP: Duration = Duration::from_millis(5);
const SAMPLE_BYTES: usize = 4096;
const SAMPLE_BURST: Duration = Duration::from_millis(100);
/// Calls that are set aside count as joining the line this far ahead, less their time of arrival.
const FAR_AHEAD: Duration = Duration::from_hours(50 * 365 * 24);

pub struct OverloadMeter {
    limit: AdaptiveLimit,
    epoch: Instant,
    /// Each with its latency.
    slow_calls: VecDeque<(f64, Traits)>,
    /// Of the slow calls, when the limit was set. Other calls are neither held nor counted.
    footprint: Footprint,
    /// Whether enough of those had their bodies read. If not, the footprint is drawn again.
    knows_models: bool,
    /// As they were when the limit was set.
    slowdowns: Slowdowns,
    next_sample: Instant,
}

/// An attempt's place among those that await their answer.
pub(super) struct Place {
    flight: Flight,
    traits: Traits,
    call_began: Instant,
    is_sent: bool,
    /// Set when another send of the call has won, so that this one is cancelled with its caller there.
    has_lost: Option<Arc<AtomicBool>>,
}

impl OverloadMeter {
    pub(super) fn new(epoch: Instant) -> Self {
        Self {
            limit: AdaptiveLimit::default(),
            epoch,
            slow_calls: VecDeque::new(),
            footprint: Footprint::ALL,
            knows_models: false,
            slowdowns: Slowdowns::default(),
            next_sample: epoch,
        }
    }

    /// `None` unless the service is overloaded.
    pub fn limit(&self, now: Instant) -> Option<u32> {
        self.limit.limit(self.time(now))
    }

    fn time(&self, at: Instant) -> f64 {
        seconds_between(self.epoch, at)
    }

    fn counts(&self, now: Instant, traits: &Traits) -> bool {
        self.limit(now).is_none() || self.footprint.covers(traits) && !self.slowdowns.spares(traits)
    }

    /// Whether to learn the model of a call with a body of this size.
    fn reads(&mut self, now: Instant, size: usize) -> bool {
        let is_due = now + SAMPLE_BURST >= self.next_sample;
        if is_due {
            self.next_sample =
                self.next_sample.max(now) + SAMPLE_GAP * (1 + size / SAMPLE_BYTES) as u32;
        }
        is_due || self.limit.is_suspicious()
    }

    fn finish(&mut self, now: Instant, place: &Place, end: FlightEnd) {
        let had_limit = self.limit(now).is_some();
        let latency = self.time(now) - place.flight.sent;
        if !had_limit && place.traits.get(Trait::Model).is_some() && !matches!(end, FlightEnd::Void)
        {
            self.slowdowns.note(place.traits, latency, self.limit.was_calm(place.flight));
        }
        if self.limit.finish(self.time(now), place.flight, end) {
            self.slow_calls.truncate(MAX_SLOW_CALLS - 1);
            self.slow_calls.push_front((latency, place.traits));
        } else if !self.limit.is_suspicious() {
            self.slow_calls.clear();
        }
        if !(had_limit && self.knows_models) && self.limit(now).is_some() {
            let queued = self.slowdowns.queued(self.slow_calls.iter().copied());
            let read = queued.iter().filter(|it| it.get(Trait::Model).is_some());
            self.knows_models = read.count() >= MIN_MODELS_READ;
            let footprint = Footprint::of(queued.iter().copied(), 1);
            self.footprint = footprint.without(Trait::Resource).without(Trait::Request);
        }
    }
}

impl Meter for OverloadMeter {
    type Receipt = Flight;

    fn take(&mut self, now: Instant, _: Cost) -> Result<Flight, Blocked> {
        let time = self.time(now);
        // Rounding must not make it `now` again.
        let ask_again = |at: f64| now + seconds(at - time).max(Duration::from_millis(1));
        self.limit.take(time).map_err(|at| Blocked::Until(ask_again(at)))
    }

    fn earliest(&self, now: Instant, _: Cost) -> Instant {
        now
    }

    fn is_at_rest(&self, _: Instant) -> bool {
        self.limit.is_idle()
    }
}

impl LiveRoute {
    /// The learned concurrency, while the route's service is overloaded.
    pub fn overload_limit(&self, now: Instant) -> Option<u32> {
        self.gates.overload.as_ref()?.read(|meter| meter.limit(now))
    }
}

impl Passage<'_> {
    pub(super) async fn take_place(&mut self, mut traits: Traits) -> Result<Option<Place>, Denied> {
        let (call, now, cost) = (self.call, self.now, self.cost);
        // A streamed request takes as long as its caller does, and another host is another service.
        let is_telling = call.payload.bytes().is_some()
            && call.host.as_ref().is_none_or(|host| *host == call.route.policy.target.authority);
        let Some(gate) = call.route.gates.overload.as_deref().filter(|_| is_telling) else {
            return Ok(None);
        };
        let size = call.payload.bytes().map_or(0, |body| body.len());
        let mut flight =
            gate.update(|it| (!it.reads(now, size)).then(|| it.take(now, cost).ok())?);
        if flight.is_none() {
            traits::add_body(&mut traits, call);
            if !gate.read(|meter| meter.counts(now, &traits)) {
                return Ok(None);
            }
            flight = gate.try_pass(now, cost);
        }
        let flight = match flight {
            Some(flight) => flight,
            None => {
                let result = call.wait_for(Box::pin(self.wait_for_place(gate))).await;
                (self.now, self.waited) = (Instant::now(), true);
                result.ok_or(Denied::Abandoned)?.ok_or(Denied::Slots)?
            }
        };
        Ok(Some(Place { flight, traits, call_began: call.began, is_sent: false, has_lost: None }))
    }

    async fn wait_for_place(&self, gate: &Gate<OverloadMeter>) -> Option<Flight> {
        let (call, policy) = (self.call, &self.call.route.policy);
        let mut deadline = call.wait_until();
        if call.effect() == Effect::None {
            // By then it would have timed out in the service's own queue, and gone to a fallback.
            let attempts = policy.timeout.attempt.saturating_mul(policy.retry.attempts);
            deadline = deadline.min(self.now + attempts.min(policy.timeout.total));
        }
        let max_waiting = policy.concurrency.as_ref()?.block.max_waiting as usize;
        let wait = |priority, began| {
            gate.wait(Candidate { priority, began, cost: self.cost, deadline }, max_waiting)
        };
        // What other callers have done says nothing of a call that has stated its needs.
        let is_usual = call.timeout.is_none() && !call.is_queued && call.priority != Priority::High;
        let age = || is_usual.then(|| seconds_between(call.began, Instant::now()));
        let mut triage = gate.update(|it| match call.priority {
            Priority::High => Triage::InTurn,
            _ => it.limit.triage_arrival(
                it.time(self.now),
                age(),
                seconds_between(self.now, deadline),
            ),
        });
        loop {
            triage = match triage {
                Triage::Refuse => return None,
                Triage::InTurn => {
                    let waiter = LineGuard::join(gate, call, false);
                    let flight = wait(call.priority, self.arrived).await.ok()?;
                    waiter.release();
                    match age().and_then(|age| gate.update(|it| it.limit.set_aside_in_turn(age))) {
                        Some(until) => Triage::SetAside(until),
                        None => return Some(flight),
                    }
                }
                Triage::SetAside(until) => {
                    let (waiter, epoch) =
                        (LineGuard::join(gate, call, true), gate.read(|it| it.epoch));
                    let last = wait(Priority::Low, epoch + (FAR_AHEAD - (call.began - epoch)));
                    let outlived = call.began + seconds(until) + Duration::from_millis(1);
                    if let Ok(result) = timeout_at(outlived, last).await {
                        return result.ok().inspect(|_| waiter.release());
                    }
                    waiter.release();
                    gate.update(|meter| meter.limit.note_waited(until));
                    Triage::InTurn
                }
            };
        }
    }
}

/// Counts a call in the line, and as a dropout unless it is released.
struct LineGuard<'g> {
    gate: &'g Gate<OverloadMeter>,
    is_set_aside: bool,
    is_released: bool,
}

impl<'g> LineGuard<'g> {
    fn join(gate: &'g Gate<OverloadMeter>, call: &Call, is_set_aside: bool) -> Self {
        gate.update(|meter| meter.limit.join_line(is_set_aside));
        // A pool's call leaves the line whenever another member takes it.
        Self { gate, is_set_aside, is_released: call.is_of_pool() }
    }

    fn release(mut self) {
        self.is_released = true;
    }
}

impl Drop for LineGuard<'_> {
    fn drop(&mut self) {
        let Self { gate, is_set_aside, is_released } = *self;
        gate.update(|it| it.limit.leave_line(it.time(Instant::now()), is_set_aside, !is_released));
    }
}

impl Permit {
    /// Every gate is passed, so the time from here on is the service's.
    pub(super) fn start_flight(&mut self, now: Instant, has_waited: bool) {
        let Some(place) = &mut self.place else { return };
        place.is_sent = true;
        if let Some(gate) = self.route.gates.overload.as_ref().filter(|_| has_waited) {
            place.flight.sent = gate.read(|meter| meter.time(now));
        }
    }

    /// A stream gives up its place here, as it begins: how long it runs says nothing of a queue.
    pub(super) fn end_flight(&mut self, call: &Call, attempt: &Attempt, now: Instant) {
        let end = match (&attempt.result, attempt.verdict.class) {
            _ if attempt.injected => FlightEnd::Void,
            _ if call.is_abandoned() && !call.is_queued => {
                FlightEnd::Left(seconds_between(call.began, now))
            }
            (Err(error), _) if error.fault == Fault::Timeout => FlightEnd::TimedOut,
            (Ok(_), Class::Success | Class::Business | Class::Permanent) => FlightEnd::Answered,
            _ => FlightEnd::Void,
        };
        let Some((mut place, gate)) = self.place.take().zip(self.route.gates.overload.as_ref())
        else {
            return;
        };
        if gate
            .update(|it| (!it.limit.is_suspicious()).then(|| it.finish(now, &place, end)))
            .is_none()
        {
            traits::add_body(&mut place.traits, call);
            gate.update(|meter| meter.finish(now, &place, end));
        }
    }

    pub fn enter_race(&mut self, is_decided: &Arc<AtomicBool>) {
        self.place.iter_mut().for_each(|place| place.has_lost = Some(Arc::clone(is_decided)));
    }

    /// For an attempt that had no end: it was not sent after all, or its caller left.
    pub(super) fn abandon_flight(&mut self) {
        let Some((place, gate)) = self.place.take().zip(self.route.gates.overload.as_ref()) else {
            return;
        };
        let now = Instant::now();
        let end = match place.has_lost.as_ref().is_some_and(|it| it.load(Relaxed)) {
            // It was given up, but says nothing of how long callers wait.
            true => FlightEnd::TimedOut,
            false => FlightEnd::Left(seconds_between(place.call_began, now)),
        };
        gate.update(
            |it| if place.is_sent { it.finish(now, &place, end) } else { it.limit.give_back() },
        );
    }
}
