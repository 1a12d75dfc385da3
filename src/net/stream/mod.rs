//! A TCP stream with write batching: a busy worker holds small writes until the end of its turn.
//!
//! A held write counts as written and flushed. If the kernel then takes only part, the writer is
//! woken, and must read, flush or shut down for the rest to go. hyper does so whenever it is woken;
//! any other writer needs [`unheld`].

#[cfg(test)]
mod tests;
mod turn;

use std::{
    io::{self, ErrorKind, IoSlice},
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    net::TcpStream,
};
pub use turn::{runtime, send_held, unheld};

use crate::util::memory::{self, Watermark};

/// hyper doubles a connection's buffer, of 8 KiB at first, each time that a read fills it.
const SMALL_READ: u64 = (8 << 10) - 1;
/// A read takes at most this, or else one part in `READS_A_RUN` of what has come since the last write.
/// So only a long body grows its connection's buffer, of which hyper holds two during a call.
const USUAL_READ: u64 = (16 << 10) - 1;
const READS_A_RUN: u64 = 8;
/// Up to this size, copying the pieces together for `send` is cheaper than `writev`.
const MAX_JOINED: usize = 8 << 10;

pub struct Stream(Arc<Mutex<StreamState>>);

/// Shared with the worker's turn, so that held bytes are sent even if the stream is dropped.
struct StreamState {
    socket: TcpStream,
    /// Bytes reported as written that the kernel has not yet accepted.
    unsent: Vec<u8>,
    /// Set while `unsent` is held: the task to wake if it cannot all be sent at the end of the
    /// turn.
    held_for: Option<Waker>,
    /// The first write error. The kernel reports a reset only once, and the reader must not take it
    /// for a clean end.
    broken: Option<ErrorKind>,
    /// Bytes read since the last write.
    run: u64,
    is_capped: bool,
}

impl Stream {
    pub fn new(socket: TcpStream) -> Self {
        let shared = StreamState {
            socket,
            unsent: Vec::new(),
            held_for: None,
            broken: None,
            run: 0,
            is_capped: false,
        };
        Self(Arc::new(Mutex::new(shared)))
    }

    /// Only Linux has `TCP_USER_TIMEOUT`.
    pub fn set_user_timeout(&self, _timeout: Option<Duration>) {
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(&self.0.lock().socket).set_tcp_user_timeout(_timeout);
    }

    /// The error of an earlier write, such as the reset that it drew.
    pub fn take_error(&self) -> Option<io::Error> {
        let shared = self.0.lock();
        shared.check().err().or_else(|| shared.socket.take_error().ok().flatten())
    }

    pub fn reset_on_close(&self) {
        let _ = SockRef::from(&self.0.lock().socket).set_linger(Some(Duration::ZERO));
    }
}

impl StreamState {
    fn release(&mut self) {
        if let Some(writer) = self.held_for.take()
            && !matches!(self.poll_send(&mut Context::from_waker(&writer)), Poll::Ready(Ok(())))
        {
            writer.wake();
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.held_for = None;
        while !self.unsent.is_empty() && self.broken.is_none() {
            match self.socket.try_write(&self.unsent).map_err(|error| error.kind()) {
                Ok(sent) => self.unsent = self.unsent.split_off(sent),
                Err(ErrorKind::WouldBlock) => ready!(self.socket.poll_write_ready(cx))?,
                Err(kind) => self.broken = Some(kind),
            }
        }
        Poll::Ready(self.check())
    }

    /// The kernel would grow them to megabytes each, at the container's cost.
    fn cap_buffers_if_short(&mut self) {
        if memory::is_above(Watermark::Short)
            && !mem::replace(&mut self.is_capped, true)
            && memory::counts_socket_buffers()
        {
            // Linux doubles what it is given.
            let (socket, size) = (SockRef::from(&self.socket), memory::SOCKET_BUFFER / 2);
            let _ = (socket.set_recv_buffer_size(size), socket.set_send_buffer_size(size));
        }
    }

    fn check(&self) -> io::Result<()> {
        self.broken.map_or(Ok(()), |kind| Err(kind.into()))
    }
}

/// With `is_frugal`, reads so little that the reader's buffer does not grow.
pub fn poll_read(
    source: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
    buf: &mut ReadBuf<'_>,
    is_frugal: bool,
) -> Poll<io::Result<()>> {
    Pin::new(&mut source.take(if is_frugal { SMALL_READ } else { u64::MAX })).poll_read(cx, buf)
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut shared = self.0.lock();
        // A writer that flushed while its bytes were held may now wait only for the reply.
        if !shared.unsent.is_empty() && shared.held_for.is_none() {
            let _ = shared.poll_send(cx);
        }
        let room = buf.remaining();
        shared.cap_buffers_if_short();
        let most = USUAL_READ.max(shared.run / READS_A_RUN);
        let is_frugal = memory::is_above(Watermark::Frugal);
        ready!(poll_read(&mut (&mut shared.socket).take(most), cx, buf, is_frugal))?;
        shared.run += (room - buf.remaining()) as u64;
        memory::note_traffic(room - buf.remaining());
        Poll::Ready(if buf.remaining() == room { shared.check() } else { Ok(()) })
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        turn::make_room();
        let mut shared = self.0.lock();
        shared.run = 0;
        let length = pieces.iter().map(|piece| piece.len()).sum();
        if shared.held_for.is_none() || shared.unsent.len() + length > MAX_JOINED {
            ready!(shared.poll_send(cx))?;
        }
        if length > MAX_JOINED {
            memory::note_traffic(length);
            shared.cap_buffers_if_short();
            let written = ready!(Pin::new(&mut shared.socket).poll_write_vectored(cx, pieces));
            shared.broken = written.as_ref().err().map(io::Error::kind);
            return Poll::Ready(written);
        }
        shared.unsent.reserve(length);
        pieces.iter().for_each(|piece| shared.unsent.extend_from_slice(piece));
        if shared.held_for.is_some() || turn::hold_if_busy(&self.0) {
            shared.held_for = Some(cx.waker().clone());
        } else if let Poll::Ready(sent) = shared.poll_send(cx) {
            sent?;
        }
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut shared = self.0.lock();
        if shared.held_for.is_some() { Poll::Ready(Ok(())) } else { shared.poll_send(cx) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut shared = self.0.lock();
        ready!(shared.poll_send(cx))?;
        Pin::new(&mut shared.socket).poll_shutdown(cx)
    }
}
