//! Gets a connection, sends the request and waits for the head of the answer.

use std::{io, ops::Range, pin::pin, time::Duration};

use http::Response;
use tokio::time::{Instant, timeout_at};

use crate::{
    proxy::Call,
    upstream::{Freshness, ResponseBody, SendError, SendFailure},
};

/// A connection that has idled for longer may be closed just as the request crosses it.
const MAX_HOOK_DELAY: Duration = Duration::from_millis(500);

/// `Ok(None)` when nothing was sent, because the call was paused or abandoned meanwhile.
pub async fn for_head(
    call: &Call,
    freshness: Freshness,
    is_paused: impl Fn() -> bool,
) -> Result<Option<Response<ResponseBody>>, SendError> {
    let (pool, timeout) = (&call.pool, &call.route.policy.timeout);
    let protocols = pool.protocols(call.upgrade.is_some());
    let mut hook = call.send_hook.as_deref();
    loop {
        let began = Instant::now();
        let (connection, opened) = match pool.reuse(protocols, freshness, began) {
            Some(connection) => (connection, None),
            None => {
                let deadline =
                    (began + timeout.connect.min(timeout.attempt)).min(call.last_start());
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
        // Only `attempt`, in full, cuts an unsafe write short: anything sooner would make
        // an unknown outcome out of a slow one.
        let (mut ends, key) = match call.repeat_is_harmless() {
            false => (opened.unwrap_or(began) + timeout.attempt, "attempt"),
            true if call.deadline() < began + timeout.attempt => (call.deadline(), "total"),
            true => (began + timeout.attempt, "attempt"),
        };
        let mut sending = pin!(pool.send(connection, call.request()));
        let sent = loop {
            match timeout_at(ends, &mut sending).await {
                Ok(sent) => break sent,
                // The time for an answer starts again while a long upload is still being taken.
                Err(_) => match call.payload.progressed().map(|at| at + timeout.attempt) {
                    Some(later) if later > ends => ends = later,
                    _ if key == "total" => {
                        return Err(excuse(SendError::timeout(key), call, began..ends));
                    }
                    _ => return Err(SendError::timeout(key)),
                },
            }
        };
        match sent {
            Ok(response) => {
                if call.route.state.waiting.get() > 0 && response.status().is_success() {
                    call.route.answer_time.note(began.elapsed());
                }
                return Ok(Some(response));
            }
            Err(SendFailure::Failed(error)) => return Err(error),
            Err(SendFailure::Closed) if opened.is_none() => {}
            Err(SendFailure::Closed) => {
                return Err(SendError::unreachable(&io::Error::other("closed as it opened")));
            }
        }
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
