//! The time limits of a body that is still arriving, on one timer.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

use crate::{policy::Timeout, upstream::SendError};

pub(super) struct BodyClock {
    timer: Pin<Box<Sleep>>,
    idle: Duration,
    /// Time spent waiting for a slow caller is not the provider's idleness.
    pub waiting_since: Option<Instant>,
    must_end_by: Instant,
    /// Until the first content.
    must_begin_by: Option<Instant>,
}

impl BodyClock {
    pub fn new(timeout: &Timeout) -> Self {
        let now = Instant::now();
        Self {
            timer: Box::pin(sleep_until(now + timeout.idle.min(timeout.response))),
            idle: timeout.idle,
            waiting_since: None,
            must_end_by: now + timeout.response,
            must_begin_by: None,
        }
    }

    pub fn set_must_begin_by(&mut self, due: Option<Instant>) {
        self.must_begin_by = due;
        if let Some(due) = due.filter(|&due| due < self.timer.deadline()) {
            self.timer.as_mut().reset(due);
        }
    }

    /// Behind a slow caller or a flood there is always more to read, and the timer is never asked.
    pub fn check(&self) -> Result<(), SendError> {
        let (due, key) = self.limit();
        let is_over = self.waiting_since.is_none() && Instant::now() >= due;
        if is_over { Err(SendError::timeout(key)) } else { Ok(()) }
    }

    /// For when the provider has nothing to give. The timer is moved only when it fires, not for
    /// every piece.
    pub fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<SendError> {
        let since = *self.waiting_since.get_or_insert_with(Instant::now);
        let (due, key) = self.limit().min((since + self.idle, "idle"));
        loop {
            ready!(self.timer.as_mut().poll(cx));
            if self.timer.deadline() >= due {
                return Poll::Ready(SendError::timeout(key));
            }
            self.timer.as_mut().reset(due);
        }
    }

    fn limit(&self) -> (Instant, &'static str) {
        match self.must_begin_by {
            Some(by) if by < self.must_end_by => (by, "first_token"),
            _ => (self.must_end_by, "response"),
        }
    }
}
