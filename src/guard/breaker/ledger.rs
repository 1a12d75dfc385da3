//! Calls' outcomes in the order sent.
//!
//! Errors come back in milliseconds and completions in seconds, so in the order of arrival a flaky
//! upstream looks dead. Here a call still in flight breaks a run of failures.

use std::collections::VecDeque;

/// A call that this many later ones have passed no longer takes part in runs.
const MAX_MARKS: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerOutcome {
    Success,
    /// The last attempt failed, and the call may try again.
    Failing,
    Failed,
    /// Says nothing of the upstream's health, such as a 400 or a caller that left.
    Neutral,
}

/// Failures in a row, with no success sent after them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Run {
    pub first: u64,
    pub failing: u32,
    pub failed: u32,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// `None` is a call whose first attempt is in flight.
    marks: VecDeque<Option<BreakerOutcome>>,
    /// The number of the call in `marks[0]`.
    front: u64,
    /// Failed calls in a row just before `front`.
    failed_before: u32,
    /// The last-sent call that succeeded. Failures sent before it start no run.
    last_success: Option<u64>,
    pub open_calls: u32,
}

impl Ledger {
    pub fn begin(&mut self) -> u64 {
        if self.marks.len() == MAX_MARKS {
            self.drop_front();
        }
        self.marks.push_back(None);
        self.open_calls += 1;
        self.front + self.marks.len() as u64 - 1
    }

    /// Marks a call, and gives the run that a failure belongs to.
    pub fn mark(&mut self, call: u64, outcome: BreakerOutcome) -> Run {
        if outcome != BreakerOutcome::Failing {
            self.open_calls -= 1;
        }
        if outcome == BreakerOutcome::Success {
            self.last_success = self.last_success.max(Some(call));
        }
        let Some(at) = call.checked_sub(self.front).map(|at| at as usize) else {
            return Run::default();
        };
        self.marks[at] = Some(outcome);
        let is_failure = matches!(outcome, BreakerOutcome::Failing | BreakerOutcome::Failed);
        let run = if is_failure && Some(call) > self.last_success {
            self.run_around(at)
        } else {
            Run::default()
        };
        while !matches!(self.marks.front(), None | Some(None | Some(BreakerOutcome::Failing))) {
            self.drop_front();
        }
        run
    }

    pub fn forget_run(&mut self) {
        self.failed_before = 0;
    }

    fn drop_front(&mut self) {
        match self.marks.pop_front().flatten() {
            Some(BreakerOutcome::Failed) => self.failed_before += 1,
            Some(BreakerOutcome::Neutral) => {}
            _ => self.failed_before = 0,
        }
        self.front += 1;
    }

    fn run_around(&self, at: usize) -> Run {
        let ends_run =
            |mark: &Option<BreakerOutcome>| matches!(mark, None | Some(BreakerOutcome::Success));
        let start = self.marks.range(..at).rposition(ends_run).map_or(0, |end| end + 1);
        let failed = if start == 0 { self.failed_before } else { 0 };
        let mut run = Run { first: self.front + start as u64, failing: 0, failed };
        for mark in self.marks.range(start..) {
            match mark {
                Some(BreakerOutcome::Failing) => run.failing += 1,
                Some(BreakerOutcome::Failed) => run.failed += 1,
                Some(BreakerOutcome::Neutral) => {}
                Some(BreakerOutcome::Success) | None => break,
            }
        }
        run
    }
}
