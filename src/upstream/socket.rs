//! A socket that hears the provider out.
//!
//! A provider that refuses an upload may answer at once and close. Our next write then fails, and
//! hyper would report that and drop the answer, which makes an unknown outcome of a plain 413.
//! So a failed write is told only to the reader, after all that had arrived.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::tcp;

pub struct Socket {
    stream: TcpStream,
    broken: Option<ErrorKind>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, broken: None }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buf.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        let broken = self.broken.filter(|_| buf.remaining() == room);
        Poll::Ready(broken.map_or(Ok(()), |kind| Err(kind.into())))
    }
}

impl AsyncWrite for Socket {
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
        Poll::Ready(match ready!(tcp::poll_write(&mut self.stream, cx, bufs)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
            {
                self.broken.get_or_insert(error.kind());
                Ok(bufs.iter().map(|buf| buf.len()).sum())
            }
            written => written,
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
