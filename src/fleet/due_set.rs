//! The scopes that are due to be synced with Redis, each listed once, in bounded memory.

use std::time::Duration;

use indexmap::IndexSet;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::lease::Due;
use crate::util::Digest;

const SOON: Duration = Duration::from_millis(250);
const MAX_LISTED: usize = 65_536;

#[derive(Default)]
pub struct DueSet {
    lists: Mutex<Lists>,
    changed: Notify,
}

#[derive(Default)]
struct Lists {
    now: IndexSet<Digest>,
    /// These were `soon`, and their time has come. They fill what room `now` leaves.
    ripe: IndexSet<Digest>,
    soon: IndexSet<Digest>,
    soon_at: Option<Instant>,
}

impl DueSet {
    /// False if there is no room.
    pub fn list(&self, scope: Digest, due: Due, now: Instant) -> bool {
        let lists = &mut *self.lists.lock();
        let list = match due {
            Due::Never => return true,
            Due::Now => &mut lists.now,
            Due::Soon => {
                lists.soon_at.get_or_insert(now + SOON);
                &mut lists.soon
            }
        };
        if list.is_empty() {
            self.changed.notify_one();
        }
        let has_room = list.len() < MAX_LISTED;
        if has_room {
            list.insert(scope);
        }
        has_room
    }

    /// Waits until some are due. With none listed, it runs no timer.
    pub async fn next(&self, most: usize) -> Vec<Digest> {
        loop {
            let (due, soon_at) = {
                let mut lists = self.lists.lock();
                (lists.take(most), lists.soon_at)
            };
            match soon_at {
                _ if !due.is_empty() => return due,
                Some(at) => _ = timeout_at(at, self.changed.notified()).await,
                None => self.changed.notified().await,
            }
        }
    }
}

impl Lists {
    fn take(&mut self, most: usize) -> Vec<Digest> {
        if self.ripe.is_empty() && self.soon_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.ripe = std::mem::take(&mut self.soon);
        }
        let mut due = Vec::from_iter(self.now.drain(..most.min(self.now.len())));
        due.extend(std::iter::from_fn(|| self.ripe.pop()).take(most - due.len()));
        due
    }
}
