//! A family of scenes in which nothing fails, but the provider is overloaded or slow for a spell.

use std::{
    iter::repeat_with,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, sleep_until},
};

use crate::scene::{Call, Fault, FaultKind, Load, Part, Scene, log_uniform, pick};

/// The single ones slow down steadily, scale out just as the load rises, mix kinds of call, or have
/// a long line when the limit is lifted.
const DEFAULT_SEEDS: &str = "0..20,1035,1076,6102,7084,7116,7250,40145,41394,60276";
/// Keeps these scenes apart from the usual ones of the same seed.
const SALT: u64 = 0x0e10 << 32;
/// What [`Scene::roll`] is asked for, apart from the numbers of faults.
const PURPOSE: usize = 98;

#[derive(Clone, Debug)]
pub struct Slowness {
    kind: SlownessKind,
    spell: Range<f64>,
    /// Calls differ a hundredfold in length.
    is_uneven: bool,
}

#[derive(Clone, Copy, Debug)]
enum SlownessKind {
    /// Workers take calls in turn, whether or not their callers are still there. A true limit binds
    /// if callers leave, or if more workers come when the spell is half over.
    Queue {
        workers: usize,
        more: usize,
        is_true_limit: bool,
    },
    /// Calls take so many times as long, at once or by the end of the spell.
    Step(f64),
    Ramp(f64),
    /// Latency grows with the root of the calls in flight, in batches of this size.
    Batches(usize),
}

/// What the calls of one playing share.
pub struct Service {
    started: Instant,
    workers: Arc<Semaphore>,
    in_flight: AtomicUsize,
}

impl Slowness {
    pub fn is_true_limit(&self) -> bool {
        matches!(self.kind, SlownessKind::Queue { is_true_limit: true, .. })
    }
}

impl Service {
    pub fn new(scene: &Scene) -> Self {
        let (started, workers) = (Instant::now(), Arc::new(Semaphore::new(0)));
        for fault in &scene.faults {
            if let FaultKind::Slow(Slowness { kind, spell, .. }) = &fault.kind
                && let SlownessKind::Queue { workers: first, more, .. } = *kind
            {
                workers.add_permits(first);
                let (workers, half) = (Arc::clone(&workers), spell.start.midpoint(spell.end));
                tokio::spawn(async move {
                    sleep_until(started + Duration::from_secs_f64(half)).await;
                    workers.add_permits(more);
                });
            }
        }
        Self { started, workers, in_flight: AtomicUsize::new(0) }
    }

    /// Takes as long as a success does.
    pub async fn work(&self, scene: &Scene, call: &Call) {
        let work = |factor: f64| Duration::from_secs_f64(scene.latency(call) * factor);
        let slowness = scene.faults.iter().find_map(|fault| match &fault.kind {
            FaultKind::Slow(slowness) if fault.reaches(call) => Some(slowness),
            _ => None,
        });
        let Some(Slowness { kind, spell, is_uneven }) = slowness else {
            return sleep(work(1.0)).await;
        };
        // The mean is 1.
        let length =
            if *is_uneven { 100_f64.powf(scene.roll(call, 0, PURPOSE)) / 21.5 } else { 1.0 };
        let now = self.started.elapsed().as_secs_f64();
        let part = ((now - spell.start) / (spell.end - spell.start)).clamp(0.0, 1.0);
        match *kind {
            SlownessKind::Queue { .. } => {
                let (workers, work) = (Arc::clone(&self.workers), work(length));
                let job = tokio::spawn(async move {
                    let _worker = workers.acquire().await;
                    sleep(work).await;
                });
                job.await.unwrap();
            }
            SlownessKind::Step(factor) if spell.contains(&now) => {
                sleep(work(length * factor)).await
            }
            SlownessKind::Step(_) => sleep(work(length)).await,
            SlownessKind::Ramp(factor) => sleep(work(length * (1.0 + factor * part))).await,
            SlownessKind::Batches(size) => {
                let others = self.in_flight.fetch_add(1, Relaxed);
                sleep(work(length * (1.0 + others as f64 / size as f64).sqrt())).await;
                self.in_flight.fetch_sub(1, Relaxed);
            }
        }
    }
}

fn scene(seed: u64) -> Scene {
    use SlownessKind::*;
    let rng = &mut Rng::with_seed(seed ^ SALT);
    let (latency, workers) = (log_uniform(rng, 0.03, 0.5), rng.usize(4..16));
    let (factor, is_patient) = (log_uniform(rng, 2.0, 20.0), rng.bool());
    let kind = match rng.u8(..8) {
        0..3 => Queue { workers, more: 0, is_true_limit: !is_patient },
        3 => Queue { workers, more: 3 * workers, is_true_limit: true },
        4 | 5 => Step(factor),
        6 => Ramp(factor),
        _ => Batches(workers),
    };
    let patience = match is_patient || matches!(kind, Batches(_)) {
        true => Duration::MAX,
        false => Duration::from_secs_f64(latency * log_uniform(rng, 5.0, 15.0)),
    };
    let per_second = (0.5 + 0.35 * rng.f64()) * workers as f64 / latency;
    let has_spike = matches!(kind, Queue { .. } | Batches(_)) || rng.u8(..4) == 0;
    let spike = if has_spike { log_uniform(rng, 2.0, 3.5) } else { 1.0 };
    let (spell, end) = (25.0 * latency..65.0 * latency, 90.0 * latency);
    let only = pick(rng, &[None, None, Some(Part::Endpoint), Some(Part::Model)]);
    let (values, others) = ([pick(rng, &[1, 3, 1000]), 2, 1000, 2, 50], pick(rng, &[0.04, 0.5]));
    let load = Load { per_second, burst: pick(rng, &[1, 1, 5]), latency, values };

    let (mut calls, mut at) = (Vec::new(), 0.0);
    while at < end {
        for _ in 0..load.burst {
            let mut values = load.values.map(|count| rng.usize(..count));
            only.inspect(|&part| values[part as usize] = usize::from(rng.f64() < others));
            calls.push(Call { number: calls.len(), at, values });
        }
        let rate = per_second * if spell.contains(&at) { spike } else { 1.0 };
        at -= (1.0 - rng.f64()).ln() * load.burst as f64 / rate;
    }
    let kind = FaultKind::Slow(Slowness { kind, spell, is_uneven: rng.u8(..3) == 0 });
    let faults = vec![Fault { kind, only, status: 200, has_retry_after: false }];
    Scene { load, faults, calls, soft_limit: None, patience, ..Scene::random(seed) }
}

/// One endpoint or model is overloaded. Other calls come beside its own, and may always be slower.
fn beside_healthy_calls(seed: u64) -> Scene {
    let rng = &mut Rng::with_seed(!seed ^ SALT);
    let mut scene = repeat_with(|| scene(rng.u64(..))).find(binds).unwrap();
    let part = pick(rng, &[Part::Endpoint, Part::Model]);
    let share = log_uniform(rng, 0.02, 1.0);
    let mut calls = Vec::new();
    for mut call in scene.calls {
        for value in 0..=usize::from(rng.f64() < share) {
            (call.number, call.values[part as usize]) = (calls.len(), value);
            calls.push(call);
        }
    }
    let overloaded = Fault { only: Some(part), ..scene.faults[0].clone() };
    let kind = SlownessKind::Step(pick(rng, &[0.3, 1.0, 3.0, 6.0]));
    let kind =
        FaultKind::Slow(Slowness { kind, spell: 0.0..f64::INFINITY, is_uneven: rng.u8(..3) == 0 });
    let others = Fault { kind, only: None, ..overloaded };
    (scene.calls, scene.faults) = (calls, vec![overloaded, others]);
    scene
}

fn binds(scene: &Scene) -> bool {
    matches!(&scene.faults[0].kind, FaultKind::Slow(it) if it.is_true_limit())
}

#[test]
fn healthy_calls_are_not_held_with_overloaded_ones() {
    crate::judge_all("0..4,18,36,82,103", beside_healthy_calls, binds);
}

#[test]
fn a_slow_provider_is_not_held_back_and_an_overloaded_one_serves_more() {
    let [plain, seawall] = crate::judge_all(DEFAULT_SEEDS, scene, binds);
    assert!(seawall < plain || seawall == 0);
}
