//! Gets a connection, sends the request and waits for the head of the answer.
//!
//! A call's effect may take a scan of its body to find, so it is asked for only when a connection
//! is stale or a limit is reached.

use std::{io, ops::Range, pin::pin, sync::Arc, time::Duration};

use http::Response;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::{
    policy::Effect,
    proxy::Call,
    resend::PendingSend,
    upstream::{Freshness, Progress, ResponseBody, SendError, SendFailure},
};

/// A connection that has idled for longer may be closed just as the request crosses it.
const MAX_HOOK_DELAY: Duration = Duration::from_millis(500);
/// A read that is spared asks again after this long.
const SPARED_FOR: Duration = Duration::from_secs(1);

/// `Ok(None)` when nothing was sent, because the call was paused or abandoned meanwhile.
/// With the head comes the time from which the send's limits count.
/// `on_overdue` is called when a send is waited for beyond `timeout.attempt`.
pub async fn for_head(
    call: &Call,
    freshness: Freshness,
    is_paused: impl Fn() -> bool,
    on_overdue: impl Fn(),
) -> Result<Option<(Response<ResponseBody>, Instant)>, SendError> {
    let (pool, timeout) = (&call.pool, &call.route.policy.timeout);
    let protocols = pool.protocols(call.upgrade.is_some());
    let mut hook = call.send_hook.as_deref();
    let can_resend = || call.payload.bytes().is_some() && call.repeat_is_harmless();
    loop {
        let began = Instant::now();
        let (connection, opened) = match pool.reuse(protocols, freshness, began, can_resend) {
            Some(connection) => (connection, None),
            None => {
                let mut deadline = began + timeout.connect.min(timeout.attempt);
                if deadline > call.last_start_of(Effect::Write) {
                    deadline = deadline.min(call.last_start());
                }
                let opening = Box::pin(pool.open(protocols, deadline)).await;
                let connection =
                    opening.map_err(|error| excuse(error, call, began..call.last_start()))?;
                if is_paused() {
                    connection.release();
                    return Ok(None);
                }
                (connection, Some(Instant::now()))
            }
        };
        if let Some(hook) = hook.take() {
            let asked = Instant::now();
            if !hook.before_send(call).await || is_paused() {
                connection.release();
                return Ok(None);
            }
            if asked.elapsed() > MAX_HOOK_DELAY {
                continue;
            }
        }
        let mut clock = SendClock {
            call,
            began,
            opened,
            upload: None,
            upload_time: Duration::ZERO,
            is_spared: false,
        };
        let mut sending = pin!({
            let mut request = call.request();
            call.begin_write(&mut request);
            clock.upload = request.body_mut().watch();
            pool.send(connection, request)
        });
        let mut check_at = clock.earliest_end();
        let sent = loop {
            match timeout_at(check_at, &mut sending).await {
                Ok(sent) => break sent,
                Err(_) => check_at = clock.check(&on_overdue)?,
            }
        };
        clock.count_upload();
        match sent {
            Ok(response) => {
                if call.route.state.waiting.get() > 0 && response.status().is_success() {
                    call.route.answer_time.note(began.elapsed());
                }
                if clock.is_spared && response.status().is_success() {
                    call.route.slow_reads.lock().answered_late(Instant::now());
                }
                return Ok(Some((response, began + clock.upload_time)));
            }
            Err(SendFailure::Failed(error)) => return Err(error),
            Err(SendFailure::Closed) if opened.is_none() => {}
            Err(SendFailure::Closed) => {
                return Err(SendError::unreachable(&io::Error::other("closed as it opened")));
            }
        }
    }
}

pub fn pending(call: &Call, is_uploaded: bool) -> PendingSend {
    PendingSend {
        effect: call.effect(),
        is_uploaded,
        // A queued call has a hook, and no caller.
        has_caller: call.send_hook.is_none() && !call.is_abandoned(),
        has_own_timeout: call.timeout.is_some(),
    }
}

/// The time limits of one send. They count from when the provider last took any of the request.
struct SendClock<'c> {
    call: &'c Call,
    began: Instant,
    /// When its connection opened, if it is a new one.
    opened: Option<Instant>,
    upload: Option<Arc<Mutex<Progress>>>,
    upload_time: Duration,
    /// It is a read that has outlasted `timeout.attempt`.
    is_spared: bool,
}

impl SendClock<'_> {
    /// No limit ends the send before this, whatever its effect.
    fn earliest_end(&self) -> Instant {
        (self.began + self.shortest_limit()).min(self.call.deadline())
    }

    fn shortest_limit(&self) -> Duration {
        let timeout = &self.call.route.policy.timeout;
        timeout.write.into_iter().chain(timeout.first_token).fold(timeout.attempt, Duration::min)
    }

    /// Gives the time to check again, or the error of a send that has run out of time.
    fn check(&mut self, on_overdue: impl Fn()) -> Result<Instant, SendError> {
        let (call, route, now) = (self.call, &self.call.route.policy, Instant::now());
        let send = pending(call, self.count_upload());
        // Connecting takes nothing from a write's time.
        let connected = self.opened.filter(|_| send.effect != Effect::None).unwrap_or(self.began);
        let since = connected + self.upload_time;
        // Some providers send a stream's head only with its first content.
        let first_token = route.timeout.first_token.filter(|_| call.view().asks_for_stream());
        let (limit, key) =
            send.limit(route).min((first_token.unwrap_or(Duration::MAX), "first_token"));
        let deadline = send.ends_with_call(route).then(|| call.deadline());
        let is_first = |at| self.is_spared || at < since + limit;
        if let Some(deadline) = deadline.filter(|&at| at <= now && is_first(at)) {
            return Err(excuse(SendError::timeout("total"), call, since..deadline));
        }
        if since + limit <= now {
            self.is_spared = key == "attempt" && self.spares(send, now);
            if !self.is_spared {
                return Err(SendError::timeout(key));
            }
            on_overdue();
            return Ok(call.deadline().min(now + SPARED_FOR));
        }
        if since + route.timeout.attempt <= now {
            on_overdue();
        }
        // The limit changes when the upload ends or the caller leaves, and neither wakes the call.
        let marks = [self.shortest_limit(), route.timeout.attempt].map(|limit| since + limit);
        let next = marks.into_iter().find(|&at| at > now).unwrap_or(now + route.timeout.attempt);
        Ok(deadline.into_iter().fold(next.min(since + limit), Instant::min))
    }

    /// Whether an overdue read is waited for after all. Not if the user has chosen its limit, has
    /// taken over its retries or has given it another place to go.
    fn spares(&self, send: PendingSend, now: Instant) -> bool {
        let (call, route) = (self.call, &self.call.route.policy);
        let is_auto = route.timeout.write.is_none() && route.retry.attempts > 1;
        let is_alone = route.fallbacks.is_empty() && !call.is_of_pool();
        is_auto
            && is_alone
            && send.effect == Effect::None
            && send.is_uploaded
            && now < call.deadline()
            && !call.route.slow_reads.lock().cuts(now, call.began, call.deadline())
    }

    /// Stops the call's clock for as long as the upload has moved. Says whether it is complete.
    fn count_upload(&mut self) -> bool {
        let Some(progress) = self.upload.as_ref().map(|upload| *upload.lock()) else { return true };
        if let Some(moved_at) = progress.moved_at {
            let draining = if progress.is_done { progress.time_to_drain() } else { Duration::ZERO };
            let time = moved_at + draining - self.opened.unwrap_or(self.began);
            self.call.add_upload_time(time.saturating_sub(self.upload_time));
            self.upload_time = time;
        }
        progress.is_done
    }
}

/// An attempt that ran out of far less time than the policy gives the provider must not open the
/// breaker for all: its caller was hasty, or the call had spent its time in line.
fn excuse(mut error: SendError, call: &Call, given: Range<Instant>) -> SendError {
    let policy = &call.route.policy.timeout;
    let is_short = given.end - given.start < policy.attempt.min(policy.total) / 3;
    error.excused |= is_short && Instant::now() >= given.end;
    error
}
