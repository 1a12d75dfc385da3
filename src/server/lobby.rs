//! Where new connections wait for a seat, unread, while memory is short.
//!
//! A connection costs little until hyper has it, so its head is only peeked at, to learn whose it
//! is. When even that costs too much, connections stay in the listener's backlog.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use http::{Request, request::Parts};
use tokio::{
    io::{Interest, ReadBuf},
    net::TcpStream,
    task::coop::unconstrained,
    time::{Instant, timeout},
};

use super::{
    Server, refusal,
    seats::{self, Seat},
    service::too_many_connections,
};
use crate::{
    proxy::{LiveRoute, Port, ProxyError, intake, response},
    upstream::MAX_HEADERS,
    util::{
        Digest, Ticket, WaitLine,
        memory::{self, Promise, Watermark},
    },
};

const MAX_PEEKED: usize = 16 << 10;
/// What a connection in the lobby takes of the process's own memory.
const TASK_SIZE: usize = 2 << 10;
/// The lobby may always take this much of the limit.
const MIN_PERCENT: usize = 5;
/// A connection that has been silent for this long is not about to fill its buffer.
const TIME_TO_SEND: Duration = Duration::from_secs(3);
/// The backlog holds everyone's calls, so a lobby that nobody leaves may not block it for longer.
const MAX_ACCEPT_PAUSE: Duration = Duration::from_secs(15);
/// For a connection that does not begin with a call, and so has no timeouts of its own.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// A caller that has closed its side within this time has only finished sending.
const MIN_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Lobby {
    /// Its tickets are the connections in the lobby.
    door: Arc<WaitLine>,
    /// A pause has run out, and there has been no room since.
    is_stuck: AtomicBool,
}

/// A connection that has been accepted and not yet looked at.
pub struct Arrival {
    _place: Ticket,
    first_bytes: Promise,
}

/// What a connection takes with it from the lobby.
#[derive(Default)]
pub struct Entry {
    /// An HTTP/1 connection that has one serves a single call, which needs no other.
    pub seat: Option<Seat>,
    /// For a tunnel or the like, which grows before its first call can promise anything.
    pub promise: Option<Promise>,
}

impl Lobby {
    /// Waits until another connection may be accepted.
    pub async fn has_room(&self) {
        let has_room = || {
            self.door.tickets() * unread_size() < memory::share(MIN_PERCENT)
                || memory::room_below(Watermark::High) > 0
        };
        memory::refresh();
        while !has_room() {
            if self.is_stuck.load(Relaxed) {
                return;
            }
            let (mark, room) = (self.door.mark(), self.door.wait(|| has_room().then_some(())));
            if timeout(MAX_ACCEPT_PAUSE, room).await.is_err() && !self.door.was_woken_since(mark) {
                self.is_stuck.store(true, Relaxed);
            }
        }
        self.is_stuck.store(false, Relaxed);
    }

    /// `None` with no limit, when there is no lobby to pass.
    pub fn arrive(&self) -> Option<Arrival> {
        memory::is_limited().then(|| Arrival {
            _place: self.door.ticket(),
            first_bytes: Promise::new(unread_size()),
        })
    }
}

fn unread_size() -> usize {
    TASK_SIZE + memory::charge_for_unread()
}

/// `None` if the caller has been refused.
pub async fn enter(
    server: &Server,
    Arrival { _place, first_bytes }: Arrival,
    stream: &mut TcpStream,
    port: &Port,
    over_limit: bool,
) -> Option<Entry> {
    let patience = server.proxy.snapshot().policy.limits.slow_caller;
    if first_bytes.during(TIME_TO_SEND, pin!(timeout(patience, stream.readable()))).await.is_err() {
        let _ = stream.try_write(&refusal::of_slow_head());
        return None;
    }
    let entry = |seat, is_call: bool| Entry { seat, promise: (!is_call).then(seats::promise_call) };
    // In a block, so that a task that waits keeps no room for the head.
    let (call, host) = {
        let head = peek_head(stream);
        let host = head.as_ref().and_then(|it| it.uri.host()).filter(|_| server.forward.is_some());
        let host = host.map(|host| Digest::of([b"host", host.as_bytes()]));
        if seats::has_room() {
            return Some(entry(None, head.is_some() && host.is_none()));
        }
        let head = head.filter(|_| host.is_none());
        (head.and_then(|head| intake::preview(&server.proxy, port, head)), host)
    };
    let (_work, began) = (server.proxy.workload.begin(), Instant::now());
    let may_shed = server.lobby.is_stuck.load(Relaxed);
    let seat = match &call {
        _ if over_limit => None,
        Some(call) => seats::wait_as_call(call, may_shed).await,
        None => seats::wait(host.unwrap_or(Digest(0)), Digest(0), began + MAX_WAIT, may_shed).await,
    };
    // A caller that gave up meanwhile may have repeated its call.
    if let Some(seat) = seat.filter(|_| began.elapsed() < MIN_PATIENCE || !has_closed(stream)) {
        return Some(entry(Some(seat), call.is_some()));
    }
    let error = if over_limit { too_many_connections() } else { seats::no_room() };
    Box::pin(refuse(stream, call.as_ref().map(|call| &*call.route), error)).await;
    None
}

/// `None` unless a whole HTTP/1 head has come.
fn peek_head(stream: &TcpStream) -> Option<Parts> {
    let mut bytes = [0; MAX_PEEKED];
    let mut bytes = ReadBuf::new(&mut bytes);
    let peek = poll_fn(|cx| stream.poll_peek(cx, &mut bytes));
    unconstrained(peek).now_or_never()?.ok()?;
    let mut fields = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut fields);
    parsed.parse(bytes.filled()).ok().filter(httparse::Status::is_complete)?;
    let head = Request::builder().method(parsed.method?).uri(parsed.path?);
    let head = parsed.headers.iter().fold(head, |head, it| head.header(it.name, it.value));
    Some(head.body(()).ok()?.into_parts().0)
}

fn has_closed(stream: &TcpStream) -> bool {
    let ready = unconstrained(stream.ready(Interest::READABLE)).now_or_never();
    ready.is_some_and(|ready| ready.map_or(true, |ready| ready.is_read_closed()))
}

async fn refuse(stream: &mut TcpStream, route: Option<&LiveRoute>, error: ProxyError) {
    let mut headers = peek_head(stream).map(|head| head.headers).unwrap_or_default();
    let answer = refusal::encode(&response::error_response(route, &mut headers, error));
    drop(headers);
    refusal::write_and_drain(stream, answer).await;
}
