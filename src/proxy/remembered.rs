//! Answers a repeat of a hopeless call locally, with the provider's own reply.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use foldhash::HashMap;
use http::header::ACCEPT_ENCODING;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{Body, Call, Outcome, Proxy, Source, UpstreamState, report};
use crate::{
    classify::{self, RequestView, ResponseView},
    guard::NegativeCache,
    policy::{Canned, Class, Remember, Rule, Selector},
    util::Digest,
};

const MAX_REPLY: usize = 64 << 10;

/// The rules that have something remembered, so that calls work out keys for those alone.
#[derive(Default)]
pub struct RulesInUse {
    any: AtomicBool,
    until: Mutex<HashMap<Arc<str>, Instant>>,
}

pub fn recall(proxy: &Proxy, call: &Call) -> Option<Outcome> {
    let reply = keys_in_use(call)
        .into_iter()
        .find_map(|(key, rule)| cache(proxy, call).recall(key, rule, Instant::now()))?;
    // Judged anew, so that it follows an edit of the rules.
    let answer = ResponseView { status: reply.status, headers: &reply.headers, body: &reply.body };
    let verdict = classify::classify(&call.route.policy, &answer, SystemTime::now);
    let remember = verdict.rule.as_ref()?.remember.as_ref()?;
    // The queue holds a refused account's calls itself, and must learn when it is mended.
    if call.is_queued && (verdict.class == Class::Critical || remember.by.is_empty()) {
        return None;
    }
    call.route.state.metrics.count_shielded(Source::Memory.into());
    Some(Outcome::judged(Ok(reply.into()), verdict, Some(Source::Memory)))
}

pub fn learn(proxy: &Proxy, call: &Call, outcome: &Outcome) {
    let state = &call.route.state;
    if outcome.class == Class::Success && outcome.source != Some(Source::Failover) {
        for key in keys_in_use(call)
            .into_iter()
            .map(|(key, _)| key)
            .filter(|&key| cache(proxy, call).succeeded(key))
        {
            state.peers.iter().for_each(|peers| peers.succeeded(&state.name, key));
        }
    } else if let (Some(rule), Ok(reply), None) = (&outcome.rule, &outcome.result, outcome.source)
        && let (Some(remember), Body::Whole(body)) = (&rule.remember, reply.body())
        && body.len() <= MAX_REPLY
        && let Some(key) = key(call, &call.view(), rule, remember)
    {
        let now = Instant::now();
        let copy = || Canned::copy_of(reply.status(), reply.headers(), body);
        let run = cache(proxy, call).refused(&state.name, key, remember, copy, now);
        if run.count == remember.after && !state.is_shadow {
            report::remembered(call, rule, run.lasts);
        }
        state.note_rule_in_use(&rule.name, run.counts_until(now));
        if let Some(peers) = &state.peers {
            peers.refused(&state.name, key, &rule.name, run);
        }
    }
}

/// Has the provider asked about this call again, whatever it said before.
pub fn forget(proxy: &Proxy, call: &Call) {
    keys_in_use(call).into_iter().for_each(|(key, _)| _ = proxy.negative_cache.succeeded(key));
}

impl UpstreamState {
    pub fn note_rule_in_use(&self, rule: &Arc<str>, until: Instant) {
        let mut rules = self.remembering.until.lock();
        let latest = rules.entry(Arc::clone(rule)).or_insert(until);
        *latest = (*latest).max(until);
        self.remembering.any.store(true, Relaxed);
    }
}

fn cache<'p>(proxy: &'p Proxy, call: &Call) -> &'p NegativeCache {
    if call.route.state.is_shadow { &proxy.shadow.refusals } else { &proxy.negative_cache }
}

fn keys_in_use(call: &Call) -> SmallVec<[(Digest, &Remember); 2]> {
    let in_use = &call.route.state.remembering;
    if !in_use.any.load(Relaxed) {
        return SmallVec::new();
    }
    let rules: SmallVec<[_; 4]> = {
        let (mut until, now) = (in_use.until.lock(), Instant::now());
        until.retain(|_, until| now < *until);
        in_use.any.store(!until.is_empty(), Relaxed);
        let rules = call.route.policy.dialect.rules.iter();
        rules.filter(|rule| rule.remember.is_some() && until.contains_key(&rule.name)).collect()
    };
    let view = call.view();
    let rules = rules.into_iter().filter_map(|rule| Some((rule, rule.remember.as_ref()?)));
    rules.filter_map(|(rule, it)| Some((key(call, &view, rule, it)?, it))).collect()
}

/// `None` when the call lacks what the rule goes by, or its body cannot be read.
fn key(call: &Call, view: &RequestView, rule: &Rule, remember: &Remember) -> Option<Digest> {
    if let Some(first) = remember.by.first() {
        call.payload.bytes()?;
        if !matches!(first, Selector::WholeQuery | Selector::Body) {
            view.get(first)?;
        }
    }
    // The reply may be compressed, so it suits only callers that accept the same.
    let encodings = call.headers.get(ACCEPT_ENCODING).map_or(&[][..], |it| it.as_bytes());
    // Where `identity` is a guess, the query may hold a credential that it does not list.
    let is_guess = call.route.policy.doubts.unlisted;
    let target = if is_guess { call.target.as_str() } else { call.target.path() };
    let names = [&rule.name, target].map(str::as_bytes);
    Some(
        call.identity(view)
            .mix(Digest::of(names.into_iter().chain([encodings])))
            .mix(view.digest(&remember.by)),
    )
}
