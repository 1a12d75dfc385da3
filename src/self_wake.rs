//! Lets one task drive both ends of a channel without a trip through the scheduler.
//!
//! hyper passes requests, answers and bodies over channels, each send waking the other end.
//! When both ends live in the task that is running, that wake only needs one more turn of a loop.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::AcqRel},
    },
    task::{Context, Poll, Wake, Waker},
};

use atomic_waker::AtomicWaker;

const POLLING: u8 = 1;
const WOKEN: u8 = 2;
/// After this many turns, other tasks get theirs.
const MOST_TURNS: usize = 8;

pub struct SelfWake {
    signal: Arc<Signal>,
    waker: Waker,
}

#[derive(Default)]
struct Signal {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.fetch_or(WOKEN, AcqRel) == 0 {
            self.task.wake();
        }
    }
}

impl Default for SelfWake {
    fn default() -> Self {
        let signal = Arc::<Signal>::default();
        Self { waker: Arc::clone(&signal).into(), signal }
    }
}

impl SelfWake {
    /// Calls `poll` until it is ready, or is pending with no wake on the way.
    ///
    /// After a ready result, wakes are held back until the next call: nobody is waiting for them.
    pub fn poll<T>(
        &self,
        task: &mut Context<'_>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let mut own = Context::from_waker(&self.waker);
        for _ in 0..MOST_TURNS {
            self.signal.state.swap(POLLING, AcqRel);
            if let Poll::Ready(value) = poll(&mut own) {
                return Poll::Ready(value);
            }
            self.signal.task.register(task.waker());
            if self.signal.state.swap(0, AcqRel) & WOKEN == 0 {
                return Poll::Pending;
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    }
}
