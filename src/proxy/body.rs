//! The body of an answer on its way to the caller.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::Response;
use http_body::{Frame, SizeHint};
use tokio::sync::mpsc;

use super::{abort::Abort, early_head::PendingBody, observe::Tap, streaming_body::StreamingBody};
use crate::{
    policy::Canned,
    upstream::{ResponseBody, SendError},
};

pub enum Body {
    Whole(Bytes),
    /// Still arriving from the provider, so it may yet fail.
    Streaming(Box<StreamingBody>),
    /// Passed on untouched, and read on its way.
    Observed(Box<Tap>),
    /// Read by a task of its own, which goes on if the caller leaves.
    Relayed(mpsc::Receiver<Piece>),
    /// Keep-alives under a head that went early, until the call has its answer.
    Pending(Box<PendingBody>),
    /// What follows them if the call fails.
    Aborting(Box<Abort>),
    /// From a host that is no upstream, through the forward proxy.
    Untouched(Box<ResponseBody>),
}

pub type Piece = Result<Frame<Bytes>, SendError>;

impl Default for Body {
    fn default() -> Self {
        Self::Whole(Bytes::new())
    }
}

impl Body {
    /// What has been read of it so far.
    pub fn in_hand(&self) -> &[u8] {
        match self {
            Self::Whole(bytes) => bytes,
            Self::Streaming(flow) => flow.held(),
            _ => &[],
        }
    }
}

impl From<Canned> for Response<Body> {
    fn from(canned: Canned) -> Self {
        let mut response = Response::new(Body::Whole(canned.body));
        *response.status_mut() = canned.status;
        *response.headers_mut() = canned.headers;
        response
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = SendError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, SendError>>> {
        let this = self.get_mut();
        match this {
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Streaming(flow) => flow.poll_frame(cx),
            Self::Observed(tap) => tap.poll_frame(cx),
            Self::Relayed(pieces) => pieces.poll_recv(cx),
            Self::Pending(pending) => {
                let (keep_alives, sequel) = ready!(pending.poll(cx));
                if let Some(sequel) = sequel {
                    *this = sequel;
                }
                match keep_alives.is_empty() {
                    true => Pin::new(this).poll_frame(cx),
                    false => Poll::Ready(Some(Ok(Frame::data(keep_alives)))),
                }
            }
            Self::Aborting(abort) => abort.poll_frame(cx),
            Self::Untouched(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            _ => SizeHint::default(),
        }
    }
}
