//! A first-come line of tasks that wait for memory.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, timeout},
};

use super::{Forgettable, memory};

/// Nothing announces that the measured size has fallen, or that another line has given room back.
const RECHECK_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct WaitLine {
    /// Held by the first in line.
    turn: Mutex<()>,
    freed: Notify,
    issued: AtomicUsize,
    returned: AtomicUsize,
    wakes: AtomicUsize,
}

/// Counts in its line for as long as it lives, and then wakes the first that waits there.
pub struct Ticket(Arc<WaitLine>);

/// A moment in a line's history.
#[derive(Clone, Copy)]
pub struct Mark {
    returned: usize,
    wakes: usize,
}

impl WaitLine {
    pub fn ticket(self: &Arc<Self>) -> Ticket {
        self.issued.fetch_add(1, Relaxed);
        Ticket(Arc::clone(self))
    }

    pub fn tickets(&self) -> usize {
        self.tickets_since(self.mark())
    }

    pub fn mark(&self) -> Mark {
        Mark { returned: self.returned.load(Relaxed), wakes: self.wakes.load(Relaxed) }
    }

    /// How many have been out at any time since then.
    pub fn tickets_since(&self, mark: Mark) -> usize {
        self.issued.load(Relaxed).saturating_sub(mark.returned)
    }

    pub fn was_woken_since(&self, mark: Mark) -> bool {
        self.wakes.load(Relaxed) != mark.wakes
    }

    pub fn wake(&self) {
        self.wakes.fetch_add(1, Relaxed);
        self.freed.notify_waiters();
    }

    /// Waits for its turn, and then until `take` gives something.
    pub async fn wait<T>(&self, take: impl FnMut() -> Option<T>) -> T {
        let _turn = self.turn.lock().await;
        self.wait_out_of_turn(take).await
    }

    pub async fn wait_out_of_turn<T>(&self, mut take: impl FnMut() -> Option<T>) -> T {
        loop {
            let freed = self.freed.notified();
            memory::refresh();
            if let Some(taken) = take() {
                return taken;
            }
            let _ = timeout(RECHECK_AFTER, freed).await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.returned.fetch_add(1, Relaxed);
        self.0.wake();
    }
}

/// Whoever waits in a line or has a ticket holds a reference to it.
impl Forgettable for WaitLine {
    fn is_at_rest(&self, _: Instant) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_is_woken_in_turn_as_soon_as_a_ticket_is_given_back() {
        let (line, began) = (Arc::<WaitLine>::default(), Instant::now());
        let visit = async |_| {
            let _ticket = line.wait(|| (line.tickets() == 0).then(|| line.ticket())).await;
            sleep(Duration::from_millis(1)).await;
            began.elapsed().as_millis()
        };
        assert_eq!(join_all((0..4).map(visit)).await, [1, 2, 3, 4]);
    }
}
