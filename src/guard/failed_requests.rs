//! Requests whose retries have just been used up, so that a client's own retry can be recognised.
//!
//! A client's retry looks like any identical call, so the evidence is kept narrow. Each failure
//! accounts for one retry, which begins after it and soon. A success ends the belief, and shows
//! that this request may recur by itself: from then on it must fail twice in a row.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::util::Digest;

/// Past this, a failure is not noted, and its retries count as new calls.
const MAX_REQUESTS: usize = 16_384;
/// The retries that one failure accounts for: as many as the most persistent SDKs make.
const MAX_RETRIES: u32 = 10;
const FIRST_WINDOW: Duration = Duration::from_secs(10);
/// A doubling backoff with full jitter makes a gap up to four times the one before.
const GAP_FACTOR: u32 = 5;
/// No window is longer, and a request is known to recur for this long.
const MAX_WINDOW: Duration = Duration::from_secs(600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A request, by a hash that is cheap and by a digest that is exact. The digest reads the whole
/// body, so it is asked for only when the hash is that of a failed request.
pub struct RequestKey<F: FnOnce() -> Digest> {
    pub outline: u64,
    pub digest: F,
}

/// A failure that is being returned to its caller.
#[derive(Clone, Copy, Default)]
pub struct FinalFailure {
    pub was_retry: bool,
    pub took: Duration,
    /// An identical call that comes sooner than this is a new one.
    pub min_backoff: Duration,
    /// How long it asks the caller to wait.
    pub wait: Duration,
}

#[derive(Default)]
pub struct FailedRequests {
    any: AtomicBool,
    table: Mutex<FailureTable>,
}

#[derive(Default)]
struct FailureTable {
    requests: BTreeMap<(u64, Digest), FailedRequest>,
    swept: Option<Instant>,
}

#[derive(Clone, Copy)]
struct FailedRequest {
    /// Calls that used up their retries, since the last success.
    failures: u32,
    /// Failures that have been returned, and whose retry has not come.
    awaited: u32,
    retries: u32,
    /// A retry begins after this,
    since: Instant,
    /// and before this.
    until: Instant,
    /// Later than `until`, since a retry is looked up only once it has failed.
    kept_until: Instant,
    recurs_until: Option<Instant>,
}

impl FailedRequests {
    /// If so, no call is a retry, and a success has nothing to end.
    pub fn is_empty(&self) -> bool {
        !self.any.load(Relaxed)
    }

    /// Whether a call that began at `began` is a client's retry. If so, it is counted as one.
    pub fn claim(
        &self,
        key: RequestKey<impl FnOnce() -> Digest>,
        began: Instant,
        now: Instant,
    ) -> bool {
        let is_awaited = |request: &FailedRequest| request.awaited > 0;
        let claimed = self.change_if(key, now, is_awaited, |request| {
            let is_retry = (request.since..request.until).contains(&began)
                && request.failures > u32::from(request.recurs_until > Some(now))
                && request.retries < request.failures.saturating_mul(MAX_RETRIES);
            if is_retry {
                request.awaited -= 1;
                request.retries += 1;
                let gap = (began - request.since).saturating_mul(GAP_FACTOR);
                request.until = request.until.max(now + gap.min(MAX_WINDOW));
            }
            is_retry
        });
        claimed == Some(true)
    }

    pub fn failed(
        &self,
        key: RequestKey<impl FnOnce() -> Digest>,
        FinalFailure { was_retry, took, min_backoff, wait }: FinalFailure,
        now: Instant,
    ) {
        let key = (key.outline, (key.digest)());
        let mut table = self.lock(now);
        if table.requests.len() >= MAX_REQUESTS && !table.requests.contains_key(&key) {
            return;
        }
        let request = table.requests.entry(key).or_insert(FailedRequest::none(now, None));
        if request.until <= now && !was_retry {
            *request = FailedRequest::none(now, request.recurs_until);
        }
        if !was_retry && !min_backoff.is_zero() {
            request.since = now + min_backoff;
        } else if request.awaited == 0 {
            request.since = now;
        }
        request.failures = request.failures.saturating_add((!was_retry).into());
        request.awaited = request.awaited.saturating_add(1).min(request.failures);
        request.until = request.until.max(now + FIRST_WINDOW + wait.min(MAX_WINDOW));
        request.kept_until = request.kept_until.max(request.until + took.min(MAX_WINDOW));
        self.any.store(true, Relaxed);
    }

    pub fn succeeded(&self, key: RequestKey<impl FnOnce() -> Digest>, now: Instant) {
        let has_failed = |request: &FailedRequest| request.failures > 0;
        self.change_if(key, now, has_failed, |it| {
            *it = FailedRequest::none(now, Some(now + MAX_WINDOW))
        });
    }

    fn change_if<T>(
        &self,
        RequestKey { outline, digest }: RequestKey<impl FnOnce() -> Digest>,
        now: Instant,
        applies: fn(&FailedRequest) -> bool,
        change: impl FnOnce(&mut FailedRequest) -> T,
    ) -> Option<T> {
        let alike = (outline, Digest(0))..=(outline, Digest(u128::MAX));
        self.lock(now).requests.range(alike).find(|(_, it)| applies(it))?;
        let key = (outline, digest());
        self.table.lock().requests.get_mut(&key).filter(|it| applies(it)).map(change)
    }

    fn lock(&self, now: Instant) -> parking_lot::MutexGuard<'_, FailureTable> {
        let mut table = self.table.lock();
        if table.swept.is_none_or(|swept| now >= swept + SWEEP_INTERVAL) {
            table.swept = Some(now);
            table.requests.retain(|_, request| {
                if request.kept_until <= now {
                    *request = FailedRequest::none(now, request.recurs_until);
                }
                request.failures > 0 || request.recurs_until > Some(now)
            });
            self.any.store(table.requests.values().any(|it| it.failures > 0), Relaxed);
        }
        table
    }
}

impl FailedRequest {
    fn none(now: Instant, recurs_until: Option<Instant>) -> Self {
        let (since, until, kept_until) = (now, now, now);
        Self { failures: 0, awaited: 0, since, retries: 0, until, kept_until, recurs_until }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn key(digest: u128) -> RequestKey<impl FnOnce() -> Digest> {
        RequestKey { outline: 1, digest: move || Digest(digest) }
    }

    /// Makes a call that fails at once, and says whether it was taken for a retry.
    fn fail(requests: &FailedRequests, now: Instant) -> bool {
        let is_retry = requests.claim(key(1), now, now);
        requests.failed(
            key(1),
            FinalFailure { was_retry: is_retry, ..FinalFailure::default() },
            now,
        );
        is_retry
    }

    /// How many calls, after these gaps in seconds, are taken for retries of a first.
    fn retries(gaps: impl IntoIterator<Item = u32>) -> usize {
        let (requests, mut now) = (FailedRequests::default(), Instant::now());
        assert!(!fail(&requests, now));
        let is_retry = |gap: &u32| {
            now += SECOND * *gap;
            fail(&requests, now)
        };
        gaps.into_iter().take_while(is_retry).count()
    }

    #[test]
    fn retries_come_soon_or_with_a_growing_backoff_and_are_few() {
        assert_eq!(retries([0, 2, 4]), 3);
        assert_eq!(retries([1, 4, 8, 32, 64, 128]), 6);
        assert_eq!(retries([10]), 0);
        assert_eq!(retries([1; 50]), 10);
    }

    #[test]
    fn a_failure_accounts_for_one_call_that_began_after_it() {
        let (requests, start) = (FailedRequests::default(), Instant::now());
        let now = start + SECOND;
        fail(&requests, now);
        assert!(!requests.claim(key(1), start, now) && !requests.claim(key(2), now, now));
        assert!(requests.claim(key(1), now, now) && !requests.claim(key(1), now, now));
    }

    #[test]
    fn a_retry_may_wait_as_it_was_asked_and_take_as_long_as_the_first() {
        let (requests, now) = (FailedRequests::default(), Instant::now());
        let (took, wait) = (SECOND * 90, SECOND * 40);
        requests.failed(key(1), FinalFailure { took, wait, ..FinalFailure::default() }, now);
        assert!(requests.claim(key(1), now + wait, now + wait + took));
    }

    #[test]
    fn a_request_that_has_recovered_must_fail_twice_in_a_row() {
        let (requests, now) = (FailedRequests::default(), Instant::now());
        for _ in 0..3 {
            assert!(!fail(&requests, now));
            requests.succeeded(key(1), now);
        }
        assert_eq!([(); 3].map(|()| fail(&requests, now)), [false, false, true]);
    }

    #[test]
    fn other_requests_are_not_read_and_nothing_is_left_behind() {
        let (requests, now) = (FailedRequests::default(), Instant::now());
        (0..MAX_REQUESTS as u128 + 9)
            .for_each(|n| requests.failed(key(n), FinalFailure::default(), now));
        assert_eq!(requests.table.lock().requests.len(), MAX_REQUESTS);
        for (now, is_empty) in [(now, false), (now + FIRST_WINDOW + SECOND, true)] {
            requests.succeeded(RequestKey { outline: 2, digest: || unreachable!() }, now);
            assert_eq!(requests.is_empty(), is_empty);
        }
        assert!(requests.table.lock().requests.is_empty());
    }
}
