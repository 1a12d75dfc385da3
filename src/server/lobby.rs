//! Where new connections wait, unread, while memory is short.
//!
//! A connection costs next to nothing until hyper has it, so its head is only peeked at, to learn
//! whose it is. Each credential of each upstream has its own line. They share what is left by a
//! dynamic threshold, as they do the buffer, so calls that are stuck hold up only their own line.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use http::{Request, request::Parts};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::{
    io::{Interest, ReadBuf},
    net::TcpStream,
    task::coop::unconstrained,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{Server, refusal, service::too_many_connections};
use crate::{
    proxy::{Code, LiveRoute, Port, ProxyError, intake, response},
    upstream::MAX_HEADERS,
    util::{Digest, Forgettable, Scopes, memory},
};

/// What a call that is let in may come to hold.
const CALL_SIZE: usize = 128 << 10;
/// By then, what a call holds is taken to show in the measurements.
const TIME_TO_GROW: Duration = Duration::from_secs(2);
/// These are given even when memory is full, so that every line moves.
const SPARE_SEATS_PER_CREDENTIAL: usize = 4;
const SPARE_SEATS_PER_UPSTREAM: usize = 32;
const MAX_PEEKED: usize = 16 << 10;
const FIRST_CHECK: Duration = Duration::from_millis(2);
const MAX_CHECK: Duration = Duration::from_millis(250);

const NO_ROOM: &str = "seawall is near limits.memory, so this call was not sent. Try again later.";

#[derive(Default)]
pub struct Lobby {
    lines: Scopes<Line>,
    /// Since when, and how many, connections were let in without a seat.
    newcomers: Mutex<Option<(Instant, usize)>>,
}

#[derive(Default)]
struct Line {
    /// Held by the first in line.
    turn: tokio::sync::Mutex<()>,
    seats: AtomicUsize,
}

/// Counts a connection that was let in while memory was short. It serves one call.
pub struct Seat {
    credential: Arc<Line>,
    /// Present if it is one of the upstream's spare seats.
    upstream: Option<Arc<Line>>,
}

/// `None` if the caller has been refused.
pub async fn enter(
    server: &Server,
    stream: &mut TcpStream,
    port: &Port,
    over_limit: bool,
) -> Option<Option<Seat>> {
    if !memory::is_limited() {
        return Some(None);
    }
    let patience = server.proxy.snapshot().policy.limits.slow_caller;
    if timeout(patience, stream.readable()).await.is_err() {
        let _ = stream.try_write(&refusal::of_slow_head());
        return None;
    }
    if server.lobby.has_room(Instant::now()) {
        return Some(None);
    }
    let preview = peek_head(stream).and_then(|head| intake::preview(&server.proxy, port, head));
    let Some(intake::Preview { route, credential, wait_until }) = preview else {
        return Some(None);
    };
    let _work = server.proxy.workload.begin();
    if over_limit {
        Box::pin(refuse(stream, &route, too_many_connections())).await;
        return None;
    }
    let began = Instant::now();
    match timeout_at(wait_until, server.lobby.seat(&route, credential)).await {
        // A caller that gave up meanwhile may have repeated its call.
        Ok(seat) if began.elapsed() < MAX_CHECK || !has_closed(stream) => Some(Some(seat)),
        late => {
            drop(late);
            Box::pin(refuse(stream, &route, Code::Overloaded.because(NO_ROOM))).await;
            None
        }
    }
}

impl Lobby {
    /// Counts a connection in, unless memory is short or will be once a burst of calls has grown.
    fn has_room(&self, now: Instant) -> bool {
        let mut count = self.newcomers(now);
        let has_room = *count * CALL_SIZE < memory::until_short();
        *count += usize::from(has_room);
        has_room
    }

    fn newcomers(&self, now: Instant) -> MappedMutexGuard<'_, usize> {
        MutexGuard::map(self.newcomers.lock(), |newcomers| {
            newcomers.take_if(|(since, _)| now >= *since + TIME_TO_GROW);
            &mut newcomers.get_or_insert((now, 0)).1
        })
    }

    async fn seat(&self, route: &LiveRoute, credential: Digest) -> Seat {
        let line = |key| self.lines.get_or_make(key, Instant::now(), Line::default);
        let name = Digest::of([route.upstream.name.as_bytes()]);
        let (upstream, own) = (line(name), line(name.and(&credential.0.to_le_bytes())));
        let _waiting = route.state.waiting.count();
        let _turn = own.turn.lock().await;
        let mut pause = FIRST_CHECK;
        loop {
            let seats = own.seats.load(Relaxed);
            let newcomers = *self.newcomers(Instant::now());
            if (seats + newcomers) * CALL_SIZE < memory::until_full() {
                return Seat::new(&own, None);
            }
            if seats < SPARE_SEATS_PER_CREDENTIAL
                && upstream.seats.load(Relaxed) < SPARE_SEATS_PER_UPSTREAM
            {
                return Seat::new(&own, Some(upstream));
            }
            sleep(pause).await;
            pause = MAX_CHECK.min(pause * 2);
            memory::note_wait(Instant::now());
        }
    }
}

impl Seat {
    fn new(credential: &Arc<Line>, upstream: Option<Arc<Line>>) -> Self {
        let seat = Self { credential: Arc::clone(credential), upstream };
        seat.lines().for_each(|line| _ = line.seats.fetch_add(1, Relaxed));
        seat
    }

    fn lines(&self) -> impl Iterator<Item = &Arc<Line>> {
        self.upstream.iter().chain([&self.credential])
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.lines().for_each(|line| _ = line.seats.fetch_sub(1, Relaxed));
    }
}

/// Whoever waits in a line or has a seat holds a reference to it.
impl Forgettable for Line {
    fn is_at_rest(&self, _: Instant) -> bool {
        true
    }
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

async fn refuse(stream: &mut TcpStream, route: &LiveRoute, error: ProxyError) {
    let mut headers = peek_head(stream).map(|head| head.headers).unwrap_or_default();
    let answer = refusal::encode(&response::error_response(Some(route), &mut headers, error));
    drop(headers);
    refusal::write_and_drain(stream, answer).await;
}
