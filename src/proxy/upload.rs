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
use tokio::time::{Instant, Sleep, sleep};

use super::{Call, Code, LiveRoute, ProxyError, Stop, headers};
use crate::guard::Reserved;

/// The most of the copy that a send is given at once while the copy may still grow.
const PIECE: usize = 64 << 10;
const FIRST_CHECK: Duration = Duration::from_millis(5);
const MAX_CHECK: Duration = Duration::from_millis(500);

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
        let Reservation { route, held, replay_limit } = &mut self.reservation;
        let (route, held) = (Arc::clone(route), std::mem::take(held));
        let _reservation = Reservation { route, held, replay_limit: *replay_limit };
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
        Self { route, held, replay_limit }
    }

    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Stop> {
        if bytes > self.replay_limit {
            return Err(Stop::BodyTooLarge);
        }
        let more = bytes.saturating_sub(self.held.bytes());
        let LiveRoute { state, buffer_limits, .. } = &*self.route;
        if more > 0 && !state.buffer.try_reserve(&mut self.held, more, *buffer_limits) {
            return Err(Stop::BufferFull);
        }
        Ok(())
    }

    /// As [`Self::grow_to`], but waits for room. Calls that each held a part could wait for each
    /// other, so only one of them at an upstream does.
    pub async fn wait_to_grow(&mut self, bytes: usize, call: &Call) -> Result<(), Stop> {
        let turn = (self.held.bytes() > 0).then(|| call.route.state.buffer_turn.try_lock());
        if bytes > self.route.buffer_limits.most() || matches!(turn, Some(Err(_))) {
            return Err(Stop::BufferFull);
        }
        let (until, mut pause) = (call.wait_until(), FIRST_CHECK);
        let _waiting = call.route.state.waiting.count();
        loop {
            sleep(pause).await;
            pause = MAX_CHECK.min(pause * 2);
            match self.grow_to(bytes) {
                Err(_) if Instant::now() + pause < until => {}
                result => return result,
            }
        }
    }

    fn release(&mut self) {
        if self.held.bytes() > 0 {
            self.route.state.buffer.release(std::mem::take(&mut self.held));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
