//! What the inquiries at one upstream share.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};

use crate::{
    guard::{ContentWrite, TwinReport, Twins},
    proxy::UpstreamState,
};

/// Past this, a lost write is left for a person at once.
const MAX_INQUIRIES: usize = 1000;
const TURNS_AT_ONCE: usize = 8;
const PEER_PATIENCE: Duration = Duration::from_secs(1);

pub struct Settling {
    pub twins: Mutex<Twins>,
    pub(super) inquiries: Arc<Semaphore>,
    pub(super) turns: Arc<Semaphore>,
    /// By the write that was asked about, each replica's answer so far.
    polls: Mutex<HashMap<u64, watch::Sender<Vec<Vec<TwinReport>>>>>,
}

impl Default for Settling {
    fn default() -> Self {
        Self {
            twins: Mutex::default(),
            inquiries: Semaphore::new(MAX_INQUIRIES).into(),
            turns: Semaphore::new(TURNS_AT_ONCE).into(),
            polls: Mutex::default(),
        }
    }
}

impl Settling {
    pub fn hear_of_twins(&self, write: u64, twins: Vec<TwinReport>) {
        if let Some(poll) = self.polls.lock().get(&write) {
            poll.send_modify(|answers| answers.push(twins));
        }
    }
}

/// `None` unless every other replica answers.
pub(super) async fn twins_at_peers(
    state: &UpstreamState,
    write: &ContentWrite,
) -> Option<Vec<TwinReport>> {
    let Some(peers) = &state.peers else { return Some(Vec::new()) };
    let (poll, mut answers) = watch::channel(Vec::new());
    state.settling.polls.lock().insert(write.number, poll);
    let asked = peers.ask_for_twins(&state.name, write);
    let all = timeout(PEER_PATIENCE, answers.wait_for(|answers| answers.len() >= asked)).await;
    let twins = all.ok().and_then(Result::ok).map(|answers| answers.concat());
    state.settling.polls.lock().remove(&write.number);
    twins
}
