//! Plays a load through a waiting line and a pacer against a simulated provider.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use super::provider::{CALL_TOKENS, SimProvider};
use crate::{
    demo::{FakeLimiter, ProviderLimit},
    guard::{Allowance, Blocked, Cost, Meter, Pacer, Sent, Throttle, Traits},
};

const ATTEMPTS: u32 = 3;
const MAX_WAIT: f64 = 30.0;
/// A send reaches the provider within this time, so close ones may swap.
const WIRE: f64 = 0.0005;

#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub calls: usize,
    /// They arrive at random within this many seconds.
    pub over: f64,
    /// A refused call's own first wait.
    pub backoff: f64,
}

#[derive(Debug, Default)]
pub(super) struct SimOutcome {
    pub failed: usize,
    pub refusals: usize,
    /// When the provider accepted its last call.
    pub seconds: f64,
    /// The longest that a call stood in line.
    pub longest_wait: f64,
}

enum SimEvent {
    Join(usize),
    Wake,
    Reach(usize, Sent),
    Reply(usize, Sent, Option<Allowance>),
    Refuse(usize, Sent, Option<Duration>, Option<Allowance>),
    Rival,
}

struct SimCall {
    arrived: f64,
    joined: f64,
    size: f64,
    sends: u32,
}

struct Simulator {
    provider: SimProvider,
    load: Load,
    limiter: FakeLimiter,
    pacer: Pacer,
    rng: fastrand::Rng,
    start: Instant,
    calls: Vec<SimCall>,
    line: BTreeSet<(u64, usize)>,
    events: BTreeMap<(u64, usize), SimEvent>,
    scheduled: usize,
    wake_at: f64,
    open: usize,
    outcome: SimOutcome,
}

pub(super) fn play(provider: SimProvider, load: Load, seed: u64) -> SimOutcome {
    Simulator::new(provider, load, seed).run()
}

impl Simulator {
    fn new(provider: SimProvider, load: Load, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut calls: Vec<_> = (0..load.calls)
            .map(|_| {
                let arrived = rng.f64() * load.over;
                let size = if provider.tokens.is_some() { 0.25 + 1.5 * rng.f64() } else { 1.0 };
                SimCall { arrived, joined: arrived, size, sends: 0 }
            })
            .collect();
        calls.sort_by(|a, b| a.arrived.total_cmp(&b.arrived));
        Self {
            provider,
            load,
            limiter: FakeLimiter::new(ProviderLimit {
                rate: provider.rate,
                ..provider.our_share()
            }),
            pacer: Pacer::default(),
            rng,
            start: Instant::now(),
            calls,
            line: BTreeSet::new(),
            events: BTreeMap::new(),
            scheduled: 0,
            wake_at: 0.0,
            open: load.calls,
            outcome: SimOutcome::default(),
        }
    }

    fn run(mut self) -> SimOutcome {
        for call in 0..self.calls.len() {
            self.schedule(self.calls[call].arrived, SimEvent::Join(call));
        }
        if self.provider.rival > 0.0 {
            self.schedule(0.0, SimEvent::Rival);
        }
        while self.open > 0 {
            let ((nanos, _), event) = self.events.pop_first().expect("the line is stuck");
            let now = nanos as f64 / 1e9;
            self.limiter.advance(now);
            self.handle(now, event);
            self.serve_line(now);
        }
        self.outcome
    }

    fn schedule(&mut self, at: f64, event: SimEvent) {
        self.scheduled += 1;
        self.events.insert(((at * 1e9).ceil() as u64, self.scheduled), event);
    }

    fn instant(&self, seconds: f64) -> Instant {
        self.start + Duration::from_secs_f64(seconds)
    }

    fn handle(&mut self, now: f64, event: SimEvent) {
        let instant = self.instant(now);
        match event {
            SimEvent::Wake => {}
            SimEvent::Join(call) => {
                self.calls[call].joined = now;
                let is_paused = self.pacer.paused_until(instant).is_some();
                let place = if is_paused { now } else { self.calls[call].arrived };
                self.line.insert(((place * 1e6) as u64, call));
            }
            SimEvent::Rival => {
                self.limiter.admit(1.0);
                let gap = (0.5 + self.rng.f64()) / (self.provider.rival * self.provider.rate);
                self.schedule(now + gap, SimEvent::Rival);
            }
            SimEvent::Reach(call, sent)
                if !self.is_stray() && self.limiter.admit(self.calls[call].size) =>
            {
                self.accept(now, call, sent);
            }
            SimEvent::Reach(call, sent) => {
                let allowance = self.provider.allowance(&self.limiter);
                let wait = Duration::from_secs(self.limiter.retry_after(self.calls[call].size));
                let hint = self.provider.retry_after.then_some(wait);
                self.schedule(now + WIRE, SimEvent::Refuse(call, sent, hint, allowance));
            }
            SimEvent::Reply(call, sent, allowance) => {
                self.pacer.accepted(sent, allowance.as_slice(), self.pacer.has_pace());
                self.open -= 1;
                self.limiter.complete(self.calls[call].size);
                self.pacer.finished();
            }
            SimEvent::Refuse(call, sent, hint, allowance) => {
                let (traits, allowances) = (Traits::default(), allowance.as_slice());
                self.pacer.throttled(
                    instant,
                    &Throttle {
                        sent,
                        traits,
                        is_repeat: self.calls[call].sends > 1,
                        asked: hint,
                        allowances,
                        is_plausible: true,
                    },
                    true,
                );
                self.pacer.finished();
                self.outcome.refusals += 1;
                let spent = allowance.filter(|allowance| allowance.remaining == 0);
                let is_worth = self.calls[call].sends == 2
                    || !self.pacer.holds(instant, &traits, true)
                    || self.pacer.paused_until(instant).is_some();
                let reset = spent
                    .and_then(|allowance| allowance.reset)
                    .filter(|it| is_worth && it.as_secs_f64() < MAX_WAIT);
                self.retry(now, call, hint.or(reset));
            }
        }
    }

    fn is_stray(&mut self) -> bool {
        self.provider.stray > 0.0 && self.rng.f64() < self.provider.stray
    }

    fn accept(&mut self, now: f64, call: usize, sent: Sent) {
        self.outcome.seconds = now;
        let spread = self.provider.spread * (2.0 * self.rng.f64() - 1.0);
        let reply_at = now + self.provider.latency * (1.0 + spread) + WIRE;
        self.schedule(
            reply_at,
            SimEvent::Reply(call, sent, self.provider.allowance(&self.limiter)),
        );
    }

    fn retry(&mut self, now: f64, call: usize, hint: Option<Duration>) {
        let sends = self.calls[call].sends;
        let backoff = self.load.backoff * f64::from(sends) * (0.75 + self.rng.f64() / 2.0);
        let wait = hint.map_or(backoff, |hint| {
            hint.as_secs_f64() + hint.as_secs_f64().min(1.0) * 0.5 * self.rng.f64()
        });
        if sends == ATTEMPTS || wait > MAX_WAIT {
            self.fail();
        } else {
            self.schedule(now + wait, SimEvent::Join(call));
        }
    }

    fn fail(&mut self) {
        self.open -= 1;
        self.outcome.failed += 1;
    }

    fn serve_line(&mut self, now: f64) {
        let instant = self.instant(now);
        while let Some(&(_, call)) = self.line.first() {
            let SimCall { joined, size, .. } = self.calls[call];
            if now > joined + MAX_WAIT {
                self.line.pop_first();
                self.fail();
                continue;
            }
            let cost = Cost::of_call((size * CALL_TOKENS) as u32);
            match self.pacer.take(instant, cost) {
                Ok(sent) => self.send(now, call, sent),
                Err(Blocked::ForChange) => return,
                Err(Blocked::Until(at)) => {
                    assert!(at > instant, "a wait that is already over would spin");
                    // Timers tick in whole milliseconds.
                    let at = ((at - self.start).as_secs_f64() * 1000.0).ceil() / 1000.0 + 1e-5;
                    if at < self.wake_at || self.wake_at <= now {
                        self.wake_at = at;
                        self.schedule(at + 1e-6, SimEvent::Wake);
                    }
                    return;
                }
            }
        }
    }

    fn send(&mut self, now: f64, call: usize, sent: Sent) {
        self.line.pop_first();
        self.calls[call].sends += 1;
        self.outcome.longest_wait = self.outcome.longest_wait.max(now - self.calls[call].joined);
        let reached = now + WIRE * self.rng.f64();
        self.schedule(reached, SimEvent::Reach(call, sent));
    }
}
