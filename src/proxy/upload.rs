//! The caller's side of a request's body, and the copy of it that is kept for resending.

use std::{
    io,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::{Call, Code, LiveRoute, ProxyError, Stop, headers};
use crate::{
    guard::Reserved,
    util::{
        Digest, Ticket, WaitLine,
        memory::{self, Watermark},
    },
};

/// The most of the copy that a send is given at once while the copy may still grow.
const PIECE: usize = 64 << 10;
/// With the buffer full and no sign of trouble, a call waits this long before it streams through.
const GRACE_IF_ANSWERING: Duration = Duration::from_millis(250);
/// The same while none of its credential's calls has ended. Failing to connect can take this long.
const GRACE_IF_SILENT: Duration = Duration::from_secs(5);
/// Up to this size, a body is part of what its call was admitted for.
const ADMITTED_SIZE: usize = 128 << 10;

pub(super) struct Upload {
    /// What has been read, until it turns out not to fit and is sent.
    pub copy: Vec<u8>,
    pub reservation: Reservation,
    /// Why the copy is not being kept, if it is not.
    pub not_kept: Option<Stop>,
    /// Part of the body has gone to the provider, and there is no copy of it.
    pub is_spent: bool,
    pub rest: Option<Incoming>,
    /// `None` once the provider has begun to answer, since the caller may then be listening.
    pub patience: Option<Duration>,
    stalled: Option<Pin<Box<Sleep>>>,
    /// The caller had nothing more when last asked.
    pub is_idle: bool,
    pub failed: bool,
    pub trailers: Option<Box<HeaderMap>>,
    /// Only the latest send may read on.
    sends: u32,
}

pub(super) struct Reservation {
    route: Arc<LiveRoute>,
    held: Reserved,
    replay_limit: usize,
    /// Its credential's, if room was short.
    line: Option<Arc<WaitLine>>,
}

/// A copy that is no longer kept, but stays counted until it has been written.
struct SpentCopy {
    bytes: Vec<u8>,
    _reservation: Reservation,
}

/// An upload that is sent while it is still arriving.
pub(super) struct SharedUpload {
    pub upload: Mutex<Upload>,
    /// Set when it has ended, if the copy was kept.
    pub whole: OnceLock<Bytes>,
}

/// The body of one send: the copy so far, and then the rest as it comes.
pub(super) struct Through {
    shared: Arc<SharedUpload>,
    number: u32,
    given: usize,
    has_ended: bool,
}

impl Upload {
    pub fn new(rest: Incoming, patience: Duration, reservation: Reservation) -> Self {
        Self {
            copy: Vec::new(),
            reservation,
            not_kept: None,
            is_spent: false,
            rest: Some(rest),
            patience: Some(patience),
            stalled: None,
            is_idle: false,
            failed: false,
            trailers: None,
            sends: 0,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.rest.as_ref().is_some_and(Incoming::is_end_stream)
    }

    pub fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, ProxyError>>> {
        let broken = || Code::BadRequest.because("The request's body broke off or was malformed.");
        let Some(rest) = &mut self.rest else { return Poll::Ready(Some(Err(broken()))) };
        let Poll::Ready(frame) = Pin::new(rest).poll_frame(cx) else {
            self.is_idle = true;
            let Some(patience) = self.patience else { return Poll::Pending };
            ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(cx));
            self.rest = None;
            let slow = "The request's body stalled for longer than limits.slow_caller.";
            return Poll::Ready(Some(Err(Code::SlowCaller.because(slow))));
        };
        (self.stalled, self.is_idle) = (None, false);
        Poll::Ready(match frame {
            Some(Ok(frame)) => match frame.into_data() {
                Ok(piece) => Some(Ok(piece)),
                Err(frame) => {
                    self.trailers = frame.into_trailers().ok().map(Box::new);
                    self.trailers.iter_mut().for_each(|it| headers::strip_hop_by_hop(it));
                    None
                }
            },
            Some(Err(_)) => {
                // Asked again, hyper would report a clean end.
                self.rest = None;
                Some(Err(broken()))
            }
            None => None,
        })
    }

    /// Gives up the copy, and with it its room.
    fn take_copy(&mut self) -> Bytes {
        let mut _reservation = self.reservation.empty();
        _reservation.held = std::mem::take(&mut self.reservation.held);
        Bytes::from_owner(SpentCopy { bytes: std::mem::take(&mut self.copy), _reservation })
    }
}

impl AsRef<[u8]> for SpentCopy {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Through {
    pub fn new(shared: Arc<SharedUpload>) -> Self {
        let mut upload = shared.upload.lock();
        upload.sends += 1;
        let number = upload.sends;
        drop(upload);
        Self { shared, number, given: 0, has_ended: false }
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        let upload = &mut *self.shared.upload.lock();
        if upload.sends != self.number {
            return Poll::Ready(Some(Err(io::Error::other("a later send has taken over"))));
        }
        upload.is_spent = upload.not_kept.is_some();
        if upload.is_spent && !upload.copy.is_empty() {
            return Poll::Ready(Some(Ok(upload.take_copy().slice(self.given..))));
        }
        if let Some(piece) = upload.copy.get(self.given..).and_then(|it| it.chunks(PIECE).next()) {
            self.given += piece.len();
            return Poll::Ready(Some(Ok(Bytes::copy_from_slice(piece))));
        }
        if upload.is_spent {
            upload.reservation.release();
        }
        let piece = ready!(upload.poll_piece(cx));
        match &piece {
            Some(Err(_)) => upload.failed = true,
            _ if upload.is_spent => {}
            Some(Ok(piece)) => match upload.reservation.grow_to(self.given + piece.len()) {
                Ok(()) => {
                    upload.copy.extend_from_slice(piece);
                    self.given += piece.len();
                }
                Err(why) => {
                    (upload.not_kept, upload.is_spent) = (Some(why), true);
                    upload.take_copy();
                }
            },
            None => _ = self.shared.whole.set(std::mem::take(&mut upload.copy).into()),
        }
        Poll::Ready(piece.map(|piece| piece.map_err(|error| io::Error::other(error.message))))
    }
}

impl Body for Through {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        if this.has_ended {
            return Poll::Ready(None);
        }
        if let Some(piece) = ready!(this.poll_piece(cx)) {
            return Poll::Ready(Some(piece.map(Frame::data)));
        }
        this.has_ended = true;
        let trailers = this.shared.upload.lock().trailers.clone();
        Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(*trailers))))
    }

    /// One that is being kept is read to its very end, which completes the copy.
    fn is_end_stream(&self) -> bool {
        let upload = self.shared.upload.lock();
        upload.is_spent && upload.copy.is_empty() && upload.has_ended() && upload.trailers.is_none()
    }
}

impl Reservation {
    pub fn new(call: &Call, replay_limit: usize) -> Self {
        let route = Arc::clone(&call.route);
        let held = route.state.buffer.begin(route.buffer_limits, || call.view().credential());
        let line = held.credential().map(|credential| line_of(&route, credential));
        Self { route, held, replay_limit, line }
    }

    /// For another call with the same body, if there is a line that should know of its waits.
    pub fn share(&self) -> Option<Self> {
        self.line.as_ref().map(|_| self.empty())
    }

    fn empty(&self) -> Self {
        let (route, line) = (Arc::clone(&self.route), self.line.clone());
        Self { route, held: Reserved::default(), replay_limit: self.replay_limit, line }
    }

    pub fn count_as_held_up(&self, call: &Call) -> Option<Ticket> {
        let is_short = self.route.state.buffer.is_short(self.route.buffer_limits)
            || memory::is_above(Watermark::Short);
        is_short.then(|| self.line(call).ticket())
    }

    fn line(&self, call: &Call) -> Arc<WaitLine> {
        self.line.clone().unwrap_or_else(|| line_of(&self.route, call.view().credential()))
    }

    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Stop> {
        if bytes > self.replay_limit {
            return Err(Stop::BodyTooLarge);
        }
        let more = bytes.saturating_sub(self.held.bytes());
        let LiveRoute { state, buffer_limits, .. } = &*self.route;
        // An upstream's only body is kept even so, or a full memory would stop its keyed writes.
        let is_too_much = bytes > ADMITTED_SIZE
            && more > memory::room_below(Watermark::Full)
            && state.buffer.own_bytes() > self.held.bytes();
        if is_too_much
            || more > 0 && !state.buffer.try_reserve(&mut self.held, more, *buffer_limits)
        {
            return Err(Stop::BufferFull);
        }
        Ok(())
    }

    /// As [`Self::grow_to`], but waits for room if the call `must_be_kept` or is likely to need a
    /// retry, which it is when its credential's other calls are held up. Otherwise the room is taken
    /// by calls that are merely slow, and streaming through serves it sooner.
    pub async fn wait_to_grow(
        &mut self,
        bytes: usize,
        call: &Call,
        must_be_kept: bool,
    ) -> Result<(), Stop> {
        // Calls that each held a part could wait for each other, so only one at an upstream does.
        let turn = (self.held.bytes() > 0).then(|| call.route.state.buffer_turn.try_lock());
        if bytes > self.route.buffer_limits.most() || matches!(turn, Some(Err(_))) {
            return Err(Stop::BufferFull);
        }
        let line = self.line(call);
        self.line = Some(Arc::clone(&line));
        let (mark, began) = (line.mark(), Instant::now());
        let take = || {
            let grace = match line.was_woken_since(mark) {
                true => GRACE_IF_ANSWERING,
                false => GRACE_IF_SILENT,
            };
            let waits = must_be_kept || line.tickets_since(mark) > 0 || began.elapsed() < grace;
            Some(self.grow_to(bytes)).filter(|result| result.is_ok() || !waits)
        };
        let room = async {
            // The first in line may be waiting for the part that this call holds.
            if turn.is_some() { line.wait_out_of_turn(take).await } else { line.wait(take).await }
        };
        let _waiting = call.route.state.waiting.count();
        // One that can stream through keeps half of its time for that.
        let time = call.wait_until().duration_since(began) / if must_be_kept { 1 } else { 2 };
        timeout(time, room).await.unwrap_or(Err(Stop::BufferFull))
    }

    fn release(&mut self) {
        if self.held.bytes() > 0 {
            self.route.state.buffer.release(std::mem::take(&mut self.held));
            self.line.iter().for_each(|line| line.wake());
        }
    }
}

fn line_of(route: &LiveRoute, credential: Digest) -> Arc<WaitLine> {
    route.state.buffer_lines.get_or_make(credential, Instant::now(), WaitLine::default)
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
