//! How far the provider has come with a long upload.
//!
//! hyper asks a body for more only as the connection takes what it has, so a body that is handed
//! over in small pieces shows the provider's pace, whatever the protocol.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::RequestBody;

/// A body up to this size vanishes into buffers at once, so there is nothing to watch.
const MAX_UNWATCHED: usize = 256 << 10;
const PIECE: usize = 64 << 10;
/// What buffers on the way, the provider's own among them, may hold that it has yet to read.
const MAX_BUFFERED: usize = 8 << 20;

#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// When the connection last took a piece.
    pub moved_at: Option<Instant>,
    pub is_done: bool,
    taken: usize,
    /// How long the connection, rather than the caller, has held the upload up.
    held_up: Duration,
}

impl Progress {
    /// How long after the last piece the provider may still be reading, at its pace so far.
    pub fn time_to_drain(&self) -> Duration {
        self.held_up.mul_f64(MAX_BUFFERED as f64 / self.taken.max(MAX_BUFFERED) as f64)
    }
}

impl RequestBody {
    /// `None` for a small body.
    pub fn watch(&mut self) -> Option<Arc<Mutex<Progress>>> {
        if matches!(self, Self::Whole(bytes) if bytes.len() <= MAX_UNWATCHED) {
            return None;
        }
        let (body, progress) = (std::mem::replace(self, Self::Whole(Bytes::new())), Arc::default());
        let watched = WatchedBody {
            body,
            rest: Bytes::new(),
            gave_at: None,
            progress: Arc::clone(&progress),
        };
        *self = Self::Streamed(watched.boxed_unsync());
        Some(progress)
    }
}

struct WatchedBody {
    body: RequestBody,
    /// Of the frame that is being handed over.
    rest: Bytes,
    gave_at: Option<Instant>,
    progress: Arc<Mutex<Progress>>,
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let (this, now) = (self.get_mut(), Instant::now());
        let mut progress = this.progress.lock();
        if let Some(gave_at) = this.gave_at.take() {
            progress.held_up += now - gave_at;
            progress.moved_at = Some(now);
        }
        if this.rest.is_empty() {
            match ready!(Pin::new(&mut this.body).poll_frame(cx)?).map(Frame::into_data) {
                Some(Ok(data)) => this.rest = data,
                end => {
                    (progress.moved_at, progress.is_done) = (Some(now), true);
                    return Poll::Ready(end.and_then(Result::err).map(Ok));
                }
            }
        }
        let piece = this.rest.split_to(this.rest.len().min(PIECE));
        progress.taken += piece.len();
        (progress.moved_at, progress.is_done) = (Some(now), this.is_end_stream());
        this.gave_at = Some(now);
        // After a partial write, hyper fills the room only when next polled. If that were by the
        // call's timer, a stalled upload would seem to have just moved.
        cx.waker().wake_by_ref();
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let left = self.body.size_hint().exact();
        left.map_or_else(SizeHint::new, |left| SizeHint::with_exact(left + self.rest.len() as u64))
    }
}
