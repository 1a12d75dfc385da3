//! Seeded services and loads, each played with the limit and without.

use fastrand::Rng;

use super::simulator::{Call, Fate, Service, play};

const PATIENT: f64 = 1e5;
const REPLICAS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Kind {
    Steady,
    Step,
    Ramp,
    /// Every call hangs, for a spell.
    Stall,
    MixShift,
    LongPolls,
    Batching,
    /// Until a trial, it looks just like a queue.
    RampInASpike,
    PatientBurst,
    ScaleOut,
    /// Other clients, with no limit, share its queue.
    SharedService,
    MixedPatience,
    Spike,
    Lasting,
    LostCapacity,
    /// All calls share its processors.
    TimeSliced,
    Replicas,
}

#[derive(Clone, Copy, Debug)]
enum Lengths {
    Equal,
    Uniform,
    Exponential,
    Hundredfold,
}

pub struct Case {
    pub calls: Vec<Call>,
    pub service: Service,
    pub text: String,
}

#[derive(Debug)]
pub struct Comparison {
    pub calls: f64,
    /// With no limit, and with it.
    pub failed: [f64; 2],
    /// With the limit, of the callers who never leave.
    pub patient_failed: f64,
    /// How much longer a call took at p95, of those served both ways.
    pub delay: f64,
    /// Of the calls served with no limit.
    pub p95: f64,
}

impl Case {
    /// Trouble lasts from `from` to `until`, in a service whose calls take `latency` on average.
    pub fn random(kind: Kind, seed: u64) -> Self {
        use Kind::*;
        let rng = &mut Rng::with_seed(seed << 8 | kind as u64);
        let (latency, workers) = (log_uniform(rng, 0.02, 5.0), log_uniform(rng, 2.0, 60.0).round());
        let lengths =
            [Lengths::Equal, Lengths::Uniform, Lengths::Exponential, Lengths::Hundredfold];
        let lengths = lengths[rng.usize(..4)];
        let (usual, burst) = (0.3 + 0.55 * rng.f64(), [1, 1, 1, 10][rng.usize(..4)]);
        let mut patience = (latency * log_uniform(rng, 4.0, 30.0)).max(0.3);
        let from = latency * 50.0;
        let until = from + patience * if kind == Lasting { 20.0 } else { 3.0 + 5.0 * rng.f64() };
        let (end, spell) = (until + 6.0 * patience, from..until);
        let (factor, mut surge) = (log_uniform(rng, 2.0, 30.0), log_uniform(rng, 1.3, 4.0) / usual);
        let mut service = Service { skips_abandoned: rng.u8(..4) == 0, ..Service::default() };
        if kind.has_queue() && kind != TimeSliced {
            service.workers = Box::new(move |_| workers);
        }
        let during = move |at, value| if (from..until).contains(&at) { value } else { 1.0 };
        let (is_variant, drop) = (rng.bool(), 1.5 + rng.f64() * 1.5);
        match kind {
            Step => service.slowness = Box::new(move |at| if at < from { 1.0 } else { factor }),
            Stall => service.slowness = Box::new(move |at| during(at, 10.0 * factor)),
            Ramp | RampInASpike => {
                let part = move |at: f64| ((at - from) / (until - from)).clamp(0.0, 1.0);
                service.slowness = Box::new(move |at| 1.0 + factor * part(at));
            }
            Batching if is_variant => {
                service.contention = Box::new(move |n| (1.0 + n / workers).sqrt())
            }
            Batching => {
                // It could answer three times as many as `workers` do, given enough at once.
                service.contention = Box::new(move |n| 1.0 + n / workers / 3.0);
                surge = (1.5 + 1.2 * rng.f64()) / usual;
            }
            TimeSliced => service.contention = Box::new(move |n| (n / workers).max(1.0)),
            ScaleOut => {
                let at_last = from + (until - from) * rng.f64();
                service.workers =
                    Box::new(move |at| workers * if at < at_last { 1.0 } else { 6.0 });
            }
            LostCapacity if is_variant => {
                service.slowness = Box::new(move |at| during(at, drop / usual))
            }
            LostCapacity => {
                service.workers = Box::new(move |at| workers * during(at, usual / drop))
            }
            _ => {}
        }
        let may_be_patient = matches!(
            kind,
            Steady | Step | Ramp | RampInASpike | MixShift | ScaleOut | SharedService
        );
        if matches!(kind, Batching | PatientBurst) || may_be_patient && rng.bool() {
            patience = PATIENT;
        }
        if matches!(kind, Ramp | Stall | LostCapacity)
            || matches!(kind, Step | MixShift) && is_variant
        {
            surge = 1.0;
        }

        let (mut calls, mut at, share) = (Vec::new(), 0.0, log_uniform(rng, 0.1, 1.5));
        while at < end {
            let rate = usual * workers / latency * during(at, surge);
            at -= (1.0 - rng.f64()).ln() * f64::from(burst) / rate;
            for _ in 0..burst {
                let work = latency * lengths.draw(rng);
                let mut call = Call { at, work, patience, replica: Some(0) };
                let is_picked = rng.f64() < share;
                match kind {
                    MixShift if is_picked && spell.contains(&at) => call.work *= factor,
                    LongPolls if is_picked && at > from => call.work = 2.0 * patience * rng.f64(),
                    SharedService if rng.f64() < share / 2.0 => call.replica = None,
                    Replicas => call.replica = Some(rng.usize(..REPLICAS)),
                    MixedPatience if rng.f64() < share / 2.0 => call.patience = PATIENT,
                    _ => {}
                }
                calls.push(call);
            }
        }
        let text = format!(
            "{kind:?} {seed}: {workers} workers, {latency:.2} s {lengths:?}, load {usual:.2} times \
             {surge:.1} in bursts of {burst}, patience {patience:.1}, factor {factor:.1}, share {share:.2}, {is_variant}"
        );
        Self { calls, service, text }
    }

    pub fn compare(&self) -> Comparison {
        let ours = || self.calls.iter().filter(|call| call.replica.is_some());
        let fates = [0, REPLICAS].map(|replicas| {
            let all = play(&self.calls, &self.service, replicas).into_iter().zip(&self.calls);
            Vec::from_iter(all.filter_map(|(fate, call)| call.replica.and(Some(fate))))
        });
        let failed = |least_patience: f64| {
            fates.each_ref().map(|fates| {
                let counted = ours().zip(fates).filter(|(call, _)| call.patience >= least_patience);
                counted.filter(|(_, fate)| !matches!(fate, Fate::Served(_))).count() as f64
            })
        };
        let both = fates[0].iter().zip(&fates[1]).filter_map(|pair| match pair {
            (Fate::Served(plain), Fate::Served(held)) => Some((*plain, held - plain)),
            _ => None,
        });
        let (plain, delays) = both.unzip();
        Comparison {
            calls: fates[0].len() as f64,
            failed: failed(0.0),
            patient_failed: failed(PATIENT)[1],
            delay: p95(delays),
            p95: p95(plain),
        }
    }
}

impl Kind {
    pub fn has_queue(self) -> bool {
        self >= Self::PatientBurst
    }
}

impl Comparison {
    /// Behind a queue a call may take a tenth longer, and any time if others were lost in it.
    pub fn is_worse(&self, has_queue: bool) -> bool {
        let [plain, limited] = self.failed;
        let chance = (2.0 * (plain + limited).sqrt()).min(self.calls / 50.0);
        let is_late = match has_queue {
            true => plain == 0.0 && self.delay > 0.1 + self.p95 / 10.0,
            false => self.delay > 0.1,
        };
        is_late || limited - plain > self.calls / 100.0 + chance
    }
}

impl Lengths {
    /// With a mean of 1.
    fn draw(self, rng: &mut Rng) -> f64 {
        match self {
            Self::Equal => 1.0,
            Self::Uniform => 0.5 + rng.f64(),
            Self::Exponential => -(1.0 - rng.f64()).ln(),
            Self::Hundredfold => log_uniform(rng, 1.0, 100.0) / 21.5,
        }
    }
}

fn p95(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() * 95 / 100).copied().unwrap_or_default()
}

fn log_uniform(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}
