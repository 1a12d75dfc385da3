//! Parses `Retry-After`, rate limit headers and the other forms in which providers state a wait.

use std::{
    cell::OnceCell,
    str,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use http::{
    HeaderMap, HeaderName,
    header::{DATE, RETRY_AFTER},
};
use smallvec::SmallVec;

use super::{evidence::Evidence, rate_limit_header};
use crate::policy::{Route, Timeout, Unit};

const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
/// No limit takes thirty years to reset, so a number this large is a Unix time.
const EPOCH_SECONDS: f64 = 1e9;
const EPOCH_MILLISECONDS: f64 = 1e12;
const DAY: f64 = 86_400.0;

/// One of a provider's limits, as an answer's headers report it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance {
    pub unit: Unit,
    pub limit: Option<u64>,
    pub remaining: u64,
    /// The time to a full refill.
    pub reset: Option<Duration>,
}

pub type Allowances = SmallVec<[Allowance; 4]>;

/// The limits that an answer reports. One whose remainder is not a count, such as -1, is left out.
pub fn allowances(route: &Route, headers: &HeaderMap, now: impl Fn() -> SystemTime) -> Allowances {
    read_allowances(route, headers, &ProviderClock::new(headers, &now))
}

fn read_allowances(route: &Route, headers: &HeaderMap, clock: &ProviderClock) -> Allowances {
    // These names are long and alike. Comparing lengths is quicker than hashing each.
    let sent = SmallVec::<[_; 32]>::from_iter(headers.iter().map(|(name, v)| (name.as_str(), v)));
    let value = |name: &HeaderName| {
        let name = name.as_str();
        sent.iter().find(|(sent, _)| *sent == name).map(|(_, value)| value.as_bytes())
    };
    let limits = route.throttle.limit_headers.iter();
    let standard = value(&rate_limit_header::NAME).map(|_| rate_limit_header::read(headers));
    limits
        .filter_map(|names| {
            Some(Allowance {
                unit: names.counts,
                remaining: count(value(&names.remaining)?)?,
                limit: names.limit.as_ref().and_then(value).and_then(count),
                reset: names.reset.as_ref().and_then(value).and_then(|text| clock.reset(text)),
            })
        })
        .chain(standard.into_iter().flatten())
        .collect()
}

#[derive(Clone, Copy)]
pub(super) struct Hint {
    pub wait: Duration,
    pub is_refill: bool,
}

/// How long the provider asks a caller to wait, from the most exact source that can be read.
pub(super) fn hint(
    route: &Route,
    evidence: &Evidence,
    now: &dyn Fn() -> SystemTime,
) -> Option<Hint> {
    let headers = evidence.headers();
    let clock = ProviderClock::new(headers, now);
    let values = |name| headers.get_all(name).into_iter().map(|value| value.as_bytes());
    let in_milliseconds = |value| number(trimmed(value)?).map(|count| seconds(count / 1000.0));
    let from_preset = || {
        let found = evidence.find(&route.dialect.wait_from);
        found.values.iter().filter_map(|value| clock.wait(value)).max()
    };
    let until_reset = |limits: Allowances| {
        limits.iter().filter(|limit| limit.remaining == 0).filter_map(|limit| limit.reset).max()
    };
    let from_spent_limit = || until_reset(read_allowances(route, headers, &clock));
    (values(RETRY_AFTER_MS).filter_map(in_milliseconds).max())
        .or_else(|| values(RETRY_AFTER).filter_map(|value| clock.wait(value)).max())
        .or_else(from_preset)
        // Unlike other resets, the standard's is when there is room again.
        .or_else(|| until_reset(rate_limit_header::read(headers)))
        .map(|wait| Hint { wait, is_refill: false })
        .or_else(|| from_spent_limit().map(|wait| Hint { wait, is_refill: true }))
}

/// The provider's clock, which may differ from ours. It is read only if a clock time turns up.
struct ProviderClock<'a> {
    headers: &'a HeaderMap,
    ours: &'a dyn Fn() -> SystemTime,
    since_1970: OnceCell<Duration>,
}

impl<'a> ProviderClock<'a> {
    fn new(headers: &'a HeaderMap, ours: &'a dyn Fn() -> SystemTime) -> Self {
        Self { headers, ours, since_1970: OnceCell::new() }
    }

    /// Reads a wait. A huge number is a clock time only if that time is not long past: taking
    /// 1000000000 seconds for a day in 2001 would turn "never" into "now".
    fn wait(&self, value: &[u8]) -> Option<Duration> {
        match number(trimmed(value)?) {
            Some(count) if count < EPOCH_SECONDS => Some(seconds(count)),
            Some(count) if epoch(count) < self.now().as_secs_f64() - DAY => Some(Timeout::NEVER),
            _ => self.reset(value),
        }
    }

    /// Reads `2`, `0.5`, `1m0.5s`, `20ms`, a Unix time, an RFC 3339 time or an HTTP date.
    fn reset(&self, value: &[u8]) -> Option<Duration> {
        // A fast path for the two forms that most successful responses carry.
        match leading_digits(value) {
            Some((count @ ..1_000_000, b"ms")) => return Some(Duration::from_millis(count)),
            Some((count @ ..1_000_000, b"" | b"s")) => return Some(Duration::from_secs(count)),
            _ => {}
        }
        let text = trimmed(value)?;
        let left = if let Some(count) = number(text) {
            if count < EPOCH_SECONDS {
                return Some(seconds(count));
            }
            Duration::try_from_secs_f64(epoch(count))
                .map_or(Timeout::NEVER, |time| time.saturating_sub(self.now()))
        } else if let Some(count) = text.strip_suffix('s').and_then(number) {
            seconds(count)
        } else if text.ends_with(['s', 'm', 'h']) {
            text.parse::<jiff::SignedDuration>().ok()?.try_into().ok()?
        } else {
            let time = match text.parse::<jiff::Timestamp>() {
                Ok(time) => time.as_duration().try_into().unwrap_or_default(),
                Err(_) => since_1970(httpdate::parse_http_date(text).ok()?),
            };
            time.saturating_sub(self.now())
        };
        Some(left.min(Timeout::NEVER))
    }

    fn now(&self) -> Duration {
        *self.since_1970.get_or_init(|| {
            let date = self.headers.get(DATE).and_then(|date| date.to_str().ok());
            let theirs = date.and_then(|date| httpdate::parse_http_date(date).ok());
            since_1970(theirs.unwrap_or_else(self.ours))
        })
    }
}

fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn epoch(count: f64) -> f64 {
    if count < EPOCH_MILLISECONDS { count } else { count / 1000.0 }
}

fn seconds(count: f64) -> Duration {
    Duration::try_from_secs_f64(count).map_or(Timeout::NEVER, |wait| wait.min(Timeout::NEVER))
}

/// The first digit rules out signs, `NaN` and `inf`.
fn number(text: &str) -> Option<f64> {
    text.starts_with(|first: char| first.is_ascii_digit()).then(|| text.parse().ok())?
}

/// Reads `100`, `99.0`, and the `100, 100;w=60` of the draft standard.
fn count(value: &[u8]) -> Option<u64> {
    let (count, rest) = leading_digits(value.trim_ascii())?;
    matches!(rest.trim_ascii_start(), [] | [b',' | b';' | b'.', ..]).then_some(count)
}

fn leading_digits(text: &[u8]) -> Option<(u64, &[u8])> {
    let (count, length): (Option<u64>, _) = atoi::FromRadix10Checked::from_radix_10_checked(text);
    Some((count.filter(|_| length > 0)?, text.get(length..)?))
}

fn trimmed(value: &[u8]) -> Option<&str> {
    str::from_utf8(value.trim_ascii()).ok()
}
