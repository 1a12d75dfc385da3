//! A discrete-event simulation of callers, the line in seawall and a service.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::super::{AdaptiveLimit, Flight, FlightEnd, Triage};

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub at: f64,
    /// Seconds of the service's time, when it is otherwise idle.
    pub work: f64,
    pub patience: f64,
    /// The seawall that it goes through. `None` for another client of the service.
    pub replica: Option<usize>,
}

pub struct Service {
    /// How many calls it works on at once, by the time. The rest queue.
    pub workers: Box<dyn Fn(f64) -> f64>,
    /// By the time at which work on a call starts.
    pub slowness: Box<dyn Fn(f64) -> f64>,
    /// By the number of calls being worked on.
    pub contention: Box<dyn Fn(f64) -> f64>,
    /// It drops a queued call whose caller has left.
    pub skips_abandoned: bool,
}

impl Default for Service {
    fn default() -> Self {
        let (workers, slowness, contention) = (|_| f64::INFINITY, |_| 1.0, |_| 1.0);
        Self {
            workers: Box::new(workers),
            slowness: Box::new(slowness),
            contention: Box::new(contention),
            skips_abandoned: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// After so many seconds.
    Served(f64),
    Left,
    Refused,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrive,
    Leave,
    Outlive,
}

#[derive(Default)]
struct Replica {
    guard: AdaptiveLimit,
    line: BTreeSet<usize>,
    set_aside: BTreeSet<usize>,
}

struct Simulator<'a> {
    calls: &'a [Call],
    service: &'a Service,
    replicas: Vec<Replica>,
    now: f64,
    /// Keyed by the bits of a positive time, which sort as the time does.
    events: BTreeSet<(u64, Event, usize)>,
    ask_again: f64,
    flights: BTreeMap<usize, Flight>,
    queue: VecDeque<usize>,
    /// By the `progress` at which each is done.
    working: BTreeSet<(u64, usize)>,
    progress: f64,
    fates: Vec<Option<Fate>>,
}

/// `calls` are in order of arrival. With no replicas, they go straight to the service.
pub fn play(calls: &[Call], service: &Service, replicas: usize) -> Vec<Fate> {
    let arrivals = calls.iter().enumerate().map(|(n, call)| (call.at.to_bits(), Event::Arrive, n));
    let mut it = Simulator {
        calls,
        service,
        replicas: (0..replicas).map(|_| Replica::default()).collect(),
        now: 0.0,
        events: arrivals.collect(),
        ask_again: f64::INFINITY,
        flights: BTreeMap::new(),
        queue: VecDeque::new(),
        working: BTreeSet::new(),
        progress: 0.0,
        fates: vec![None; calls.len()],
    };
    while it.step() {}
    assert!(it.replicas.iter().all(|replica| replica.guard.is_idle()), "a place leaked");
    it.fates.into_iter().map(Option::unwrap).collect()
}

impl Simulator<'_> {
    fn step(&mut self) -> bool {
        let Some(&(at, event, n)) = self.events.first() else { return false };
        let contention = (self.service.contention)(self.working.len().max(1) as f64);
        let done = self.working.first().map_or(f64::INFINITY, |&(progress, _)| {
            self.now + (f64::from_bits(progress) - self.progress).max(0.0) * contention
        });
        let next = f64::from_bits(at).min(done).min(self.ask_again);
        self.progress += (next - self.now) / contention;
        self.now = next;
        if next == done {
            let (_, n) = self.working.pop_first().unwrap();
            self.end(n, Fate::Served(next - self.calls[n].at), FlightEnd::Answered);
        } else if next == f64::from_bits(at) {
            self.events.pop_first();
            self.handle(event, n);
        }
        self.ask_again = f64::INFINITY;
        (0..self.replicas.len()).for_each(|replica| self.admit(replica));
        while (self.working.len() as f64) < (self.service.workers)(self.now)
            && let Some(n) = self.queue.pop_front()
        {
            if !(self.service.skips_abandoned && self.fates[n].is_some()) {
                let work = self.calls[n].work * (self.service.slowness)(self.now);
                self.working.insert(((self.progress + work).to_bits(), n));
            }
        }
        true
    }

    fn handle(&mut self, event: Event, n: usize) {
        let (call, now) = (self.calls[n], self.now);
        if event == Event::Arrive {
            self.events.insert(((call.at + call.patience).to_bits(), Event::Leave, n));
        } else if event == Event::Leave {
            self.end(n, Fate::Left, FlightEnd::Left(call.patience));
        }
        let Some(it) = call.replica.and_then(|replica| self.replicas.get_mut(replica)) else {
            return self.queue.extend((event == Event::Arrive).then_some(n));
        };
        match event {
            Event::Arrive => match it.guard.triage_arrival(now, Some(0.0), f64::INFINITY) {
                Triage::Refuse => self.fates[n] = Some(Fate::Refused),
                Triage::SetAside(age) => self.set_aside(n, age),
                Triage::InTurn => it.join_line(n),
            },
            Event::Leave if it.line.remove(&n) => it.guard.leave_line(now, false, true),
            Event::Leave if it.set_aside.remove(&n) => it.guard.leave_line(now, true, true),
            Event::Outlive if it.set_aside.remove(&n) => {
                it.guard.note_waited(now - call.at);
                it.join_line(n);
            }
            Event::Leave | Event::Outlive => {}
        }
    }

    fn admit(&mut self, replica: usize) {
        while let it = &mut self.replicas[replica]
            && let Some(&n) = it.line.first().or(it.set_aside.last())
        {
            let flight = match it.guard.take(self.now) {
                Ok(flight) => flight,
                Err(at) => return self.ask_again = self.ask_again.min(at),
            };
            if it.line.remove(&n) {
                it.guard.leave_line(self.now, false, false);
                if let Some(age) = it.guard.set_aside_in_turn(self.now - self.calls[n].at) {
                    self.set_aside(n, age);
                    continue;
                }
            }
            it.set_aside.remove(&n);
            self.flights.insert(n, flight);
            self.queue.push_back(n);
        }
    }

    fn set_aside(&mut self, n: usize, age: f64) {
        self.replicas[self.calls[n].replica.unwrap()].set_aside.insert(n);
        self.events.insert(((self.calls[n].at + age + 1e-9).to_bits(), Event::Outlive, n));
    }

    fn end(&mut self, n: usize, fate: Fate, end: FlightEnd) {
        self.fates[n].get_or_insert(fate);
        if let Some((flight, replica)) = self.flights.remove(&n).zip(self.calls[n].replica) {
            self.replicas[replica].guard.finish(self.now, flight, end);
        }
    }
}

impl Replica {
    fn join_line(&mut self, n: usize) {
        self.guard.join_line(false);
        self.line.insert(n);
    }
}
