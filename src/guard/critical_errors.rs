//! Critical errors that no success has followed, in bounded memory. They are what pages a person:
//! an error that passes by itself, as of a key that is just being issued, should not.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::util::Digest;

/// Past this, further scopes are not counted.
const MAX_SCOPES: usize = 1024;
/// Long enough for an alert to fire, however seldom the scope is called.
const RETENTION: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct CriticalErrors {
    any: AtomicBool,
    /// The rule of each scope's last error, and when that is forgotten.
    by_scope: Mutex<HashMap<Digest, (String, Instant)>>,
}

impl CriticalErrors {
    pub fn failed(&self, scope: Digest, rule: &str, now: Instant) {
        let mut by_scope = self.by_scope.lock();
        if by_scope.len() < MAX_SCOPES || by_scope.contains_key(&scope) {
            by_scope.insert(scope, (rule.to_owned(), now + RETENTION));
            self.any.store(true, Relaxed);
        }
    }

    pub fn succeeded(&self, scope: impl FnOnce() -> Digest) {
        if self.any.load(Relaxed) {
            let (scope, mut by_scope) = (scope(), self.by_scope.lock());
            by_scope.remove(&scope);
            self.any.store(!by_scope.is_empty(), Relaxed);
        }
    }

    /// Forgets those that are too old, and counts the others by rule.
    pub fn sweep(&self, now: Instant) -> BTreeMap<String, usize> {
        let (mut by_scope, mut counts) = (self.by_scope.lock(), BTreeMap::new());
        by_scope.retain(|_, (_, until)| now < *until);
        self.any.store(!by_scope.is_empty(), Relaxed);
        by_scope.values().for_each(|(rule, _)| *counts.entry(rule.clone()).or_default() += 1);
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_counts_until_its_own_scope_succeeds_or_it_is_old() {
        let (errors, now) = (CriticalErrors::default(), Instant::now());
        (0..2 * MAX_SCOPES as u128).for_each(|scope| errors.failed(Digest(scope), "key", now));
        errors.succeeded(|| Digest(7));
        errors.succeeded(|| Digest(u128::MAX));
        assert_eq!(errors.sweep(now)["key"], MAX_SCOPES - 1);
        assert!(errors.sweep(now + RETENTION).is_empty());
        errors.succeeded(|| unreachable!("a healthy call works out no scope"));
    }
}
