//! `hold_repeats`: stops an app's or SDK's own repeat of a write that has no key and got no answer.
//!
//! A write is held against only the calls that arrive after it was lost, so two whose callers both
//! still wait are two calls. While nothing is held, no digest is computed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method,
    header::{CONTENT_LENGTH, HOST},
    uri::PathAndQuery,
};
use tokio::time::Instant;

use super::{Call, Code, LiveRoute, Outcome, UpstreamState, report};
use crate::{classify::RequestView, guard::RepeatHold, util::Digest};

/// A caller that leaves a body which has stalled for this long has given up on it. One that leaves
/// sooner had no use for it.
const STALL: Duration = Duration::from_secs(1);

const HELD: &str = "An identical write just got no answer, and the provider may have acted on it, \
    so this one was not sent. Check there: `seawall unknown list` has the first. To send it anyway, \
    give it an Idempotency-Key, or set retry.risk_duplicates in the policy.";

/// Begins a hold if it is dropped with a send unanswered, however the call came to end.
pub(super) struct WatchedWrite {
    route: Arc<LiveRoute>,
    method: Method,
    target: PathAndQuery,
    headers: HeaderMap,
    body: Option<Bytes>,
    hold_for: Duration,
    is_unanswered: AtomicBool,
}

/// Gives the refusal of a call that repeats an unanswered write. Any other write is watched.
pub fn refuse_or_watch(call: &mut Call) -> Option<Outcome> {
    let write = WatchedWrite::of(call)?;
    let (holds, now) = (&call.route.state.repeat_holds, Instant::now());
    if !holds.is_empty()
        && let Some(digest) = write.digest()
        && let Some(hold) = holds.repeat(digest, write.hold_for, now)
    {
        write.tell_peers(digest, hold);
        call.route.state.metrics.count_shielded(Code::OutcomeUnknown.into());
        let refusal = report::refused(call, Code::OutcomeUnknown.because(HELD));
        return Some(Outcome { unknown: true, ..refusal });
    }
    call.watched = Some(Arc::new(write));
    None
}

/// The hold that begins when this call is dropped, if one does.
pub fn coming_hold(call: &Call) -> Option<Digest> {
    call.watched.as_ref().filter(|write| write.is_unanswered.load(Relaxed))?.digest()
}

/// Lets the repeats of a write through again, on every replica.
pub fn lift_hold(state: &UpstreamState, write: Digest) {
    state.repeat_holds.lift(write, Instant::now());
    state.peers.iter().for_each(|peers| peers.lifted_hold(&state.name, write));
}

impl WatchedWrite {
    fn of(call: &Call) -> Option<Self> {
        let route = &call.route.policy;
        let hold_for = route.hold_repeats.filter(|_| !route.retry.risk_duplicates)?;
        let has_key =
            route.idempotency.as_ref().is_some_and(|keys| call.headers.contains_key(&keys.header));
        (!has_key && !call.is_upgrade() && !call.repeat_is_harmless()).then(|| Self {
            route: Arc::clone(&call.route),
            method: call.method.clone(),
            target: call.target.clone(),
            headers: call.headers.clone(),
            body: call.payload.bytes().cloned(),
            hold_for,
            is_unanswered: AtomicBool::new(false),
        })
    }

    pub fn set_unanswered(&self, is_unanswered: bool) {
        self.is_unanswered.store(is_unanswered, Relaxed);
    }

    /// For a success whose body was passed on as it came.
    pub fn body_ended(&self, was_cut: bool, stalled_since: Option<Instant>) {
        self.set_unanswered(was_cut || stalled_since.is_some_and(|at| at.elapsed() >= STALL));
    }

    /// Doubtful headers are left out: a refusal shows nothing of another caller's, and a cookie must
    /// not let a repeat through. A body that was too large to keep is known only by its length.
    fn digest(&self) -> Option<Digest> {
        let header = |name| self.headers.get(name).map(HeaderValue::as_bytes);
        let length = if self.body.is_some() { &[][..] } else { header(CONTENT_LENGTH)? };
        let (route, body) = (&self.route.policy, self.body.as_deref());
        let view = RequestView::new(route, &self.method, &self.target, &self.headers, body);
        let (method, path) = (self.method.as_str().as_bytes(), self.target.path().as_bytes());
        let caller = view.account_or_credential().0.to_le_bytes();
        let head = [self.route.upstream.name.as_bytes(), header(HOST)?, method, path, length];
        Some(Digest::of(head.into_iter().chain(view.content_without_credential())).and(&caller))
    }

    fn tell_peers(&self, digest: Digest, hold: RepeatHold) {
        let state = &self.route.state;
        if let Some(peers) = &state.peers {
            peers.held_repeats(&state.name, digest, hold.until - hold.seen, hold.repeats);
        }
    }
}

impl Drop for WatchedWrite {
    fn drop(&mut self) {
        if *self.is_unanswered.get_mut()
            && let Some(digest) = self.digest()
        {
            let now = Instant::now();
            let hold = RepeatHold { until: now + self.hold_for, repeats: 0, seen: now };
            self.route.state.repeat_holds.insert(digest, hold);
            self.tell_peers(digest, hold);
        }
    }
}
