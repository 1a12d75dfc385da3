//! The bodies of what goes to a provider and of what comes back.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;

use super::{SendError, http1::Http1, http2};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub enum RequestBody {
    Whole(Bytes),
    /// Given piece by piece. Its error is always the caller's fault.
    Streamed(UnsyncBoxBody<Bytes, io::Error>),
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Streamed(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Streamed(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Streamed(body) => body.size_hint(),
        }
    }
}

/// Owns its connection. Read to the end, it returns that to the pool; dropped, it closes it.
pub struct ResponseBody {
    incoming: Incoming,
    source: BodySource,
    is_fresh: bool,
}

enum BodySource {
    Http1(Box<Http1>),
    Http2 { _stream: http2::StreamSlot },
    Released,
}

impl ResponseBody {
    pub(super) fn over_http1(incoming: Incoming, connection: Box<Http1>) -> Self {
        let mut body = Self { incoming, source: BodySource::Http1(connection), is_fresh: true };
        if body.incoming.is_end_stream() {
            body.release();
        }
        body
    }

    pub(super) fn over_http2(incoming: Incoming, stream: http2::StreamSlot) -> Self {
        Self { incoming, source: BodySource::Http2 { _stream: stream }, is_fresh: true }
    }

    fn release(&mut self) {
        if let BodySource::Http1(connection) =
            std::mem::replace(&mut self.source, BodySource::Released)
        {
            connection.return_to_pool();
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = SendError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, SendError>>> {
        let Self { incoming, source, is_fresh } = &mut *self;
        let mut poll = |cx: &mut Context<'_>| Pin::new(&mut *incoming).poll_frame(cx);
        let frame = ready!(match source {
            // The first frame usually arrives with the head, so try it before polling the socket.
            BodySource::Http1(connection) if std::mem::take(is_fresh) => match poll(cx) {
                Poll::Pending => connection.drive(cx, poll),
                ready => ready,
            },
            BodySource::Http1(connection) => connection.drive(cx, poll),
            _ => poll(cx),
        });
        match &frame {
            Some(Err(_)) => self.source = BodySource::Released,
            Some(Ok(frame)) if frame.is_data() && !self.incoming.is_end_stream() => {}
            _ => self.release(),
        }
        Poll::Ready(frame.map(|frame| frame.map_err(|error| SendError::lost(&error))))
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}
