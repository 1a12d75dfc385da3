//! `hold_repeats`: stops an app's or SDK's own repeat of a write that has no key and got no answer.
//!
//! A write is held against only the calls that arrive after it was lost, so two whose callers both
//! still wait are two calls. While nothing is held, no digest is computed. If the write is found at
//! the provider, one repeat gets its record, and the hold ends.

mod holds;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
pub use holds::Holds;
use http::{
    HeaderMap, HeaderValue, Method,
    header::{CONTENT_LENGTH, HOST},
    uri::PathAndQuery,
};
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::{runtime::Handle, task::yield_now, time::Instant};

use super::{Call, Code, Inquiry, LiveRoute, Outcome, Source, UpstreamState, report};
use crate::{classify::RequestView, guard::RepeatHold, store::HoldSlot, util::Digest};

/// A caller that leaves a body which has stalled for this long has given up on it. One that leaves
/// sooner had no use for it.
const STALL: Duration = Duration::from_secs(1);

const MAX_HELD_INQUIRIES: usize = 1000;

/// After a crash, a write is taken to have been on the wire until its deadline, or for this long.
const MAX_ON_WIRE: Duration = Duration::from_secs(600);

const HELD: &str = "An identical write just got no answer, and the provider may have acted on it, \
    so this one was not sent. Check there, and see `seawall unknown list`. To send it anyway, give \
    it an Idempotency-Key, run `seawall forget`, or set retry.risk_duplicates in the policy.";

/// Begins a hold if it is dropped with a send unanswered, however the call came to end.
pub(super) struct WatchedWrite {
    route: Arc<LiveRoute>,
    method: Method,
    target: PathAndQuery,
    headers: HeaderMap,
    body: Option<Bytes>,
    hold_for: Duration,
    is_unanswered: AtomicBool,
    inquiry: OnceLock<Inquiry>,
    deadline: Instant,
    /// Kept from a send until its failure or the caller's answer, in case the process ends.
    on_wire: Mutex<Option<HoldSlot>>,
}

/// The searches for the latest held writes, oldest first.
#[derive(Default)]
pub(super) struct HeldInquiries(Mutex<IndexMap<Digest, HeldInquiry>>);

struct HeldInquiry {
    inquiry: Inquiry,
    /// A hold is for anyone who may be the same caller, and a record only for one who surely is.
    caller: Digest,
    until: Instant,
}

/// A call that repeats an unanswered write.
pub struct HeldRepeat {
    write: Digest,
    inquiry: Option<Inquiry>,
    /// It is the first repeat of a write that an earlier process left on the wire, and stands in for
    /// that write on the list of unknown outcomes.
    pub is_stand_in: bool,
}

/// Any write that is not held is watched.
pub fn hold_or_watch(call: &mut Call) -> Option<HeldRepeat> {
    let write = WatchedWrite::of(call)?;
    let state = &call.route.state;
    if !state.repeat_holds.is_empty()
        && let Some(digest) = write.digest()
        && let Some(hold) = state.repeat_holds.repeat(digest, write.hold_for)
    {
        write.tell_peers(digest, hold);
        let mut inquiries = state.held_inquiries.0.lock();
        let held = inquiries
            .get_mut(&digest)
            .filter(|it| it.until > hold.seen && it.caller == write.caller());
        let inquiry = held.map(|held| {
            held.until = hold.until;
            held.inquiry.clone()
        });
        let is_stand_in = state.repeat_holds.take_interrupted(digest);
        if is_stand_in {
            write.set_unanswered(true);
            call.watched = Some(Arc::new(write));
        }
        return Some(HeldRepeat { write: digest, inquiry, is_stand_in });
    }
    call.watched = Some(Arc::new(write));
    None
}

/// The hold that begins when this call is dropped, if one does.
pub fn coming_hold(call: &Call) -> Option<Digest> {
    call.watched.as_ref().filter(|write| write.is_unanswered())?.digest()
}

/// Lets the repeats of a write through again, on every replica.
pub fn lift_hold(state: &UpstreamState, write: Digest) {
    state.repeat_holds.lift(write);
    state.peers.iter().for_each(|peers| peers.lifted_hold(&state.name, write));
}

impl HeldRepeat {
    /// The first write's record if it is found in time, and otherwise a refusal.
    pub async fn answer(self, call: &Call) -> Outcome {
        let state = &call.route.state;
        if let Some(inquiry) = &self.inquiry
            && let Some(record) = inquiry.answer_for_repeat(call).await
            && state.held_inquiries.0.lock().shift_remove(&self.write).is_some()
        {
            lift_hold(state, self.write);
            state.metrics.count_shielded(Source::Replay.into());
            return Outcome::settled(record);
        }
        state.metrics.count_shielded(Code::OutcomeUnknown.into());
        Outcome { unknown: true, ..report::refused(call, Code::OutcomeUnknown.because(HELD)) }
    }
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
            inquiry: OnceLock::new(),
            deadline: call.deadline(),
            on_wire: Mutex::default(),
        })
    }

    /// For a send that is about to begin.
    pub fn note_on_wire(&self) {
        let until = self.deadline.min(Instant::now() + MAX_ON_WIRE) + self.hold_for;
        *self.on_wire.lock() = self.route.state.repeat_holds.note_on_wire(|| self.digest(), until);
    }

    /// For a send that has no effect, so that a crash before the next holds nothing.
    pub fn note_no_effect(&self) {
        *self.on_wire.lock() = None;
    }

    pub fn set_unanswered(&self, is_unanswered: bool) {
        self.is_unanswered.store(is_unanswered, Relaxed);
    }

    pub fn is_unanswered(&self) -> bool {
        self.is_unanswered.load(Relaxed)
    }

    pub fn await_record(&self, inquiry: &Inquiry) {
        self.inquiry.get_or_init(|| inquiry.clone());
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
        let view = self.view();
        let (method, path) = (self.method.as_str().as_bytes(), self.target.path().as_bytes());
        let caller = view.account_or_credential().0.to_le_bytes();
        let head = [self.route.upstream.name.as_bytes(), header(HOST)?, method, path, length];
        Some(Digest::of(head.into_iter().chain(view.content_without_credential())).and(&caller))
    }

    fn view(&self) -> RequestView<'_> {
        let (route, body) = (&self.route.policy, self.body.as_deref());
        RequestView::new(route, &self.method, &self.target, &self.headers, body)
    }

    fn caller(&self) -> Digest {
        let view = self.view();
        view.credential().mix(view.doubts())
    }

    fn keep_inquiry(&mut self, digest: Digest, hold: RepeatHold) {
        let inquiry = self.inquiry.take();
        let mut inquiries = self.route.state.held_inquiries.0.lock();
        inquiries.retain(|write, held| *write != digest && held.until > hold.seen);
        let Some(inquiry) = inquiry else { return };
        if inquiries.len() == MAX_HELD_INQUIRIES {
            inquiries.shift_remove_index(0);
        }
        inquiries.insert(digest, HeldInquiry { inquiry, caller: self.caller(), until: hold.until });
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
            self.keep_inquiry(digest, hold);
            self.route.state.repeat_holds.insert(digest, hold);
            self.tell_peers(digest, hold);
        } else if let Some(slot) = self.on_wire.get_mut().take()
            && let Ok(runtime) = Handle::try_current()
        {
            // The answer has yet to be written, by this task or the one that it wakes.
            runtime.spawn(async move {
                yield_now().await;
                drop(slot);
            });
        }
    }
}
