//! Fails a body without losing what went just before.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::Frame;
use tokio::time::{Sleep, sleep};

use super::Piece;
use crate::upstream::SendError;

/// Node's `fetch` drops what the app has not yet read when the connection breaks.
const LINGER: Duration = Duration::from_millis(500);

pub struct Abort {
    last_words: Option<Bytes>,
    linger: Option<Pin<Box<Sleep>>>,
    /// hyper drops what it has not flushed when a body fails, so the failure waits one turn.
    is_flushed: bool,
    error: Option<SendError>,
}

impl Abort {
    /// Lingers if there are last words, be they only those that have already gone.
    pub fn after(last_words: Option<Bytes>, error: SendError) -> Self {
        let linger = last_words.is_some().then(|| Box::pin(sleep(LINGER)));
        Self { last_words, linger, is_flushed: false, error: Some(error) }
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Piece>> {
        if let Some(bytes) = self.last_words.take().filter(|bytes| !bytes.is_empty()) {
            return Poll::Ready(Some(Ok(Frame::data(bytes))));
        }
        if !std::mem::replace(&mut self.is_flushed, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if let Some(linger) = &mut self.linger {
            ready!(linger.as_mut().poll(cx));
        }
        Poll::Ready(self.error.take().map(Err))
    }
}
