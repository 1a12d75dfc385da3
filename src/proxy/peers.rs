//! What a call needs of the other replicas. [`crate::fleet`] implements it, and none of it waits.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Gate;
use crate::{
    guard::{ContentWrite, Cost, Footprint, Meter, RefusalRun},
    policy::RateLimit,
    util::Digest,
};

pub trait Peers: Send + Sync {
    /// This replica's part of a configured limit.
    fn limit(&self, scope: Digest, limit: &RateLimit, now: Instant) -> Arc<Gate<dyn SharedLimit>>;

    fn paused(&self, upstream: &str, scope: Digest, lasts: Duration, footprint: Footprint);

    fn paused_narrowly(&self, upstream: &str, scope: Digest, lasts: Duration);

    fn breaker_opened(&self, upstream: &str, scope: Digest);

    fn refused(&self, upstream: &str, key: Digest, rule: &str, run: RefusalRun);

    /// A success has ended a run of refusals.
    fn succeeded(&self, upstream: &str, key: Digest);

    /// A write got no answer, or has been repeated `repeats` times since.
    fn held_repeats(&self, upstream: &str, write: Digest, lasts: Duration, repeats: u32);

    fn lifted_hold(&self, upstream: &str, write: Digest);

    /// Says how many replicas were asked. Their answers go to the upstream's `settling`.
    fn ask_for_twins(&self, upstream: &str, write: &ContentWrite) -> usize;
}

/// A limit whose units come from a bucket that the replicas share.
pub trait SharedLimit: Meter<Receipt = ()> + Send {
    /// For a call that was not sent after all.
    fn refund(&mut self, cost: Cost);

    /// Makes the charge for a call the tokens that it `used`.
    fn correct(&mut self, charged: Cost, used: u64);

    /// Says until when a call should wait for units: about `wanted`, and never after `latest`.
    fn plan_wait(&mut self, now: Instant, wanted: Instant, latest: Instant) -> Instant;
}
