//! Tells an HTTP/1 caller that has only finished sending from one that has left.
//!
//! Both send a FIN, and only a write shows the difference: a closed socket answers it with a reset.
//! Every response begins with the same few bytes, so those are sent ahead, one at a time, as probes.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::AsyncWrite,
    time::{Instant, Sleep, sleep},
};

use crate::net;

const RESPONSE_START: &[u8] = b"HTTP/1.";
/// A reset wakes nobody once a socket has ended, so it is looked for: soon, and then less often.
const FIRST_CHECK: Duration = Duration::from_millis(1);
const MAX_CHECK: Duration = Duration::from_secs(1);

/// The state of a connection whose caller has sent a FIN and has not been answered.
pub struct HalfClosed {
    since: Instant,
    probes: usize,
    /// Bytes of the response that went as probes, and that hyper has yet to write.
    sent_ahead: usize,
    timer: Pin<Box<Sleep>>,
}

impl HalfClosed {
    pub fn new() -> Box<Self> {
        let timer = Box::pin(sleep(FIRST_CHECK));
        Box::new(Self { since: Instant::now(), probes: 0, sent_ahead: 0, timer })
    }

    /// Ready when the caller is found to have left. Once the response has begun, its own writes do
    /// the probing.
    pub fn poll_left(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut net::Stream,
        may_probe: bool,
    ) -> Poll<io::Error> {
        loop {
            let age = self.since.elapsed();
            // At once, and after 1, 3, 7 seconds and so on, for a caller that leaves later.
            let is_due = age.as_secs() + 1 >= 1 << self.probes;
            if may_probe
                && is_due
                && let Some(&byte) = RESPONSE_START.get(self.probes)
                && let Poll::Ready(written) = Pin::new(&mut *stream).poll_write(cx, &[byte])
            {
                if let Err(error) = written {
                    return Poll::Ready(error);
                }
                self.probes += 1;
                self.sent_ahead += 1;
            }
            if let Some(error) = stream.take_error() {
                return Poll::Ready(error);
            }
            ready!(self.timer.as_mut().poll(cx));
            self.timer.as_mut().reset(Instant::now() + age.clamp(FIRST_CHECK, MAX_CHECK));
        }
    }

    /// How many of the next `length` bytes to write have already gone.
    pub fn skip(&mut self, length: usize) -> usize {
        let skipped = self.sent_ahead.min(length);
        self.sent_ahead -= skipped;
        skipped
    }
}
