//! Recent calls and their outcomes, in the order sent.
//!
//! Errors come back in milliseconds and completions in seconds, so in the order of arrival a flaky
//! upstream looks dead. Here a call still in flight breaks a run of failures.

use std::collections::VecDeque;

use crate::guard::{Footprint, Trait, Traits};

/// The ended calls that are kept, and how far a run is followed in each direction.
const HISTORY: usize = 256;
/// A call that this many later ones have passed no longer takes part in runs.
const MAX_ENTRIES: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerOutcome {
    Success,
    /// The last attempt failed, and the call may try again.
    Failing,
    Failed,
    /// Says nothing of the upstream's health, such as a 400 or a caller that left.
    Neutral,
    /// As neutral, but failures on either side of it are not in a row.
    Throttled,
}

#[derive(Clone, Copy, Debug)]
struct LedgerEntry {
    traits: Traits,
    /// `None` while its first attempt is in flight.
    outcome: Option<BreakerOutcome>,
    /// Failed sends that no trip accounts for.
    failures: u8,
}

/// Calls of one scope that failed in a row, with no success sent after them.
#[derive(Debug, Default)]
pub(super) struct Run {
    /// The numbers of its first and last calls.
    pub first: u64,
    last: u64,
    pub calls: u32,
    /// Those of the calls that have no attempt left.
    pub failed: u32,
    /// The traits of each failed send.
    pub sends: Vec<Traits>,
    /// It is of one resource or one request.
    pub is_minor: bool,
    /// The share of sends that failed before it.
    pub noise: f64,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    entries: VecDeque<LedgerEntry>,
    /// The number of the call in `entries[0]`.
    front: u64,
    last_failure: Option<u64>,
    pub open_calls: u32,
}

impl Run {
    pub fn of(call: u64) -> Self {
        Self { first: call, last: call, ..Self::default() }
    }
}

impl LedgerEntry {
    fn has_ended(&self) -> bool {
        !matches!(self.outcome, None | Some(BreakerOutcome::Failing))
    }

    fn breaks_run(&self) -> bool {
        matches!(self.outcome, None | Some(BreakerOutcome::Success | BreakerOutcome::Throttled))
    }

    fn is_in_run(&self) -> bool {
        self.failures > 0
            && matches!(self.outcome, Some(BreakerOutcome::Failing | BreakerOutcome::Failed))
    }
}

impl Ledger {
    /// Keeps room for a run of `min_calls`.
    pub fn begin(&mut self, traits: Traits, min_calls: u32) -> u64 {
        while self.entries.len() >= HISTORY.max(2 * min_calls as usize).min(MAX_ENTRIES)
            && (self.entries.len() == MAX_ENTRIES || self.entries[0].has_ended())
        {
            self.entries.pop_front();
            self.front += 1;
        }
        self.entries.push_back(LedgerEntry { traits, outcome: None, failures: 0 });
        self.open_calls += 1;
        self.next_call() - 1
    }

    pub fn next_call(&self) -> u64 {
        self.front + self.entries.len() as u64
    }

    pub fn len(&self) -> usize {
        self.entries.len().min(HISTORY)
    }

    pub fn has_failure(&self) -> bool {
        self.last_failure >= Some(self.front)
    }

    /// `failed_send` is false when the call only gave up, or a trip accounts for its failure.
    pub fn mark(&mut self, call: u64, traits: Traits, outcome: BreakerOutcome, failed_send: bool) {
        self.open_calls -= u32::from(outcome != BreakerOutcome::Failing);
        if failed_send {
            self.last_failure = self.last_failure.max(Some(call));
        }
        if let Some(entry) = self.index(call).and_then(|index| self.entries.get_mut(index)) {
            let failures = entry.failures.saturating_add(failed_send.into());
            *entry = LedgerEntry { traits, outcome: Some(outcome), failures };
        }
    }

    /// Takes the failures that a trip now accounts for out of later runs and rates.
    pub fn explain(&mut self, footprint: &Footprint) {
        let covered = self.entries.iter_mut().filter(|entry| footprint.covers(&entry.traits));
        covered.for_each(|entry| entry.failures = 0);
    }

    /// The run around a call, among those that share the traits of `scope` with it, if it has
    /// `min_calls` calls.
    pub fn run(&self, call: u64, scope: &[Trait], min_calls: u32) -> Option<Run> {
        let at = self.index(call)?;
        let traits = self.entries.get(at)?.traits;
        let in_scope = |(_, entry): &(usize, &LedgerEntry)| entry.traits.may_share(&traits, scope);
        let numbered = || self.entries.iter().enumerate();
        let reach = HISTORY.max(2 * min_calls as usize);
        let goes_on = |(_, entry): &(usize, &LedgerEntry)| !entry.breaks_run();
        let before = numbered().take(at).rev().take(reach).filter(in_scope).take_while(goes_on);
        let after = numbered().skip(at).take(reach).filter(in_scope).take_while(goes_on);
        let members = before.chain(after).filter(|(_, entry)| entry.is_in_run());
        if (members.clone().count() as u32) < min_calls {
            return None;
        }
        let mut later = numbered().skip(at).filter(in_scope);
        if later.any(|(_, entry)| entry.outcome == Some(BreakerOutcome::Success)) {
            return None;
        }
        let is_minor = scope.iter().any(|it| matches!(it, Trait::Resource | Trait::Request));
        let mut run = Run { is_minor, ..Run::of(call) };
        for (index, entry) in members {
            run.first = run.first.min(self.front + index as u64);
            run.last = run.last.max(self.front + index as u64);
            run.calls += 1;
            run.failed += u32::from(entry.has_ended());
            run.sends.extend(std::iter::repeat_n(entry.traits, entry.failures.into()));
        }
        Some(run)
    }

    /// Of the sends before a run in one scope, how many failed and how many there were. With
    /// `and_after`, those after it make up for a short history.
    pub fn record(
        &self,
        run: &Run,
        traits: &Traits,
        scope: &[Trait],
        and_after: bool,
    ) -> (u64, u64) {
        let earlier = self.entries.range(..self.index(run.first).unwrap_or(0)).rev();
        let later = self
            .entries
            .iter()
            .skip(self.index(run.last + 1).unwrap_or(0))
            .take_while(|_| and_after);
        let in_scope = earlier
            .chain(later)
            .take(HISTORY)
            .filter(|entry| entry.traits.may_share(traits, scope));
        in_scope.fold((0, 0), |(failed, sent), entry| {
            let failures = u64::from(entry.failures);
            (failed + failures, sent + failures + u64::from(entry.breaks_run()))
        })
    }

    fn index(&self, call: u64) -> Option<usize> {
        call.checked_sub(self.front).map(|index| index as usize)
    }
}
