//! A waiting line in front of a [`Meter`].
//!
//! Calls go in order of arrival, and a retry keeps its call's place. Only the head of the line
//! asks the meter or runs a timer for it; the others sleep until they are the head, or too late.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    pin::pin,
    task::{Poll, Waker, ready},
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::{
    guard::{Blocked, Cost, Meter},
    util::Forgettable,
};

/// One turn in this many goes to whoever has waited longest, so that no priority starves.
const FAIR_TURN: u64 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Priority {
    High,
    #[default]
    Normal,
    Low,
}

pub struct Gate<M: ?Sized>(Mutex<GateState<M>>);

/// A call that is willing to wait.
pub struct Candidate {
    pub priority: Priority,
    pub began: Instant,
    pub cost: Cost,
    pub deadline: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnedAway {
    LineFull,
    /// Its turn would come at this time at best, which is after its deadline.
    TooLate(Instant),
    /// It may belong in another line.
    Recalled,
}

struct GateState<M: ?Sized> {
    /// `None` when nobody waits.
    line: Option<Box<WaitQueue>>,
    meter: M,
}

#[derive(Default)]
struct WaitQueue {
    /// By priority.
    lanes: [PriorityLane; 3],
    joined: u64,
    served: u64,
}

#[derive(Default)]
struct PriorityLane {
    waiters: BTreeMap<(Instant, u64), Waiter>,
    cost: Cost,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct QueuePosition {
    lane: usize,
    order: (Instant, u64),
}

struct Waiter {
    cost: Cost,
    deadline: Instant,
    turned_away: Option<TurnedAway>,
    waker: Waker,
}

impl<M: Meter> Gate<M> {
    pub fn new(meter: M) -> Self {
        Self(Mutex::new(GateState { meter, line: None }))
    }
}

impl<M: Meter + ?Sized> Gate<M> {
    /// Passes if nobody is waiting and the meter agrees.
    pub fn try_pass(&self, now: Instant, cost: Cost) -> Option<M::Receipt> {
        let mut inner = self.0.lock();
        inner.line.is_none().then(|| inner.meter.take(now, cost).ok()).flatten()
    }

    pub async fn wait(
        &self,
        call: Candidate,
        max_waiting: usize,
    ) -> Result<M::Receipt, TurnedAway> {
        let place = self.0.lock().join(&call, max_waiting)?;
        let _leave = Leave { gate: self, place };
        let mut timer = pin!(sleep_until(call.deadline));
        poll_fn(|cx| {
            loop {
                let wake_at = match self.0.lock().take_turn(place, cx.waker()) {
                    WaitStep::Over(result) => return Poll::Ready(result),
                    WaitStep::NotBefore(at) => at,
                };
                timer.as_mut().reset(wake_at);
                ready!(timer.as_mut().poll(cx));
            }
        })
        .await
    }

    pub fn read<T>(&self, look: impl FnOnce(&M) -> T) -> T {
        look(&self.0.lock().meter)
    }

    /// Changes the meter, and has the head of the line ask it again.
    pub fn update<T>(&self, change: impl FnOnce(&mut M) -> T) -> T {
        let mut inner = self.0.lock();
        let result = change(&mut inner.meter);
        inner.wake_head();
        result
    }

    pub fn recall_all(&self) {
        let Some(line) = &mut self.0.lock().line else { return };
        for waiter in line.lanes.iter_mut().flat_map(|lane| lane.waiters.values_mut()) {
            waiter.turned_away.get_or_insert(TurnedAway::Recalled);
            waiter.waker.wake_by_ref();
        }
    }

    /// After bad news, tells those who can no longer make their deadline, so that they need not wait for it.
    pub fn turn_away_hopeless(&self, now: Instant) {
        let GateState { meter, line: Some(line) } = &mut *self.0.lock() else { return };
        let mut ahead = Cost::default();
        let waiters = line.lanes.iter_mut().flat_map(|lane| lane.waiters.values_mut());
        for waiter in waiters.filter(|waiter| waiter.turned_away.is_none()) {
            let earliest = meter.earliest(now, ahead + waiter.cost);
            if earliest > waiter.deadline {
                waiter.turned_away = Some(TurnedAway::TooLate(earliest));
                waiter.waker.wake_by_ref();
            } else {
                ahead = ahead + waiter.cost;
            }
        }
    }
}

enum WaitStep<R> {
    Over(Result<R, TurnedAway>),
    NotBefore(Instant),
}

impl<M: Meter + ?Sized> GateState<M> {
    fn join(&mut self, call: &Candidate, max_waiting: usize) -> Result<QueuePosition, TurnedAway> {
        let lanes = self.line.as_ref().map_or(&[][..], |line| &line.lanes);
        if lanes.iter().map(|lane| lane.waiters.len()).sum::<usize>() >= max_waiting {
            return Err(TurnedAway::LineFull);
        }
        // A retry goes in before the later calls of its own lane, so they are not ahead of it.
        let is_last =
            |lane: &PriorityLane| lane.waiters.keys().next_back().is_none_or(|o| o.0 <= call.began);
        let lane = call.priority as usize;
        let lanes_ahead = lane + usize::from(lanes.get(lane).is_some_and(is_last));
        let queued = lanes.iter().take(lanes_ahead).fold(call.cost, |sum, lane| sum + lane.cost);
        let now = Instant::now();
        let earliest = self.meter.earliest(now, queued);
        if earliest > call.deadline.max(now) {
            return Err(TurnedAway::TooLate(earliest));
        }

        let line = self.line.get_or_insert_default();
        line.joined += 1;
        let place = QueuePosition { lane, order: (call.began, line.joined) };
        let Candidate { cost, deadline, .. } = *call;
        let waiter = Waiter { cost, deadline, turned_away: None, waker: Waker::noop().clone() };
        line.lanes[lane].waiters.insert(place.order, waiter);
        line.lanes[lane].cost = line.lanes[lane].cost + cost;
        Ok(place)
    }

    fn take_turn(&mut self, place: QueuePosition, waker: &Waker) -> WaitStep<M::Receipt> {
        let now = Instant::now();
        let Some(line) = &mut self.line else { return WaitStep::Over(Err(TurnedAway::LineFull)) };
        let is_head = line.head() == Some(place);
        let Some(waiter) = line.lanes[place.lane].waiters.get_mut(&place.order) else {
            return WaitStep::Over(Err(TurnedAway::LineFull));
        };
        waiter.waker.clone_from(waker);
        let mut wake_at = waiter.deadline;
        if is_head && waiter.turned_away.is_none() {
            match self.meter.take(now, waiter.cost) {
                Ok(receipt) => {
                    line.served += 1;
                    return WaitStep::Over(Ok(receipt));
                }
                Err(Blocked::Until(at)) => wake_at = wake_at.min(at),
                Err(Blocked::ForChange) => {}
            }
            let earliest = self.meter.earliest(now, waiter.cost);
            waiter.turned_away =
                (earliest > waiter.deadline).then_some(TurnedAway::TooLate(earliest));
        }
        if let Some(why) = waiter.turned_away {
            return WaitStep::Over(Err(why));
        }
        if now >= waiter.deadline {
            let queued = line.lanes.iter().fold(Cost::default(), |sum, lane| sum + lane.cost);
            return WaitStep::Over(Err(TurnedAway::TooLate(self.meter.earliest(now, queued))));
        }
        WaitStep::NotBefore(wake_at)
    }

    fn leave(&mut self, place: QueuePosition) {
        let Some(line) = &mut self.line else { return };
        let lane = &mut line.lanes[place.lane];
        if let Some(waiter) = lane.waiters.remove(&place.order) {
            lane.cost = lane.cost - waiter.cost;
        }
        self.line.take_if(|line| line.head().is_none());
        self.wake_head();
    }

    fn wake_head(&self) {
        if let Some(line) = &self.line
            && let Some(head) = line.head()
            && let Some(waiter) = line.lanes[head.lane].waiters.get(&head.order)
        {
            waiter.waker.wake_by_ref();
        }
    }
}

impl WaitQueue {
    fn head(&self) -> Option<QueuePosition> {
        let first = |(lane, each): (usize, &PriorityLane)| {
            Some(QueuePosition { lane, order: *each.waiters.keys().next()? })
        };
        let mut firsts = self.lanes.iter().enumerate().filter_map(first);
        if self.served % FAIR_TURN == FAIR_TURN - 1 {
            firsts.min_by_key(|place| place.order)
        } else {
            firsts.next()
        }
    }
}

/// However a wait ends, cancellation included, the next call gets its turn.
struct Leave<'g, M: Meter + ?Sized> {
    gate: &'g Gate<M>,
    place: QueuePosition,
}

impl<M: Meter + ?Sized> Drop for Leave<'_, M> {
    fn drop(&mut self) {
        self.gate.0.lock().leave(self.place);
    }
}

impl<M: Meter> Forgettable for Gate<M> {
    fn is_at_rest(&self, now: Instant) -> bool {
        self.read(|meter| meter.is_at_rest(now))
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use futures_util::future::join_all;

    use super::*;
    use crate::guard::PauseMeter;

    const SECOND: Duration = Duration::from_secs(1);

    fn paused_for(wait: Duration) -> Arc<Gate<PauseMeter>> {
        let gate = Gate::new(PauseMeter::new(Instant::now()));
        gate.update(|pause| pause.extend(Instant::now() + wait));
        Arc::new(gate)
    }

    fn candidate(priority: Priority, patience: Duration) -> Candidate {
        let now = Instant::now();
        Candidate { priority, began: now, cost: Cost::of_call(0), deadline: now + patience }
    }

    #[tokio::test(start_paused = true)]
    async fn high_priority_goes_first_and_low_still_gets_turns() {
        let (gate, served) = (paused_for(SECOND), Mutex::new(String::new()));
        let calls = "llhhhhhhhh".chars().map(async |name| {
            let priority = if name == 'h' { Priority::High } else { Priority::Low };
            gate.wait(candidate(priority, 9 * SECOND), 99).await.unwrap();
            served.lock().push(name);
        });
        join_all(calls).await;
        assert_eq!(*served.lock(), "hhhhlhhhhl");
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_cannot_make_its_deadline_is_told_at_once() {
        let (t0, gate) = (Instant::now(), paused_for(5 * SECOND));
        let late = gate.wait(candidate(Priority::Normal, SECOND), 99).await;
        assert_eq!((late, Instant::now()), (Err(TurnedAway::TooLate(t0 + 5 * SECOND)), t0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_longer_pause_turns_away_those_who_were_waiting() {
        let (t0, gate) = (Instant::now(), paused_for(2 * SECOND));
        let waits = [9, 3].map(|patience| {
            let gate = Arc::clone(&gate);
            let call = candidate(Priority::Normal, patience * SECOND);
            tokio::spawn(async move { (gate.wait(call, 99).await.is_ok(), t0.elapsed().as_secs()) })
        });
        tokio::time::sleep(SECOND).await;
        gate.update(|pause| pause.extend(t0 + 5 * SECOND));
        gate.turn_away_hopeless(Instant::now());
        let results = join_all(waits).await.into_iter().map(Result::unwrap);
        assert_eq!(Vec::from_iter(results), [(true, 5), (false, 1)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_head_that_leaves_passes_its_turn_on() {
        let gate = paused_for(2 * SECOND);
        let wait = || gate.wait(candidate(Priority::Normal, 9 * SECOND), 2);
        let (left, second, third) =
            tokio::join!(tokio::time::timeout(SECOND, wait()), wait(), wait());
        assert!(left.is_err());
        assert_eq!((second, third), (Ok(()), Err(TurnedAway::LineFull)));
    }
}
