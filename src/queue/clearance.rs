//! Holds a job's first send until the store knows of it.
//!
//! A job may wait long for a rate limit or a slot. Marking it only once it has been admitted keeps
//! a crash from making unknown outcomes of calls that were merely in line.

use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct Clearance {
    asked: CancellationToken,
    given: CancellationToken,
}

impl Clearance {
    /// For the sender. Never resolves if clearance is refused: the call is then abandoned.
    pub async fn obtain(&self) {
        self.asked.cancel();
        self.given.cancelled().await;
    }

    pub(super) async fn asked(&self) {
        self.asked.cancelled().await;
    }

    pub(super) fn give(&self) {
        self.given.cancel();
    }
}
