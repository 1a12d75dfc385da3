//! An upstream's pacers. Each scope has a chain of them: a call belongs to the first that has not
//! pinned itself to other calls, so that no kind of call waits for another's throttles.

use std::sync::Arc;

use tokio::time::Instant;

use super::Gate;
use crate::{
    guard::Pacer,
    util::{Digest, Scopes},
};

/// Calls that none of these owns are not paced.
const MAX_CHAIN: u128 = 8;

#[derive(Default)]
pub struct Pacers(Scopes<Gate<Pacer>>);

impl Pacers {
    /// Makes each pacer as it is reached.
    pub fn chain(&self, scope: Digest, now: Instant) -> impl Iterator<Item = Arc<Gate<Pacer>>> {
        (0..MAX_CHAIN).map(move |link| {
            self.0.get_or_make(Digest(scope.0 ^ link), now, || Gate::new(Pacer::default()))
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = Arc<Gate<Pacer>>> {
        self.0.iter()
    }
}
