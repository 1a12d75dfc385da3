//! A *turn* is one pass of a worker over its ready tasks. Held writes are sent at its end.
//!
//! A `send` to an idle peer wakes it, at the sender's cost, and evicts the sender's code from the
//! caches. So a busy worker first runs all its ready tasks, and then sends for them all.

use std::{
    cell::RefCell,
    future::poll_fn,
    io, mem,
    pin::pin,
    sync::Arc,
    task::{Poll, Waker},
};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use super::StreamState;

/// With fewer writes in a turn, holding them would only leave their peers idle for longer.
pub(super) const BUSY: usize = 8;
/// Bounds how long a write waits for others.
pub(super) const MAX_HELD: usize = 64;

thread_local! {
    static TURN: RefCell<WorkerTurn> = RefCell::default();
}

#[derive(Default)]
struct WorkerTurn {
    sender: Option<Waker>,
    writes: usize,
    last_was_busy: bool,
    is_unheld: bool,
    held: Vec<Arc<Mutex<StreamState>>>,
}

/// Makes the runtime of a worker's thread. Threads with other runtimes hold no write.
pub fn runtime() -> io::Result<Runtime> {
    let end = |turn: &mut WorkerTurn| turn.last_was_busy = mem::take(&mut turn.writes) > BUSY;
    let mut builder = Builder::new_current_thread();
    let runtime = builder.enable_all().on_thread_park(move || TURN.with_borrow_mut(end)).build()?;
    runtime.spawn(poll_fn(|cx| {
        TURN.with_borrow_mut(|turn| {
            turn.sender = Some(cx.waker().clone());
            turn.send();
        });
        Poll::<()>::Pending
    }));
    Ok(runtime)
}

/// Sends what this thread holds, without waiting for the end of the turn.
pub fn send_held() {
    TURN.with_borrow_mut(WorkerTurn::send);
}

/// Runs `work` with none of its writes held.
pub async fn unheld<F: Future>(work: F) -> F::Output {
    let mut work = pin!(work);
    poll_fn(|cx| {
        TURN.with_borrow_mut(|turn| turn.is_unheld = true);
        let polled = work.as_mut().poll(cx);
        TURN.with_borrow_mut(|turn| turn.is_unheld = false);
        polled
    })
    .await
}

/// Sends the held writes if there are `MAX_HELD`. It locks their streams, so the caller must hold
/// no stream's lock.
pub(super) fn make_room() {
    TURN.with_borrow_mut(|turn| {
        if turn.held.len() >= MAX_HELD {
            turn.send();
        }
    });
}

/// Counts a write, and says whether it will be sent at the end of the turn.
pub(super) fn hold_if_busy(stream: &Arc<Mutex<StreamState>>) -> bool {
    TURN.with_borrow_mut(|turn| {
        turn.writes += 1;
        let holds = !turn.is_unheld && (turn.last_was_busy || turn.writes > BUSY);
        let Some(sender) = turn.sender.as_ref().filter(|_| holds) else { return false };
        if turn.held.is_empty() {
            // The scheduler is a queue, so the sender runs after every task that is ready now.
            sender.wake_by_ref();
        }
        turn.held.push(Arc::clone(stream));
        true
    })
}

impl WorkerTurn {
    fn send(&mut self) {
        self.held.drain(..).for_each(|stream| stream.lock().release());
    }
}
