//! What a schedule sets out to do.

use std::time::Duration;

use fastrand::Rng;

use super::super::{caller::Plan, millis, policy::parse, provider::Faults};
use crate::policy::Policy;

#[derive(Debug)]
pub struct Script {
    pub replicas: usize,
    /// Who honours keys at the primary, and at the spare.
    keys: [&'static str; 2],
    settings: String,
    pub faults: Faults,
    /// So that it overflows.
    pub has_small_journal: bool,
    /// With a rate, even of zero, the store takes time to answer.
    pub store_faults: Option<f64>,
    /// When, and to which replica.
    pub calls: Vec<(Duration, usize, Plan)>,
    pub events: Vec<(Duration, Event)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Stop {
        replica: usize,
        by_kill: bool,
        down: Duration,
    },
    /// Keeps one replica from the store, or else all.
    CutOff {
        replica: Option<usize>,
        span: Duration,
    },
    RestartFromLog,
    /// Takes a snapshot, and goes back to it once or twice.
    RollBack {
        behind: Duration,
        again: Option<Duration>,
    },
}

const MAX_WRITES: usize = 6;
const BY_SEAWALL: &str = "{ handled_by: seawall }";
const BY_PROVIDER: &str = "{ handled_by: upstream }";

impl Script {
    pub fn random(rng: &mut Rng) -> Self {
        let replicas = rng.usize(1..=3);
        let keys =
            [[BY_SEAWALL, BY_PROVIDER], ["off", BY_PROVIDER]].map(|it| rng.choice(it).unwrap());
        let settings = [
            &[
                "retry: { attempts: 1 }",
                "retry: { attempts: 3, base_delay: 40ms }",
                "retry: { attempts: 4, base_delay: 700ms }",
            ][..],
            &["", "fallback: { upstream: spare }"],
            &["", "", "concurrency: { max: 1 }", "rate_limit: { requests: 2/s, burst: 1 }"],
            &["breaker: off", "breaker: { failures: 2, open_for: 1s }"],
            &[
                "queue: { base_delay: 200ms, max_delay: 2s, rounds: 2, expires_after: 12s }",
                "queue: { base_delay: 1s, max_delay: 5s, rounds: 8, expires_after: 5m }",
            ],
        ];
        let settings = settings.map(|choices| *rng.choice(choices).unwrap()).join("\n    ");

        let spread = millis(rng, &[300, 3000, 20_000]);
        let mut calls = Vec::new();
        for number in 0..rng.usize(1..=MAX_WRITES) {
            // Pairs of writes share a key, under different credentials.
            let key = (rng.u8(..4) > 0).then_some(number / 2);
            let copies = if key.is_some() && keys[0] == BY_SEAWALL { rng.usize(1..=4) } else { 1 };
            let (mut after, is_queued) = (spread.mul_f64(rng.f64()), rng.u8(..3) > 0);
            for _ in 0..copies {
                let mut plan = Plan::write(number, key, is_queued ^ (rng.u8(..8) == 0));
                plan.copy = calls.len();
                if rng.u8(..10) == 0 {
                    plan.leaves_after = millis(rng, &[1, 100, 1000]);
                }
                calls.push((after, rng.usize(..replicas), plan));
                after += millis(rng, &[0, 100, 2000, 9000, 25_000]);
            }
        }
        // With nothing else wrong, no promise has an exception.
        let only_kills = rng.u8(..4) == 0;
        let faults = [Faults::Unprocessed, Faults::Passing, Faults::All, Faults::All];
        let faults = *rng.choice(&faults[..if only_kills { 2 } else { 4 }]).unwrap();
        let store_faults = [None, None, Some(0.0), Some(0.03), Some(0.15)];
        let store_faults = rng.choice(store_faults).unwrap().filter(|_| !only_kills);
        // Most events come while some call is under way.
        let event = |_| {
            let &(call, replica, _) = rng.choice(&calls).unwrap();
            let after = millis(rng, &[50, 1000, 1000, 5000]).mul_f64(rng.f64());
            let lead = millis(rng, &[0, 0, 1000]);
            match only_kills {
                true => (call + after, Event::Stop { replica, by_kill: true, down: lead }),
                false => ((call + after).saturating_sub(lead), Event::random(rng, replicas)),
            }
        };
        let mut events = Vec::from_iter((0..4).map(event));
        events.truncate(rng.usize(only_kills.into()..=4));
        // Each rollback undoes a keyed write, which its caller then repeats.
        for (index, (at, event)) in events.iter().enumerate().filter(|_| keys[0] == BY_SEAWALL) {
            let Event::RollBack { behind, .. } = *event else { continue };
            let (number, is_queued) = (MAX_WRITES + index, rng.u8(..3) == 0);
            for after in [
                behind / 10,
                behind + millis(rng, &[1, 500]),
                behind + millis(rng, &[4000, 20_000]),
            ] {
                let mut plan = Plan::write(number, Some(number), is_queued);
                plan.copy = calls.len();
                calls.push((*at + after, rng.usize(..replicas), plan));
            }
        }
        Self {
            replicas,
            keys,
            settings,
            has_small_journal: rng.u8(..8) == 0,
            faults,
            store_faults,
            calls,
            events,
        }
    }

    /// For a primary that honours no keys.
    pub(super) fn add_settings(&mut self, settings: &str) {
        self.keys[0] = BY_SEAWALL;
        self.settings = format!("{}\n    {settings}", self.settings);
    }

    pub(super) fn keep_one_replica(&mut self) {
        self.replicas = 1;
        self.calls.iter_mut().for_each(|(_, replica, _)| *replica = 0);
        for (_, event) in &mut self.events {
            if let Event::Stop { replica, .. } | Event::CutOff { replica: Some(replica), .. } =
                event
            {
                *replica = 0;
            }
        }
    }

    /// The primary, and the spare.
    pub fn honours_keys(&self) -> [bool; 2] {
        self.keys.map(|it| it == BY_PROVIDER)
    }

    pub fn policy(&self) -> Policy {
        let Self { keys: [keys, spare_keys], settings, .. } = self;
        let yaml = format!(
            "
store: {{ path: /unused }}
defaults:
  timeout: {{ connect: 200ms, attempt: 1s, total: 8s, idle: 1s, response: 20s }}
  throttle: {{ max_wait: 6s }}
  stream: {{ closing_events: ['[DONE]'] }}
  rules:
    - {{ name: not_processed, when: {{ code: not_processed }}, class: transient, processed: false }}
upstreams:
  spare: {{ url: 'http://spare', idempotency: {spare_keys} }}
  main:
    url: http://main
    idempotency: {keys}
    {settings}
"
        );
        parse(yaml)
    }
}

impl Event {
    fn random(rng: &mut Rng, replicas: usize) -> Self {
        let replica = rng.usize(..replicas);
        match rng.u8(..10) {
            0..4 => Self::Stop {
                replica,
                by_kill: rng.u8(..3) > 0,
                down: millis(rng, &[1, 900, 20_000]),
            },
            4..6 => Self::CutOff {
                replica: rng.bool().then_some(replica),
                span: millis(rng, &[300, 4000, 20_000]),
            },
            6 => Self::RestartFromLog,
            _ => Self::RollBack {
                behind: millis(rng, &[0, 50, 1000, 5000, 25_000]),
                again: (rng.u8(..5) == 0).then(|| millis(rng, &[1500, 10_000])),
            },
        }
    }
}
