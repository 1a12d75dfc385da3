//! A provider's faults and a load of calls, made from a seed. Times are in seconds.

use std::{fmt, ops::Range, time::Duration};

use fastrand::Rng;
use seawall::demo::{ProviderLimit, Shape};

use crate::{overloads::Slowness, stalls::Stalls};

const MAX_CALLS: f64 = 600.0;
const MIN_CALLS: f64 = 30.0;

#[derive(Clone, Debug)]
pub struct Scene {
    pub seed: u64,
    pub load: Load,
    pub faults: Vec<Fault>,
    pub calls: Vec<Call>,
    /// Every answer says that a limit of so many calls is spent for so long, and it is not enforced.
    pub soft_limit: Option<(f64, f64)>,
    pub stalls: Option<Stalls>,
    /// Callers leave after this long.
    pub patience: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub per_second: f64,
    /// So many calls come at once.
    pub burst: usize,
    /// Of a success, give or take half.
    pub latency: f64,
    /// How many values each of the [`Part`]s has.
    pub values: [usize; 5],
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub number: usize,
    pub at: f64,
    pub values: [usize; 5],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Credential,
    Endpoint,
    Resource,
    Model,
    /// The value 0 is a body that the provider may choke on.
    Request,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    /// It hits only the calls whose value of this is 0.
    pub only: Option<Part>,
    pub status: u16,
    pub has_retry_after: bool,
}

#[derive(Clone, Debug)]
pub enum FaultKind {
    Random(f64),
    Down(Range<f64>),
    /// No send fails.
    Slow(Slowness),
    /// One limit for each value of `per`.
    Limit {
        limit: ProviderLimit,
        per: Option<Part>,
        has_headers: bool,
    },
}

impl Scene {
    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let choices: [&[usize]; 5] =
            [&[1, 1, 2, 5, 30, 1000], &[1, 1, 2, 6], &[1, 3, 1000], &[1, 1, 3], &[2, 10, 50]];
        let load = Load {
            per_second: log_uniform(rng, 0.1, 500.0),
            burst: pick(rng, &[1, 1, 1, 10, 50]),
            latency: log_uniform(rng, 0.01, 60.0),
            values: choices.map(|counts| pick(rng, counts)),
        };
        let count = (load.per_second * log_uniform(rng, 5.0, 60.0)).clamp(MIN_CALLS, MAX_CALLS);
        let length = count / load.per_second;
        let (mut at, first_share) = (0.0, pick(rng, &[0.0, 0.0, 0.3, 0.8]));
        let call = |number| {
            if number % load.burst == 0 && number > 0 {
                at -= (1.0 - rng.f64()).ln() * load.burst as f64 / load.per_second;
            }
            let value = |count| if rng.f64() < first_share { 0 } else { rng.usize(..count) };
            Call { number, at, values: load.values.map(value) }
        };
        let calls = Vec::from_iter((0..count as usize).map(call));
        let faults =
            (0..pick(rng, &[1, 1, 2])).map(|_| Fault::random(rng, &load, length)).collect();
        Self {
            seed,
            load,
            faults,
            calls,
            soft_limit: (rng.u8(..10) == 0)
                .then(|| (pick(rng, &[5.0, 60.0, 1000.0]), pick(rng, &[1.0, 3.0, 60.0, 3600.0]))),
            stalls: None,
            patience: Duration::MAX,
        }
    }

    /// The same for both clients, whatever the order of their sends.
    pub fn roll(&self, call: &Call, send: u32, purpose: usize) -> f64 {
        let parts = [call.number as u64, send.into(), purpose as u64];
        Rng::with_seed(parts.iter().fold(self.seed, |all, part| Rng::with_seed(all).u64(..) ^ part))
            .f64()
    }

    pub fn latency(&self, call: &Call) -> f64 {
        self.load.latency * (0.5 + self.roll(call, 0, 0))
    }
}

impl Fault {
    fn random(rng: &mut Rng, load: &Load, length: f64) -> Self {
        use Part::*;
        let part = Some(pick(rng, &[Credential, Endpoint, Resource, Model, Request]));
        let (mut status, from) = (pick(rng, &[429, 429, 500, 503]), length * rng.f64() / 2.0);
        let spell = from..from + length * rng.f64() / 2.0;
        let (kind, only) = match rng.u8(..10) {
            0..3 => {
                (FaultKind::Random(log_uniform(rng, 0.01, 0.5)), pick(rng, &[None, None, part]))
            }
            3..5 => (FaultKind::Down(0.0..f64::INFINITY), part),
            5..7 => (FaultKind::Down(spell), pick(rng, &[None, part])),
            _ => {
                let per = pick(rng, &[None, Some(Credential), Some(Credential), Some(Endpoint)]);
                let scopes = per.map_or(1, |part| load.values[part as usize]).min(5);
                let rate = load.per_second / scopes as f64 * log_uniform(rng, 0.25, 2.0);
                let window = pick(rng, &[1.0, 1.0, 10.0, 60.0_f64]).max(1.0 / rate);
                let (rate, shape) = match rng.u8(..5) {
                    0 | 1 => (rate, Shape::Burst((rate * log_uniform(rng, 0.1, 10.0)).max(1.0))),
                    2 => (rate, Shape::FixedWindow(window)),
                    3 => (rate, Shape::SlidingWindow(window)),
                    _ => ((rate * load.latency.min(length)).ceil(), Shape::Concurrent),
                };
                status = 429;
                let has_headers = rng.bool() && shape != Shape::Concurrent;
                (
                    FaultKind::Limit {
                        limit: ProviderLimit { rate, shape, change: None },
                        per,
                        has_headers,
                    },
                    None,
                )
            }
        };
        Self { kind, only, status, has_retry_after: status != 500 && rng.bool() }
    }

    pub fn reaches(&self, call: &Call) -> bool {
        self.only.is_none_or(|part| call.value(part) == 0)
    }
}

impl Call {
    pub fn value(&self, part: Part) -> usize {
        self.values[part as usize]
    }
}

impl fmt::Display for Scene {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { load, faults, soft_limit, calls, stalls, patience, .. } = self;
        write!(
            f,
            "{} calls, {load:.2?}, {faults:.2?}, {stalls:.2?}, soft limit: {soft_limit:?}, \
             callers wait {patience:.2?}",
            calls.len()
        )
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    *rng.choice(choices).unwrap()
}

pub fn log_uniform(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}
