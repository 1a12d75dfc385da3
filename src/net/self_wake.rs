//! Lets one task drive both ends of a channel without a trip through the scheduler.
//!
//! hyper passes requests, answers and bodies over channels, each send waking the other end.
//! When both ends live in the task that is running, that wake only needs one more turn of a loop.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicU8,
            Ordering::{AcqRel, Acquire},
        },
    },
    task::{Context, Poll, Wake, Waker},
};

use atomic_waker::AtomicWaker;

const ASLEEP: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;
/// After this many turns, other tasks get theirs.
const MAX_TURNS: usize = 8;

pub struct SelfWake {
    signal: Arc<Signal>,
    waker: Waker,
}

struct Signal {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.fetch_or(WOKEN, AcqRel) == ASLEEP {
            self.task.wake();
        }
    }
}

impl Default for SelfWake {
    fn default() -> Self {
        let signal = Arc::new(Signal { state: WOKEN.into(), task: AtomicWaker::new() });
        Self { waker: Arc::clone(&signal).into(), signal }
    }
}

impl SelfWake {
    /// Calls `poll` until it is ready, or is pending with no wake on the way. Once pending, it
    /// must be called for the same thing until that is ready.
    ///
    /// After a ready result, wakes are held back until the next call: nobody is waiting for them.
    pub fn poll<T>(
        &self,
        task: &mut Context<'_>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        // The task may have been woken for something else that it holds.
        if self.is_asleep() {
            self.signal.task.register(task.waker());
            if self.is_asleep() {
                return Poll::Pending;
            }
        }
        let mut own = Context::from_waker(&self.waker);
        for _ in 0..MAX_TURNS {
            self.signal.state.swap(POLLING, AcqRel);
            if let Poll::Ready(value) = poll(&mut own) {
                return Poll::Ready(value);
            }
            self.signal.task.register(task.waker());
            if self.signal.state.swap(ASLEEP, AcqRel) & WOKEN == 0 {
                return Poll::Pending;
            }
        }
        self.signal.state.swap(WOKEN, AcqRel);
        task.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_asleep(&self) -> bool {
        self.signal.state.load(Acquire) == ASLEEP
    }
}
