//! Lets go of an answer that an HTTP/2 caller has stopped reading.
//!
//! Such a caller stalls no socket: it withholds one stream's window, and hyper then never asks
//! for more of the body. So the body cannot time itself, and a task beside it does.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http_body::{Body, Frame};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use crate::upstream::BoxError;

pub struct DroppedIfUnread<B> {
    shared: Arc<Mutex<UnreadState<B>>>,
    _watcher: AbortOnDropHandle<()>,
}

struct UnreadState<B> {
    body: Option<B>,
    /// `None` while it is the caller who waits.
    unread_since: Option<Instant>,
}

impl<B: Send + 'static> DroppedIfUnread<B> {
    pub fn new(body: B, patience: Duration) -> Self {
        let shared = UnreadState { body: Some(body), unread_since: Some(Instant::now()) };
        let shared = Arc::new(Mutex::new(shared));
        let watcher = tokio::spawn(watch(Arc::clone(&shared), patience));
        Self { shared, _watcher: AbortOnDropHandle::new(watcher) }
    }
}

async fn watch<B>(shared: Arc<Mutex<UnreadState<B>>>, patience: Duration) {
    loop {
        let now = Instant::now();
        let due = shared.lock().unread_since.unwrap_or(now) + patience;
        if due <= now {
            shared.lock().body = None;
            return;
        }
        sleep_until(due).await;
    }
}

impl<B: Body<Error: Into<BoxError>> + Unpin> Body for DroppedIfUnread<B> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        let mut shared = self.shared.lock();
        let Some(body) = &mut shared.body else {
            return Poll::Ready(Some(Err("unread for longer than limits.slow_caller".into())));
        };
        let frame = Pin::new(body).poll_frame(cx);
        shared.unread_since = frame.is_ready().then(Instant::now);
        frame.map_err(Into::into)
    }
}
