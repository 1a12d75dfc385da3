//! Answers a scene's calls, with its faults.

use std::{collections::HashMap, time::Duration};

use http::{HeaderMap, StatusCode, header::RETRY_AFTER};
use parking_lot::Mutex;
use seawall::demo::FakeLimiter;
use tokio::{
    task::yield_now,
    time::{Instant, sleep},
};

use crate::{
    overloads::Service,
    scene::{Call, FaultKind, Scene},
};

/// Each way. A failure takes no more than this.
pub const WIRE: Duration = Duration::from_millis(4);
const TIE_PLACES: f64 = 8.0;
const TIE_PURPOSE: usize = 50;

pub struct Provider {
    pub scene: Scene,
    started: Instant,
    service: Service,
    state: Mutex<ProviderState>,
}

struct ProviderState {
    /// By the fault's number and the value of its `per`.
    limiters: HashMap<(usize, usize), FakeLimiter>,
    met: Vec<Met>,
}

/// What one call met at the provider.
#[derive(Clone, Debug, Default)]
pub struct Met {
    pub sends: u32,
    /// When each arrived.
    pub times: Vec<f64>,
    /// The number of the fault behind each failed send.
    pub faults: Vec<usize>,
}

impl Provider {
    pub fn new(scene: &Scene) -> Self {
        let met = vec![Met::default(); scene.calls.len()];
        let state = Mutex::new(ProviderState { limiters: HashMap::new(), met });
        Self { scene: scene.clone(), started: Instant::now(), service: Service::new(scene), state }
    }

    pub fn met(&self, call: &Call) -> Met {
        self.state.lock().met[call.number].clone()
    }

    pub async fn answer(&self, call: &Call) -> (StatusCode, HeaderMap) {
        sleep(WIRE).await;
        self.break_ties(call).await;
        let (status, headers, entered) = self.decide(call);
        if status == StatusCode::OK {
            self.service.work(&self.scene, call).await;
        }
        for limit in entered {
            self.state.lock().limiters.get_mut(&limit).unwrap().complete(1.0);
        }
        sleep(WIRE).await;
        (status, headers)
    }

    /// Shuffles the sends of one timer tick. Otherwise a plain client's first sends would always
    /// arrive before its retries, and seawall's after them. A burst keeps its order, since each
    /// call's delay is compared with its own.
    async fn break_ties(&self, call: &Call) {
        let send = self.state.lock().met[call.number].sends;
        let call = self.scene.calls.iter().find(|it| it.at == call.at).unwrap();
        // Tasks that yield together come back in reverse.
        for _ in 0..2 * (TIE_PLACES * self.scene.roll(call, send, TIE_PURPOSE)) as u32 {
            yield_now().await;
        }
    }

    /// Also gives the limits that let the send in.
    fn decide(&self, call: &Call) -> (StatusCode, HeaderMap, Vec<(usize, usize)>) {
        let ProviderState { limiters, met } = &mut *self.state.lock();
        let (now, met) = (self.started.elapsed().as_secs_f64(), &mut met[call.number]);
        met.sends += 1;
        met.times.push(now);
        let (mut headers, mut entered) = (HeaderMap::new(), Vec::new());
        if let Some((limit, reset)) = self.scene.soft_limit {
            report(&mut headers, [limit, 0.0, reset]);
        }
        for (number, fault) in self.scene.faults.iter().enumerate() {
            let (is_hit, wait) = match &fault.kind {
                FaultKind::Random(share) => (self.scene.roll(call, met.sends, number) < *share, 1),
                FaultKind::Down(spell) => (spell.contains(&now), 2),
                FaultKind::Slow(_) => (false, 0),
                FaultKind::Limit { limit, per, has_headers } => {
                    let key = (number, per.map_or(0, |part| call.value(part)));
                    let limiter = limiters.entry(key).or_insert_with(|| FakeLimiter::new(*limit));
                    limiter.advance(now);
                    let is_admitted = limiter.admit(1.0);
                    entered.extend(is_admitted.then_some(key));
                    if *has_headers {
                        report(
                            &mut headers,
                            [limiter.depth(), limiter.remaining(), limiter.until_full().ceil()],
                        );
                    }
                    (!is_admitted, limiter.retry_after(1.0))
                }
            };
            if is_hit && fault.reaches(call) {
                met.faults.push(number);
                headers.extend(fault.has_retry_after.then(|| (RETRY_AFTER, wait.into())));
                return (fault.status.try_into().unwrap(), headers, entered);
            }
        }
        (StatusCode::OK, headers, entered)
    }
}

fn report(headers: &mut HeaderMap, values: [f64; 3]) {
    let names = ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"];
    for (name, value) in names.into_iter().zip(values) {
        headers.insert(name, (value as u64).into());
    }
}
