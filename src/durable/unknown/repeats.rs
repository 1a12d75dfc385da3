//! Finds the entry of a write that is being repeated, where repeating is harmless: a PUT, or a call
//! under a key that the provider honours. The repeat's outcome is then the write's.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{policy::Effect, proxy::Call, store::JobId, util::Digest};

/// Successes pay for a digest until this long after the last such entry.
const WATCH_FOR: Duration = Duration::from_secs(3600);
const MAX_WATCHED: usize = 10_000;

#[derive(Default)]
pub struct HarmlessRepeats {
    any: AtomicBool,
    watched: Mutex<Option<(Instant, HashMap<Digest, JobId>)>>,
}

impl HarmlessRepeats {
    /// Gives the entry of an earlier copy of the call.
    pub fn replace(&self, call: &Call, id: JobId) -> Option<JobId> {
        let (digest, now) = (digest(call)?, Instant::now());
        let mut watched = self.watched.lock();
        let (last, entries) = watched.get_or_insert_with(|| (now, HashMap::default()));
        if entries.len() >= MAX_WATCHED {
            entries.clear();
        }
        *last = now;
        self.any.store(true, Relaxed);
        entries.insert(digest, id)
    }

    pub fn take(&self, call: &Call) -> Option<JobId> {
        let digest = self.any.load(Relaxed).then(|| digest(call))??;
        let mut watched = self.watched.lock();
        let earlier = watched.as_mut().and_then(|(_, entries)| entries.remove(&digest));
        watched.take_if(|(last, entries)| entries.is_empty() || last.elapsed() > WATCH_FOR);
        self.any.store(watched.is_some(), Relaxed);
        earlier
    }
}

fn digest(call: &Call) -> Option<Digest> {
    let content = match call.effect() {
        Effect::None => return None,
        Effect::Write => call.key_text().filter(|_| call.repeat_is_harmless())?.as_bytes(),
        Effect::Idempotent => call.payload.bytes()?,
    };
    Some(call.identity(&call.view()).mix(Digest::of([call.target.as_str().as_bytes(), content])))
}
