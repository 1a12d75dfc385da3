//! Admits calls while memory is short, however they came.
//!
//! Each credential of each upstream has its own line. They share what is left by a dynamic
//! threshold, as they do the buffer, so calls that are stuck hold up only their own line.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use crate::{
    proxy::{Code, ProxyError, intake::Preview},
    util::{
        Digest, Scopes, Ticket, WaitLine,
        memory::{self, Promise, Watermark},
    },
};

/// What a call that is let in may come to hold.
const CALL_SIZE: usize = 128 << 10;
/// By then, or by its answer's head, what a call holds is taken to show in the measurements.
pub const TIME_TO_GROW: Duration = Duration::from_secs(1);
/// So long as the open calls could grow to this many times their size, none is accounted for.
const PLENTY: usize = 4;
/// Spare seats are given even when memory is full, so that every line moves.
const SPARE_SEATS_PER_CREDENTIAL: usize = 4;
const SPARE_SEATS_PER_UPSTREAM: usize = 32;
const COMMON_SPARE_PERCENT: usize = 5;
/// So many may wait at any level, since a limit near the idle size is always critical.
const MIN_WAITING: usize = 64;

/// Of the limit, what one HTTP/2 connection's calls may come to hold, and may send unread.
const STREAMS_PERCENT: usize = 25;
const WINDOWS_PERCENT: usize = 3;

static SEATS: LazyLock<Seats> = LazyLock::new(Seats::default);

#[derive(Default)]
struct Seats {
    /// A credential's tickets are its seats, and an upstream's its spare ones.
    lines: Scopes<WaitLine>,
    common_spares: Arc<WaitLine>,
    waiting: Arc<WaitLine>,
}

/// Held until the answer has been handed over.
pub struct Seat {
    _own: Ticket,
    _spare: Option<Ticket>,
}

pub fn is_plentiful(open_calls: impl FnOnce() -> usize) -> bool {
    !memory::is_limited()
        || open_calls() * CALL_SIZE * PLENTY < memory::room_below(Watermark::Short)
}

/// Whether a call may begin without a seat.
pub fn has_room() -> bool {
    memory::refresh();
    memory::room_below(Watermark::Short) >= CALL_SIZE
}

pub fn promise_call() -> Promise {
    Promise::new(CALL_SIZE)
}

/// An HTTP/2 caller keeps further calls to itself, where they cost seawall nothing.
pub fn max_streams() -> u32 {
    (memory::share(STREAMS_PERCENT) / CALL_SIZE).clamp(100, 1000) as u32
}

/// What an HTTP/2 caller may send to a call that is not reading.
pub fn stream_window() -> u32 {
    (memory::share(WINDOWS_PERCENT) / max_streams() as usize).clamp(16 << 10, 256 << 10) as u32
}

pub fn no_room() -> ProxyError {
    Code::Overloaded
        .because("seawall is near limits.memory, so this call was not sent. Try again later.")
}

/// `None` if the call is to be refused.
pub async fn wait_as_call(call: &Preview, may_shed: bool) -> Option<Seat> {
    let _waiting = call.route.state.waiting.count();
    let upstream = Digest::of([call.route.upstream.name.as_bytes()]);
    wait(upstream, call.credential, call.wait_until, may_shed).await
}

/// `may_shed` says that nothing else bounds how many wait.
pub async fn wait(
    upstream: Digest,
    credential: Digest,
    until: Instant,
    may_shed: bool,
) -> Option<Seat> {
    let line = |key| SEATS.lines.get_or_make(key, Instant::now(), WaitLine::default);
    let (upstream, own) = (line(upstream), line(upstream.and(&credential.0.to_le_bytes())));
    // Waiting takes memory too.
    if may_shed
        && SEATS.waiting.tickets() >= MIN_WAITING
        && memory::room_below(Watermark::Critical) == 0
    {
        return SEATS.try_seat(&own, &upstream);
    }
    let _waiting = SEATS.waiting.ticket();
    timeout_at(until, own.wait(|| SEATS.try_seat(&own, &upstream))).await.ok()
}

impl Seats {
    fn try_seat(&self, own: &Arc<WaitLine>, upstream: &Arc<WaitLine>) -> Option<Seat> {
        let spare = if CALL_SIZE <= memory::room_below(Watermark::Crowded)
            || own.tickets() * CALL_SIZE < memory::room_below(Watermark::Full)
        {
            None
        } else if own.tickets() < SPARE_SEATS_PER_CREDENTIAL
            && upstream.tickets() < SPARE_SEATS_PER_UPSTREAM
        {
            Some(upstream)
        } else {
            let seats = own.tickets().max(self.common_spares.tickets());
            let is_free = seats * CALL_SIZE < memory::share(COMMON_SPARE_PERCENT);
            Some(is_free.then_some(&self.common_spares)?)
        };
        Some(Seat { _own: own.ticket(), _spare: spare.map(WaitLine::ticket) })
    }
}
