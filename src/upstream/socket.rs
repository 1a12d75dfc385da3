//! A socket that still delivers the provider's response after a write has failed.
//!
//! A provider that refuses an upload may answer at once and close. Our next write then fails, and
//! hyper would report that and drop the answer, which makes an unknown outcome of a plain 413. So a
//! failed write is reported only to the reader, after all that had arrived.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::net;

/// `TCP_USER_TIMEOUT`: a peer that acknowledges nothing for this long is gone.
const MAX_UNACKNOWLEDGED: Duration = Duration::from_secs(30);
/// `TCP_NOTSENT_LOWAT`. Left alone, the kernel takes megabytes that a slow provider has yet to
/// read, and the upload looks stalled while they drain.
#[cfg(target_os = "linux")]
const MAX_UNSENT: u32 = 128 << 10;

pub(super) struct UpstreamSocket {
    stream: net::Stream,
    /// Since a write had to wait, and until the provider next says something.
    is_backed_up: bool,
}

impl UpstreamSocket {
    pub fn new(stream: TcpStream) -> Self {
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(MAX_UNSENT);
        let stream = net::Stream::new(stream);
        stream.set_user_timeout(Some(MAX_UNACKNOWLEDGED));
        Self { stream, is_backed_up: false }
    }

    /// The user timeout also ends a live connection whose window stays shut, as a slow reader's
    /// does. That is for the policy's timeouts to judge.
    fn set_backed_up(&mut self, is_backed_up: bool) {
        if std::mem::replace(&mut self.is_backed_up, is_backed_up) != is_backed_up {
            self.stream.set_user_timeout((!is_backed_up).then_some(MAX_UNACKNOWLEDGED));
        }
    }
}

/// Reports a write as done if it failed because the provider closed the connection.
fn unless_closed<T>(result: io::Result<T>, done: impl FnOnce() -> T) -> io::Result<T> {
    result.or_else(|error| match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(done()),
        _ => Err(error),
    })
}

impl AsyncRead for UpstreamSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(cx, buf));
        self.set_backed_up(false);
        Poll::Ready(read)
    }
}

impl AsyncWrite for UpstreamSocket {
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
        let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs) else {
            self.set_backed_up(true);
            return Poll::Pending;
        };
        Poll::Ready(unless_closed(written, || bufs.iter().map(|buf| buf.len()).sum()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx).map(|flushed| unless_closed(flushed, || ()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx).map(|closed| unless_closed(closed, || ()))
    }
}
