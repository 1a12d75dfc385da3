//! Judges a throttle's report of a spent limit by what accepted calls reported before it.
//!
//! A limit that is enforced counts down to the throttle. One that is not stays spent while calls are
//! accepted, and the throttles then have some other cause.

use std::time::Duration;

use super::Sent;
use crate::{guard::Allowance, policy::Unit};

/// A limit whose reset is further off is no evidence.
const MAX_RESET: Duration = Duration::from_secs(90);
/// A provider may count up to this many times our estimate of a call's tokens.
const MAX_TOKEN_RATIO: u64 = 3;
/// With other replicas and apps, a limit may fall this many times faster than our calls explain.
const MAX_RIVALS: u64 = 4;
/// A limit is not enforced if it stays spent for so many sends, with no throttle and no pace.
const SOFT_RUN: u64 = 8;
/// To save time, only one in so many of the answers to healthy calls is read, after the first few.
const READ_EVERY: u64 = 4;
const FIRST_READS: u64 = 16;

#[derive(Debug, Default)]
pub(super) struct LimitReports {
    /// The first send at which the room that was last reported could be used up.
    room_until: Option<u64>,
    /// The size of the limit that had the least room.
    size: Option<u64>,
    /// The send since which a limit has been spent, with no throttle and no pace.
    spent_since: Option<u64>,
    is_soft: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Credit {
    Confirmed,
    /// Accepted calls reported nothing, or far more room, or counted down another limit.
    Unconfirmed,
    /// The limit is not enforced.
    None,
}

impl Sent {
    /// Whether the limits in its answer are wanted, though it kept to no pace.
    pub fn is_sampled(&self) -> bool {
        self.serial() < FIRST_READS || self.serial().is_multiple_of(READ_EVERY)
    }

    /// The reported limit that was too low for the call. Of several, the slowest to refill.
    pub(super) fn spent_limit<'a>(&self, limits: &'a [Allowance]) -> Option<&'a Allowance> {
        let is_spent = |it: &&Allowance| it.remaining < self.most_of(it.unit);
        near(limits).filter(is_spent).max_by_key(|it| it.reset)
    }

    /// The most that the provider may count for it.
    fn most_of(&self, unit: Unit) -> u64 {
        if unit == Unit::Tokens { MAX_TOKEN_RATIO * self.cost.tokens.max(1) } else { 1 }
    }
}

impl LimitReports {
    /// Says whether the limits have room, if there are any.
    pub fn accepted(&mut self, sent: Sent, limits: &[Allowance], was_paced: bool) -> Option<bool> {
        let room;
        (room, self.size) =
            near(limits).map(|it| (it.remaining / sent.most_of(it.unit), it.limit)).min()?;
        // Even one call spends so small a limit.
        let is_tiny = |it: &Allowance| it.limit.is_some_and(|all| all < 2 * sent.most_of(it.unit));
        let has_room = sent.spent_limit(limits).is_none_or(is_tiny);
        if has_room {
            self.room_until = Some(sent.serial() + room / MAX_RIVALS);
            (self.spent_since, self.is_soft) = (None, false);
        } else if self.room_until.is_none() {
            self.is_soft = true;
        } else if !was_paced {
            let since = *self.spent_since.get_or_insert(sent.serial());
            self.is_soft |= sent.serial() >= since + SOFT_RUN;
        }
        Some(has_room)
    }

    pub fn is_soft(&self) -> bool {
        self.is_soft
    }

    pub fn throttled(&mut self, sent: Sent, spent: Option<&Allowance>) -> Credit {
        self.spent_since = None;
        let is_new = spent.and_then(|it| it.limit).zip(self.size).is_some_and(|(a, b)| a != b);
        match self.room_until {
            _ if self.is_soft => Credit::None,
            Some(serial) if serial <= sent.serial() && !is_new => Credit::Confirmed,
            _ => Credit::Unconfirmed,
        }
    }
}

fn near(limits: &[Allowance]) -> impl Iterator<Item = &Allowance> {
    limits.iter().filter(|limit| limit.reset <= Some(MAX_RESET))
}
