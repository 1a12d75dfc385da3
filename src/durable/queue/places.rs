//! Shares a worker's places between accounts, so that one which is throttled cannot keep them all.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::util::Digest;

/// Jobs in line or being sent at once.
pub const PLACES: usize = 64;
/// Of those, what an account keeps while its rounds are held up. The rest reach the jobs behind its.
const STALLED_SHARE: usize = 48;
const STALLED_AFTER: Duration = Duration::from_secs(2);

/// The account and start of each round under way, oldest first.
#[derive(Default)]
pub struct Places(Mutex<Vec<(Digest, Instant)>>);

pub struct Place<'p>(&'p Places, (Digest, Instant));

impl Places {
    /// `None` if the job must make way. `waiting` counts the upstream's calls that stand in line:
    /// rounds that are merely slow to be answered make good use of their places.
    pub fn take(&self, account: Digest, waiting: usize, now: Instant) -> Option<Place<'_>> {
        let mut rounds = self.0.lock();
        let own = || rounds.iter().filter(|(whose, _)| *whose == account);
        let is_stalled = own().next().is_some_and(|(_, began)| now >= *began + STALLED_AFTER);
        if is_stalled && own().count().min(waiting + 1) >= STALLED_SHARE {
            return None;
        }
        rounds.push((account, now));
        Some(Place(self, (account, now)))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut rounds = self.0.0.lock();
        if let Some(index) = rounds.iter().position(|round| *round == self.1) {
            rounds.remove(index);
        }
    }
}
