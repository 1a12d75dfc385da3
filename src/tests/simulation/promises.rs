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
use crate::{guard::BreakerState, proxy::Proxy, telemetry::Counter, util::Forgettable};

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

pub const PATHS: &str = "learned_limit memory stale default failover proxy unknown caller_left \
                         attempts unsafe_to_resend deadline circuit_open rate_limited overloaded \
                         hedge_won hedge_lost hedged_at_spare first spare";

pub fn check(played: &Played) -> Result<(), String> {
    let arrivals = played.provider.arrivals();
    for (plan, seen) in &played.calls {
        let sends = Vec::from_iter(arrivals.iter().filter(|arrival| arrival.call == plan.number));
        let call = Judged { played, plan, seen, sends };
        let checks = [
            Judged::few_sends,
            Judged::never_twice,
            Judged::only_reads_overlap,
            Judged::no_retry_sooner_than_asked,
            Judged::in_time,
            Judged::true_answer,
            Judged::private,
        ];
        checks
            .iter()
            .try_for_each(|check| check(&call))
            .map_err(|broken| format!("call {}: {broken}", plan.number))?;
    }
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
    fn may_be_hedged(&self) -> bool {
        self.plan.method == Method::GET && self.played.most(|s| s.hedge.is_some())
    }

    fn only_reads_overlap(&self) -> Result<(), String> {
        let most = 1 + usize::from(self.may_be_hedged());
        for send in &self.sends {
            let at_once = self.sends.iter().filter(|other| other.is_open_at(send.at)).count();
            ensure!(at_once <= most, "was in flight {at_once} times at once");
        }
        Ok(())
    }

    fn few_sends(&self) -> Result<(), String> {
        for spare in [false, true] {
            let count = self.sends.iter().filter(|send| send.spare == spare).count();
            let most = self.played.most(|s| s.attempts) + u32::from(self.may_be_hedged());
            ensure!(count as u32 <= most, "sent {count} times");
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

    /// A hedge is no retry, and what it is told is not for the attempts that it races.
    fn no_retry_sooner_than_asked(&self) -> Result<(), String> {
        let holds_without = |hedge: Option<usize>| {
            let sends = self.sends.iter().enumerate().filter(|(index, _)| Some(*index) != hedge);
            let sends = sends.map(|(_, send)| send);
            sends.clone().all(|send| match (send.act, send.ended) {
                (Act::Throttle(Some(wait)), Some((from, true))) => !sends
                    .clone()
                    .any(|it| it.spare == send.spare && it.at > from && it.at < from + wait),
                _ => true,
            })
        };
        let mut hedges = (0..self.sends.len()).filter(|_| self.may_be_hedged()).map(Some);
        ensure!(holds_without(None) || hedges.any(holds_without), "was resent sooner than asked");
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
        let expected = if self.seen.header("seawall-upstream") == "spare" {
            ""
        } else {
            &self.plan.credential
        };
        ensure!(whose.is_none_or(|(whose, _)| whose == expected), "got another caller's answer");
        Ok(())
    }
}

fn within_the_bulkhead(played: &Played, arrivals: &[Arrival]) -> Result<(), String> {
    let Some(slots) = played.settings[0].slots else { return Ok(()) };
    for arrival in arrivals {
        let is_open = |other: &&Arrival| !other.spare && other.is_open_at(arrival.at);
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
    ensure!(!is_overloaded(&played.proxy), "a learned limit is stuck");
    holds_nothing(&played.proxy)
}

pub fn is_overloaded(proxy: &Proxy) -> bool {
    proxy.snapshot().upstreams().any(|it| it.state.overload_limit(Instant::now()).is_some())
}

pub fn holds_nothing(proxy: &Proxy) -> Result<(), String> {
    ensure!(proxy.buffered_bytes() == 0, "a buffer leaked");
    for upstream in proxy.snapshot().upstreams() {
        let state = &upstream.state;
        ensure!(state.in_flight.get() + state.waiting.get() == 0, "a call is still counted");
        ensure!(state.overloads.iter().all(|it| it.is_at_rest(Instant::now())), "a place leaked");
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
        let words = ["seawall-source", "seawall-stopped", "seawall-outcome", "seawall-upstream"]
            .map(|it| seen.header(it));
        let words = words.into_iter().filter(|word| !word.is_empty());
        let no_room = seen.body.iter().filter(|it| it.contains("overloaded")).map(|_| "overloaded");
        Vec::from_iter(
            words.chain(no_room).chain(seen.left.map(|_| "caller_left")).map(str::to_owned),
        )
    };
    let (snapshot, arrivals) = (played.proxy.snapshot(), played.provider.arrivals());
    let counts = snapshot.upstream("main").unwrap().state.metrics.snapshot();
    let [sent, won] = [Counter::Hedges, Counter::HedgesWon].map(|it| counts.get(&it).copied());
    let races = |send: &Arrival| {
        arrivals.iter().any(|it| it.call == send.call && !it.spare && it.is_open_at(send.at))
    };
    let at_spare = arrivals.iter().any(|send| send.spare && races(send));
    let hedges =
        [("hedge_won", won.is_some()), ("hedge_lost", sent > won), ("hedged_at_spare", at_spare)];
    let hedges = hedges.into_iter().filter(|(_, was_taken)| *was_taken).map(|(it, _)| it.into());
    let limit = played.was_overloaded.then(|| "learned_limit".to_owned());
    played.calls.iter().flat_map(of_call).chain(hedges).chain(limit).collect()
}
