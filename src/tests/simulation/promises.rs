//! What must be true of every schedule, judged by what the callers and the provider saw.

use std::time::Duration;

use http::Method;
use tokio::time::Instant;

use super::{
    Played,
    caller::{Plan, Seen},
    policy::Settings,
    provider::{Act, Arrival, END, Provider},
};
use crate::{guard::BreakerState, proxy::Proxy};

/// Timers fire on the next millisecond.
const SLACK: Duration = Duration::from_millis(10);

macro_rules! ensure {
    ($holds:expr, $($broken:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($broken)*));
        }
    };
}
pub(super) use ensure;

pub const PATHS: &str = "memory stale default failover proxy unknown caller_left \
                         attempts unsafe_to_resend deadline circuit_open rate_limited overloaded";

pub fn check(played: &Played) -> Result<(), String> {
    let arrivals = played.provider.arrivals();
    for (plan, seen) in &played.calls {
        let sends = Vec::from_iter(arrivals.iter().filter(|arrival| arrival.call == plan.number));
        let call = Judged { played, plan, seen, sends };
        let checks = [
            Judged::few_sends,
            Judged::never_twice,
            Judged::in_time,
            Judged::true_answer,
            Judged::private,
        ];
        checks
            .iter()
            .try_for_each(|check| check(&call))
            .map_err(|broken| format!("call {}: {broken}", plan.number))?;
    }
    no_retry_sooner_than_asked(played, &arrivals)?;
    within_the_bulkhead(played, &arrivals)?;
    nothing_leaked(played)
}

impl Played {
    /// A call keeps the policy under which it began, which may be any of them.
    fn most<T: Ord>(&self, setting: impl Fn(&Settings) -> T) -> T {
        self.settings.iter().map(setting).max().unwrap()
    }
}

struct Judged<'a> {
    played: &'a Played,
    plan: &'a Plan,
    seen: &'a Seen,
    sends: Vec<&'a Arrival>,
}

impl Judged<'_> {
    fn few_sends(&self) -> Result<(), String> {
        for spare in [false, true] {
            let count = self.sends.iter().filter(|send| send.spare == spare).count();
            ensure!(count as u32 <= self.played.most(|s| s.attempts), "sent {count} times");
        }
        if let Ok(told) = self.seen.header("seawall-attempts").parse::<usize>() {
            ensure!(self.sends.len() <= told, "sent more often than its header says");
        }
        let is_late = |send: &&Arrival| self.seen.left.is_some_and(|left| send.at > left);
        ensure!(!self.sends.iter().any(is_late), "sent after its caller left");
        Ok(())
    }

    fn never_twice(&self) -> Result<(), String> {
        if self.plan.method != Method::POST {
            return Ok(());
        }
        let Some(first) = self.sends.iter().position(|send| send.act.may_have_had_effect()) else {
            return Ok(());
        };
        let (effect, later) = (self.sends[first], &self.sends[first + 1..]);
        let keyed = self.played.settings[0].provider_honours_keys && !effect.spare;
        if keyed {
            let same_key =
                |send: &&Arrival| !send.spare && !send.key.is_empty() && send.key == effect.key;
            ensure!(later.iter().all(same_key), "a write was repeated without its key");
        } else {
            ensure!(later.is_empty(), "a write was sent twice");
        }
        let settled = keyed && later.last().is_some_and(|last| last.act == Act::Refuse);
        let told = self.seen.header("seawall-class") == "success"
            || self.seen.header("seawall-outcome") == "unknown";
        ensure!(
            told || settled || self.seen.head.is_none(),
            "a write that may have happened looks as if it had not"
        );
        Ok(())
    }

    fn in_time(&self) -> Result<(), String> {
        let Some((answered, ..)) = self.seen.head else {
            ensure!(self.seen.left.is_some(), "got no answer");
            return Ok(());
        };
        let total = self.played.most(|s| s.total);
        let failed_over = self.played.settings.iter().any(Settings::fails_over);
        let allowed =
            self.plan.timeout.unwrap_or(Duration::MAX).min(total * (1 + u32::from(failed_over)));
        let is_write = self.plan.method == Method::POST;
        // A write runs on to its head, and then to the end of a small body.
        let overrun = if is_write { 2 * self.played.most(|s| s.attempt) } else { Duration::ZERO };
        ensure!(answered <= self.seen.began + allowed + overrun + SLACK, "was answered late");

        let is_unsafe = is_write && !self.played.settings[0].provider_honours_keys;
        let last_start =
            self.seen.began + self.plan.timeout.unwrap_or(total).min(total) * 2 / 3 + SLACK;
        let is_late = |send: &&Arrival| is_unsafe && !send.spare && send.at > last_start;
        ensure!(!self.sends.iter().any(is_late), "an unsafe write began with too little time left");
        Ok(())
    }

    fn true_answer(&self) -> Result<(), String> {
        let (Some((_, status, _)), Some(body)) = (&self.seen.head, &self.seen.body) else {
            return Ok(());
        };
        let source = self.seen.header("seawall-source");
        let is_whole = body.ends_with(END) || body.contains(r#""error":"#) || source == "default";
        ensure!(!status.is_success() || is_whole, "a broken answer looks whole");
        ensure!(
            self.plan.method == Method::GET || !["stale", "default"].contains(&source),
            "a write got a made-up answer"
        );
        Ok(())
    }

    fn private(&self) -> Result<(), String> {
        let own = |send: &&Arrival| {
            send.credential == if send.spare { "" } else { &self.plan.credential }
        };
        ensure!(self.sends.iter().all(own), "its credential went astray");
        let whose =
            self.seen.body.as_deref().and_then(|body| body.split_once("for <")?.1.split_once('>'));
        let expected = if self.seen.header("seawall-source") == "failover" {
            ""
        } else {
            &self.plan.credential
        };
        ensure!(whose.is_none_or(|(whose, _)| whose == expected), "got another caller's answer");
        Ok(())
    }
}

fn no_retry_sooner_than_asked(_: &Played, arrivals: &[Arrival]) -> Result<(), String> {
    for throttled in arrivals {
        let (Act::Throttle(Some(wait)), Some((from, true))) = (throttled.act, throttled.ended)
        else {
            continue;
        };
        let is_retry =
            |later: &&Arrival| (later.call, later.spare) == (throttled.call, throttled.spare);
        for later in arrivals.iter().filter(is_retry).filter(|later| later.at > from) {
            ensure!(later.at >= from + wait, "call {} was resent sooner than asked", later.call);
        }
    }
    Ok(())
}

fn within_the_bulkhead(played: &Played, arrivals: &[Arrival]) -> Result<(), String> {
    let Some(slots) = played.settings[0].slots else { return Ok(()) };
    for arrival in arrivals {
        let is_open = |other: &&Arrival| {
            !other.spare
                && other.at <= arrival.at
                && other.ended.is_none_or(|(end, _)| end > arrival.at)
        };
        ensure!(
            arrivals.iter().filter(is_open).count() <= slots,
            "more calls in flight than slots"
        );
    }
    Ok(())
}

fn nothing_leaked(played: &Played) -> Result<(), String> {
    for seen in &played.afterwards {
        let is_fresh =
            seen.header("seawall-class") == "success" && seen.header("seawall-source").is_empty();
        ensure!(is_fresh, "a provider that is well again is still not reached: {seen:?}");
    }
    for upstream in played.proxy.snapshot().upstreams() {
        let state = &upstream.state;
        ensure!(
            state.breaker_state(Instant::now()) != BreakerState::Open,
            "a breaker is stuck open"
        );
    }
    holds_nothing(&played.proxy)
}

pub fn holds_nothing(proxy: &Proxy) -> Result<(), String> {
    ensure!(proxy.buffered_bytes() == 0, "a buffer leaked");
    for upstream in proxy.snapshot().upstreams() {
        let state = &upstream.state;
        ensure!(state.in_flight.get() + state.waiting.get() == 0, "a call is still counted");
    }
    Ok(())
}

pub fn describe(played: &Played, start: Instant) -> String {
    let settings = played.settings.iter().map(|settings| format!("{settings:?}"));
    let calls = played.calls.iter().map(|(plan, seen)| describe_call(plan, seen, start));
    Vec::from_iter(settings.chain(calls).chain(describe_sends(&played.provider, start))).join("\n")
}

pub fn describe_call(plan: &Plan, seen: &Seen, start: Instant) -> String {
    let head = seen.head.as_ref().map(|(at, status, headers)| (*at - start, status, headers));
    let left = seen.left.map(|at| at - start);
    format!("{plan:?}\n    began {:?}, left {left:?}, {head:?} {:?}", seen.began - start, seen.body)
}

pub fn describe_sends(provider: &Provider, start: Instant) -> impl Iterator<Item = String> {
    provider.arrivals().into_iter().map(move |send| {
        let Arrival { at, spare, call, copy, life, act, ended, .. } = send;
        let (at, ended) = (at - start, ended.map(|(at, answered)| (at - start, answered)));
        format!(
            "{at:?}: call {call}, copy {copy}, life {life}, spare {spare}, {act:?}, ended {ended:?}"
        )
    })
}

/// Those of [`PATHS`] that the schedule took.
pub fn paths(played: &Played) -> Vec<String> {
    let of_call = |(_, seen): &(Plan, Seen)| {
        let words =
            ["seawall-source", "seawall-stopped", "seawall-outcome"].map(|it| seen.header(it));
        let words = words.into_iter().filter(|word| !word.is_empty());
        let no_room = seen.body.iter().filter(|it| it.contains("overloaded")).map(|_| "overloaded");
        Vec::from_iter(
            words.chain(no_room).chain(seen.left.map(|_| "caller_left")).map(str::to_owned),
        )
    };
    played.calls.iter().flat_map(of_call).collect()
}
