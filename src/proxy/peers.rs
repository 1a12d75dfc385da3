//! What a call needs of the other replicas. [`crate::fleet`] implements it, and none of it waits.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Gate;
use crate::{
    guard::{Allowance, Meter, ThrottleReport},
    policy::{Canned, RateLimit},
    util::Digest,
};

pub trait Peers: Send + Sync {
    /// This replica's part of a configured limit.
    fn limit(&self, scope: Digest, limit: &RateLimit, now: Instant) -> Arc<Gate<dyn SharedLimit>>;

    /// Counts an answer, and cuts the room that it reports down to this replica's share.
    fn share_out(&self, scope: Digest, allowances: &mut [Allowance], now: Instant);

    /// There is no report under `throttle.learn: false`.
    fn paused(&self, upstream: &str, scope: Digest, lasts: Duration, why: Option<ThrottleReport>);

    fn paused_narrowly(&self, upstream: &str, scope: Digest, lasts: Duration);

    fn breaker_opened(&self, upstream: &str, scope: Digest);

    fn refused(&self, upstream: &str, key: Digest, lasts: Duration, run: RefusalRun);

    /// A success has ended a run of refusals.
    fn succeeded(&self, upstream: &str, key: Digest);

    /// A write got no answer, or has been repeated `repeats` times since.
    fn held_repeats(&self, upstream: &str, write: Digest, lasts: Duration, repeats: u32);
}

/// A limit whose units come from a bucket that the replicas share.
pub trait SharedLimit: Meter<Receipt = ()> + Send {
    /// Says until when a call should wait for units: about `wanted`, and never after `latest`.
    fn plan_wait(&mut self, now: Instant, wanted: Instant, latest: Instant) -> Instant;
}

/// Refusals of one request with no success between.
pub struct RefusalRun<'a> {
    pub rule: &'a str,
    pub count: u32,
    /// Present once repeats are to be answered with it.
    pub reply: Option<Canned>,
}
