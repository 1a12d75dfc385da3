//! Random policies.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use fastrand::Rng;

use super::millis;
use crate::policy::{self, Policy};

#[derive(Clone, Debug)]
pub struct Settings {
    pub attempts: u32,
    pub connect: Duration,
    pub attempt: Duration,
    pub total: Duration,
    pub max_wait: Duration,
    pub provider_honours_keys: bool,
    pub slots: Option<usize>,
    /// Callers reach a pool of the provider and the spare.
    is_pooled: bool,
    /// `hedge.after`, if hedging is on.
    pub hedge: Option<Duration>,
    others: Vec<&'static str>,
}

/// One of each is picked.
const OTHER_KEYS: [&[&str]; 4] = [
    &[
        "breaker: off",
        "breaker: { window: 10m }",
        "breaker: { failures: 1, open_for: 1s, window: 10m }",
        "breaker: { failures: 2, min_calls: 3, window: 10m }",
        "breaker: { failures: 3, open_for: 100ms, window: 10m, per: [credential] }",
    ],
    &[
        "",
        "",
        "rate_limit: { requests: 2/s, burst: 1 }",
        "rate_limit: [{ requests: 20/s }, { requests: 3/s, per: [credential] }]",
    ],
    &[
        "",
        "",
        "fallback: { stale: 10m }",
        "fallback: { upstream: spare }",
        "fallback: [{ stale: 1s }, { upstream: spare }, { respond: { status: 200, body: fixed } }]",
    ],
    &["", "", "", "errors: envelope"],
];

impl Settings {
    pub fn random(rng: &mut Rng) -> Self {
        let attempt = millis(rng, &[200, 1000, 5000]);
        Self {
            attempts: rng.u32(1..=5),
            connect: millis(rng, &[50, 200]),
            attempt,
            total: attempt * rng.u32(1..=4),
            max_wait: millis(rng, &[300, 2000, 30_000]),
            provider_honours_keys: rng.u8(..4) == 0,
            slots: rng.bool().then(|| rng.usize(1..4)),
            is_pooled: rng.u8(..4) == 0,
            // Above the time to connect, so that a provider that is well is not hedged.
            hedge: (rng.u8(..3) == 0).then(|| millis(rng, &[40, 100])),
            others: OTHER_KEYS.iter().map(|choices| *rng.choice(*choices).unwrap()).collect(),
        }
    }

    /// What is a fact about the provider, or holds calls in flight, stays.
    pub fn edited(&self, rng: &mut Rng) -> Self {
        Self {
            provider_honours_keys: self.provider_honours_keys,
            slots: self.slots,
            is_pooled: self.is_pooled,
            ..Self::random(rng)
        }
    }

    pub fn fails_over(&self) -> bool {
        self.others.iter().any(|key| key.contains("spare"))
    }

    pub fn policy(&self) -> Policy {
        let Self { attempts, connect, attempt, total, max_wait, .. } = self;
        let keys = if self.provider_honours_keys { "{ handled_by: upstream }" } else { "off" };
        let slots = self
            .slots
            .map_or("{ max: auto }".into(), |max| format!("{{ max: {max}, max_waiting: 4 }}"));
        let hedge = self.hedge.map_or("off".into(), |after| format!("{{ after: {after:?} }}"));
        let mut others = self.others.join("\n    ");
        let mut name = "main";
        if self.is_pooled {
            let pool = "pool: [{ upstream: first, forward_credentials: true }, spare]";
            (name, others) =
                ("first", format!("{others}\n  main:\n    {pool}\n    hedge: {hedge}"));
        }
        let yaml = format!(
            "
defaults:
  timeout: {{ connect: {connect:?}, attempt: {attempt:?}, total: {total:?}, idle: 1s, response: 20s }}
  retry: {{ attempts: {attempts}, base_delay: 40ms }}
  throttle: {{ max_wait: {max_wait:?} }}
  stream: {{ closing_events: ['[DONE]'] }}
  neutral_headers: [x-call]
  rules:
    - {{ name: not_processed, when: {{ code: not_processed }}, class: transient, processed: false }}
    - {{ name: hopeless, when: {{ code: hopeless }}, class: permanent, remember: {{ for: 10s }} }}
upstreams:
  spare: {{ url: 'http://spare' }}
  {name}:
    url: http://main
    idempotency: {keys}
    concurrency: {slots}
    hedge: {hedge}
    {others}
"
        );
        parse(yaml)
    }
}

/// Parsing would be half the cost of a schedule.
pub fn parse(yaml: String) -> Policy {
    thread_local! {
        static PARSED: RefCell<HashMap<String, Policy>> = RefCell::default();
    }
    let parse = |yaml: &String| policy::parse(yaml).unwrap_or_else(|it| panic!("{it}\n{yaml}"));
    PARSED.with_borrow_mut(|parsed| {
        if parsed.len() > 2000 {
            parsed.clear();
        }
        parsed.entry(yaml).or_insert_with_key(parse).clone()
    })
}
