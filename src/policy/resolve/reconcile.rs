//! Adjusts defaults so that they never cut short a value that the user wrote.
//!
//! Where one value bounds another, the one that the user did not write gives way, be it built in
//! or a preset's. If the user wrote both, they contradict each other.

use std::time::Duration;

use bytesize::ByteSize;
use humantime::format_duration;

use crate::policy::{
    model::Timeout,
    raw::{
        layer_keys::{LayerKeys, QueueKeys, RetryKeys, TimeoutKeys},
        merge::{if_on, set_computed},
        policy_keys::{LimitsKeys, ProcessKeys},
        read::{OrAuto, OrOff, Spanned, unless_off},
        reader::Reader,
        scalars::{BoundedCount, BoundedSize, Delay, Fraction},
    },
};

use crate::util::cgroup;

/// Of `limits.memory`: what a connection takes while it waits unread, the kernel's part included.
const MEMORY_PER_CONNECTION: u64 = 8 << 10;

/// A duration or a byte size, which can bound another.
trait Magnitude: Sized {
    type Value: PartialOrd + Copy;

    fn size(&self) -> Self::Value;

    fn set(key: &mut Spanned<Self>, size: Self::Value);
}

impl Magnitude for OrOff<Duration> {
    type Value = Duration;

    fn size(&self) -> Duration {
        self.0.unwrap_or(Timeout::NEVER)
    }

    fn set(key: &mut Spanned<Self>, size: Duration) {
        if size < Timeout::NEVER {
            set_computed(key, Self(Some(size)), format_duration(size));
        } else {
            set_computed(key, Self(None), "off");
        }
    }
}

impl Magnitude for Delay {
    type Value = Duration;

    fn size(&self) -> Duration {
        self.0
    }

    fn set(key: &mut Spanned<Self>, size: Duration) {
        set_computed(key, Self(size), format_duration(size));
    }
}

impl Magnitude for OrOff<Delay> {
    type Value = Duration;

    fn size(&self) -> Duration {
        self.0.map_or(Duration::ZERO, |delay| delay.0)
    }

    fn set(key: &mut Spanned<Self>, size: Duration) {
        set_computed(key, Self(Some(Delay(size))), format_duration(size));
    }
}

impl<const MIN: u64, const MAX: u64> Magnitude for BoundedSize<MIN, MAX> {
    type Value = u64;

    fn size(&self) -> u64 {
        self.0
    }

    fn set(key: &mut Spanned<Self>, size: u64) {
        set_computed(key, Self(size), ByteSize(size));
    }
}

/// Makes `inner` no more than `outer`, whose key is `outer_key`.
fn fit<A: Magnitude, B: Magnitude<Value = A::Value>>(
    inner: &mut Option<Spanned<A>>,
    outer: &mut Option<Spanned<B>>,
    outer_key: &str,
    reader: &mut Reader,
) {
    let (Some(inner), Some(outer)) = (inner, outer) else { return };
    if inner.size() <= outer.size() {
        return;
    }
    match (inner.by_user, outer.by_user) {
        (true, true) => reader.conflict(
            &inner.node,
            &outer.node,
            format!(
                "{{value}} is more than the `{outer_key}` at {{other}}, which bounds it; \
                 change one, or leave one out and it will follow the other"
            ),
        ),
        (false, true) => A::set(inner, outer.size()),
        (_, false) => B::set(outer, inner.size()),
    }
}

fn written<T>(key: &Option<Spanned<T>>) -> Option<&T> {
    key.as_ref().filter(|key| key.by_user).map(|key| &key.value)
}

fn unwritten<T>(key: &mut Option<Spanned<T>>) -> Option<&mut Spanned<T>> {
    key.as_mut().filter(|key| !key.by_user)
}

fn raise(key: &mut Option<Spanned<OrOff<Duration>>>, least: Duration) {
    if let Some(key) = unwritten(key).filter(|key| key.size() < least) {
        Magnitude::set(key, least);
    }
}

/// Rounds up to whole seconds, and stays within what a policy may hold.
fn seconds(count: f64) -> Duration {
    Duration::from_secs(count.ceil().min(Timeout::NEVER.as_secs_f64()) as u64)
}

/// The waits of a backoff, in seconds.
fn waits(base: Delay, multiplier: f64, max: Delay) -> impl Iterator<Item = f64> {
    let next = move |wait: &f64| Some((wait * multiplier).min(max.0.as_secs_f64()));
    std::iter::successors(Some(base.0.as_secs_f64()), next)
}

pub(super) fn memory(limits: &LimitsKeys) -> Option<u64> {
    let OrAuto(written) = &limits.memory.as_ref()?.value;
    written.as_ref().map_or_else(cgroup::memory_limit, |size| size.0.map(|size| size.0))
}

/// Lowers the limits that the user did not write to their shares of `memory`.
fn follow_memory(limits: &mut LimitsKeys, memory: u64) {
    let connections = u32::try_from(memory / MEMORY_PER_CONNECTION).unwrap_or(u32::MAX);
    if let Some(key) = unwritten(&mut limits.connections).filter(|key| key.0 > connections) {
        set_computed(key, BoundedCount(connections), connections);
    }
    if let Some(buffer) = unwritten(&mut limits.buffer).filter(|key| key.0 > memory / 4) {
        Magnitude::set(buffer, memory / 4);
        // With many upstreams, one can count on little more than the common half of the buffer.
        if let Some(replay) = unwritten(&mut limits.replay).filter(|key| key.0 > memory / 8) {
            Magnitude::set(replay, memory / 8);
        }
    }
}

pub(super) fn process(keys: &mut ProcessKeys, reader: &mut Reader) {
    if let Some(limits) = &mut keys.limits {
        if let Some(memory) = memory(limits) {
            follow_memory(limits, memory);
        }
        fit(&mut limits.replay, &mut limits.buffer, "buffer", reader);
    }
    if let Some(shutdown) = &mut keys.shutdown {
        // A call accepted at the end of a long drain still needs the default grace to finish.
        if let Some(drain) = written(&shutdown.drain).map(Magnitude::size)
            && let Some(grace) = unwritten(&mut shutdown.grace).filter(|grace| grace.0 <= drain)
        {
            Magnitude::set(grace, (grace.0 + drain).min(Timeout::NEVER));
        }
        fit(&mut shutdown.drain, &mut shutdown.grace, "grace", reader);
    }
}

/// `given_attempt` is what `timeout.attempt` would be had the user written none.
pub(super) fn layer(layer: &mut LayerKeys, given_attempt: Option<Duration>, reader: &mut Reader) {
    if let Some(retry) = layer.retry.as_mut().filter(|retry| retry.on) {
        fit(&mut retry.keys.base_delay, &mut retry.keys.max_delay, "max_delay", reader);
    }
    if let Some(queue) = layer.queue.as_mut().filter(|queue| queue.on) {
        self::queue(&mut queue.keys, reader);
    }
    if let Some(breaker) = layer.breaker.as_mut().map(|breaker| &mut breaker.keys)
        && (written(&breaker.min_calls).is_some()
            || matches!(written(&breaker.failures), Some(OrOff(None))))
        && let Some(rate) = unwritten(&mut breaker.failure_rate)
    {
        // Neither key has a meaning without a rate.
        set_computed(rate, OrOff(Some(Fraction(0.5))), "50%");
    }
    let needed = time_needed(layer, given_attempt);
    if let Some(timeout) = layer.timeout.as_mut().filter(|timeout| timeout.on) {
        self::timeout(&mut timeout.keys, needed, reader);
    }
}

/// The `total` that leaves room for the attempts and waits that the user wrote.
fn time_needed(layer: &LayerKeys, given_attempt: Option<Duration>) -> Option<Duration> {
    let (timeout, retry) = (if_on(&layer.timeout)?, if_on(&layer.retry));
    let in_line = layer.throttle.as_ref().and_then(|throttle| written(&throttle.keys.max_wait));
    let waiting = retry.and_then(backoff).unwrap_or(0.0);
    let waiting = waiting.max(in_line.map_or(0.0, |wait| wait.0.as_secs_f64()));
    let sending = written(&timeout.attempt).map_or(0.0, |attempt| {
        let attempt = attempt.size().as_secs_f64();
        let attempts = retry.and_then(|retry| written(&retry.attempts)).map(|n| f64::from(n.0));
        let given = timeout.total.as_ref().zip(given_attempt);
        // A longer attempt still gets as many tries as the default had room for.
        let room = given.map(|(total, attempt)| total.size().div_duration_f64(attempt));
        attempt * attempts.or(room).unwrap_or(1.0)
    });
    // A write does not start with less than a third of `total` left.
    Some(seconds((sending + waiting).max(waiting * 1.6)))
}

/// The longest that the waits between attempts come to, if the user wrote a key that sets them.
fn backoff(retry: &RetryKeys) -> Option<f64> {
    let (attempts, base) = (retry.attempts.as_ref()?, retry.base_delay.as_ref()?);
    let (multiplier, max) = (retry.multiplier.as_ref()?, retry.max_delay.as_ref()?);
    let jitter = retry.jitter.as_ref()?.0.map_or(0.0, |share| share.0);
    let all: f64 = waits(**base, multiplier.0, **max).take(attempts.0 as usize - 1).sum();
    (attempts.by_user || base.by_user || multiplier.by_user).then_some(all * (1.0 + jitter))
}

fn timeout(keys: &mut TimeoutKeys, needed: Option<Duration>, reader: &mut Reader) {
    // An inner limit that is `off` is no conflict: the outer one still applies.
    fn is_off(key: &Option<Spanned<OrOff<Duration>>>) -> bool {
        key.as_ref().is_some_and(|key| key.0.is_none())
    }
    raise(&mut keys.total, needed.unwrap_or_default());
    if let Some(first_token) = written(&keys.first_token).and_then(|limit| limit.0) {
        raise(&mut keys.attempt, first_token);
        raise(&mut keys.idle, first_token);
    }
    if let Some(connect) = written(&keys.connect).and_then(|connect| connect.0) {
        fit(&mut keys.connect, &mut keys.attempt, "attempt", reader);
        if written(&keys.total).is_some_and(|total| total.size() < connect) {
            fit(&mut keys.connect, &mut keys.total, "total", reader);
        }
    }
    if let Some(attempt) = keys.attempt.as_mut().filter(|attempt| attempt.0.is_none()) {
        attempt.by_user = false;
    }
    fit(&mut keys.attempt, &mut keys.total, "total", reader);
    if written(&keys.idle).is_some() && !is_off(&keys.idle) {
        fit(&mut keys.idle, &mut keys.response, "response", reader);
    }
    let longest = unless_off(&keys.total).or(unless_off(&keys.attempt));
    raise(&mut keys.response, longest.unwrap_or_default());

    // Whoever limits an attempt or a call, in a policy or a preset of their own, limits writes too.
    let mut limits = [&keys.attempt, &keys.total].into_iter().flatten();
    if let Some(limit) = limits.find(|limit| !reader.is_built_in(&limit.node))
        && let Some(write) = keys.write.as_mut().filter(|write| reader.is_built_in(&write.node))
    {
        let shown = limit.0.map_or("off".into(), |limit| format_duration(limit).to_string());
        set_computed(write, OrAuto(Some(limit.value)), shown);
    }
}

fn queue(keys: &mut QueueKeys, reader: &mut Reader) {
    fit(&mut keys.base_delay, &mut keys.max_delay, "max_delay", reader);
    let QueueKeys {
        expires_after: Some(expiry),
        rounds: Some(rounds),
        base_delay: Some(base),
        max_delay: Some(max),
    } = keys
    else {
        return;
    };
    // Twice what the plain schedule takes, since waits vary.
    if !expiry.by_user && (rounds.by_user || base.by_user) {
        let counted = if rounds.by_user { rounds.0 as usize - 1 } else { 1 };
        let needed = seconds(2.0 * waits(**base, 2.0, **max).take(counted).sum::<f64>());
        if needed > **expiry {
            set_computed(expiry, needed, format_duration(needed));
        }
    } else if expiry.by_user && !rounds.by_user {
        let mut left = 2.0 * expiry.as_secs_f64();
        let within = waits(**base, 2.0, **max).take(1_000_000).take_while(|wait| {
            left -= wait;
            left > 0.0
        });
        let needed = within.count() as u32;
        if needed > rounds.0 {
            set_computed(rounds, BoundedCount(needed), needed);
        }
    }
}
