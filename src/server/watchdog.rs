//! Closes the connection of a caller that stalls in sending a head or in reading an answer.
//!
//! The timer runs only while one of those is under way, so a healthy call never touches it and an
//! idle connection may stay for as long as its SDK likes.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use http::Version;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};
use tokio_util::either::Either;

use super::{accept::CountedConnection, half_close::HalfClosed, refusal};
use crate::{
    net,
    proxy::{Proxy, Work},
    upstream::Io,
};

const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
/// With more open at once, their connections' buffers matter more than the number of reads.
const MANY_CALLS: usize = 512;

/// What a connection's socket, calls and watchdog know of each other.
pub struct ConnectionState {
    proxy: Arc<Proxy>,
    /// `None` inside a tunnel, whose outer connection is counted.
    _counted: Option<CountedConnection>,
    open_calls: AtomicU32,
    http2: AtomicBool,
    /// Since the connection opened, or since bytes came with no call open.
    awaiting_head: AtomicBool,
    /// No byte has been written since the latest call began, but for `100 Continue`.
    unanswered: AtomicBool,
    /// Zero while writes go through. Each new stall has a new number.
    write_stall: AtomicU32,
    timed_out: AtomicBool,
    must_reset: AtomicBool,
}

pub struct OpenCall {
    pub caller: Arc<ConnectionState>,
    pub version: Version,
    _work: Work,
}

/// A caller's socket, or the inside of an intercepted tunnel.
pub type Transport = Either<net::Stream, Box<dyn Io>>;

pub struct WatchedSocket {
    stream: Transport,
    caller: Arc<ConnectionState>,
    stalls: u32,
    /// An answer that is not yet written holds off shutdown.
    unwritten: Option<Work>,
    half_closed: Option<Box<HalfClosed>>,
}

pub struct Watchdog {
    patience: Duration,
    watching: Option<(Stall, Pin<Box<Sleep>>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stall {
    Head,
    Write(u32),
}

impl ConnectionState {
    pub fn new(proxy: Arc<Proxy>, counted: Option<CountedConnection>) -> Self {
        Self {
            proxy,
            _counted: counted,
            open_calls: 0.into(),
            http2: false.into(),
            awaiting_head: true.into(),
            unanswered: false.into(),
            write_stall: 0.into(),
            timed_out: false.into(),
            must_reset: false.into(),
        }
    }

    pub fn proxy(&self) -> &Arc<Proxy> {
        &self.proxy
    }

    pub fn speaks_http2(&self) -> bool {
        self.http2.load(Relaxed)
    }

    pub fn begin_call(self: &Arc<Self>, version: Version) -> OpenCall {
        self.open_calls.fetch_add(1, Relaxed);
        self.awaiting_head.store(false, Relaxed);
        self.unanswered.store(version != Version::HTTP_2, Relaxed);
        self.http2.store(version == Version::HTTP_2, Relaxed);
        OpenCall { caller: Arc::clone(self), version, _work: self.proxy().workload.begin() }
    }

    fn stall(&self) -> Option<Stall> {
        match self.write_stall.load(Relaxed) {
            0 => self.awaiting_head.load(Relaxed).then_some(Stall::Head),
            number => Some(Stall::Write(number)),
        }
    }
}

impl OpenCall {
    /// HTTP/1.0 ends a body by closing, so only a reset tells it that one was cut.
    pub fn body_failed(&self) {
        self.caller.must_reset.store(self.version == Version::HTTP_10, Relaxed);
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.caller.open_calls.fetch_sub(1, Relaxed);
    }
}

impl Watchdog {
    pub fn new(patience: Duration) -> Self {
        Self { patience, watching: None }
    }

    /// Ready when the connection should be dropped.
    pub fn poll(&mut self, cx: &mut Context<'_>, caller: &ConnectionState) -> Poll<()> {
        let stall = caller.stall();
        if stall != self.watching.as_ref().map(|(stall, _)| *stall) {
            self.watching = stall.map(|stall| (stall, Box::pin(sleep(self.patience))));
        }
        let Some((stall, timer)) = &mut self.watching else { return Poll::Pending };
        ready!(timer.as_mut().poll(cx));
        // One more turn lets the socket, which hyper holds, say why it closes.
        if *stall == Stall::Head && !caller.timed_out.swap(true, Relaxed) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}

impl WatchedSocket {
    pub fn new(stream: Transport, caller: Arc<ConnectionState>) -> Self {
        Self { stream, caller, stalls: 0, unwritten: None, half_closed: None }
    }

    fn note_write<T>(&mut self, written: Poll<T>) -> Poll<T> {
        if written.is_pending() != self.unwritten.is_some() {
            self.stalls = self.stalls.wrapping_add(1) | 1 << 31;
            self.unwritten = written.is_pending().then(|| self.caller.proxy().workload.begin());
            self.caller
                .write_stall
                .store(if written.is_pending() { self.stalls } else { 0 }, Relaxed);
        }
        written
    }

    /// hyper takes the end of the caller's bytes for its leaving, so it is not told of one that
    /// comes between a request and its answer until the answer is written or the caller is gone.
    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // TLS clients do not half-close.
        let Either::Left(stream) = &mut self.stream else { return Poll::Ready(Ok(())) };
        let is_open = self.caller.open_calls.load(Relaxed) > 0;
        let may_probe = is_open && self.unwritten.is_none() && self.caller.unanswered.load(Relaxed);
        if may_probe && self.half_closed.is_none() {
            self.half_closed = Some(HalfClosed::new());
        }
        match &mut self.half_closed {
            Some(state) if is_open || self.unwritten.is_some() => {
                state.poll_left(cx, stream, may_probe).map(Err)
            }
            _ => Poll::Ready(Ok(())),
        }
    }
}

impl Drop for WatchedSocket {
    fn drop(&mut self) {
        if let (true, Either::Left(stream)) = (self.caller.must_reset.load(Relaxed), &self.stream) {
            stream.reset_on_close();
        }
    }
}

impl AsyncRead for WatchedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.caller.timed_out.load(Relaxed) {
            let _ = Pin::new(&mut self.stream).poll_write(cx, &refusal::of_slow_head());
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        let room = buf.remaining();
        let is_crowded = self.caller.proxy.workload.open() > MANY_CALLS;
        ready!(net::poll_read(&mut self.stream, cx, buf, is_crowded))?;
        if buf.remaining() == room {
            return self.poll_end(cx);
        }
        // HTTP/2 sends frames between calls, and has pings to find a dead peer.
        if self.caller.open_calls.load(Relaxed) == 0 && !self.caller.speaks_http2() {
            self.caller.awaiting_head.store(true, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WatchedSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let first = bufs.iter().find(|buf| !buf.is_empty()).map_or(&[][..], |buf| buf);
        if self.caller.open_calls.load(Relaxed) == 0
            && let Some(worded) = refusal::in_place_of(first)
        {
            let written = Pin::new(&mut self.stream).poll_write(cx, &worded);
            return self.note_write(written).map_ok(|_| first.len());
        }
        if self.caller.unanswered.load(Relaxed) && first != CONTINUE {
            self.caller.unanswered.store(false, Relaxed);
        }
        if let Some(skipped @ 1..) = self.half_closed.as_mut().map(|it| it.skip(first.len())) {
            self.caller.unanswered.store(false, Relaxed);
            return Poll::Ready(Ok(skipped));
        }
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        self.note_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        // The end that was withheld can be read once the answer is out.
        if flushed.is_ready() && self.caller.open_calls.load(Relaxed) == 0 {
            self.half_closed.take().inspect(|_| cx.waker().wake_by_ref());
        }
        self.note_write(flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let closed = Pin::new(&mut self.stream).poll_shutdown(cx);
        self.note_write(closed)
    }
}
