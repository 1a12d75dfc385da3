//! Sends a keyed write at most once: the key is claimed on disk before the send, and settled after.

mod key;
mod settling;

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::FutureExt;
pub use key::write_key;
pub(super) use key::{DISTINCTIVE_KEY, applies, hash_of_fields};
use parking_lot::Mutex;
pub(super) use settling::KeyInquiries;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    Durable,
    capture::{self, Capture},
    queue,
};
use crate::{
    policy::Class,
    proxy::{Call, Code, Outcome, ProxyError, Source, pipeline, report},
    resend,
    store::{self, Claimed, Error, FencingToken, Kept, Key, KeyId, KeyOutcome, Reach, Store},
};

/// How often a repeat asks about a key that another replica holds.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A stored answer of up to this size is read without waiting for room.
const SMALL_ANSWER: u32 = 64 << 10;

const NO_ROOM_FOR_ANSWER: &str = "The provider has already carried out this call, and seawall has \
    no memory for its stored answer just now. Repeat it under the same key.";
const STILL_UNDER_WAY: &str =
    "The first call under this key is still under way. Repeat it later for its result.";
const NO_TIME_LEFT: &str = "This call spent its time waiting for its key, so it was not sent. \
    Repeat it under the same key.";
const MAY_HAVE_HAPPENED: &str = "The provider may or may not have acted on an earlier copy of \
    this call, so it was not sent again. Check there; if it did not, use a new key.";
const OTHER_REQUEST: &str = "This call matches an earlier one by key, but its request differs. \
    It was not sent. Use a new key for a new call.";
const OTHER_CALLER: &str = "An earlier call had this key and request but another credential or \
    other headers, so this one was neither sent nor given that answer. Use a new key for a new call.";
const ADVICE: &str = "In the policy, list a header that tells callers apart under `identity`, and \
    one that does not under `neutral_headers`.";
/// Of the headers in doubt, the most that an error names.
const MAX_NAMED: usize = 8;

/// This process's claims, so that repeats can sleep until one is settled.
#[derive(Default)]
pub struct OpenClaims(Mutex<HashMap<KeyId, CancellationToken>>);

struct Claim<'d> {
    durable: &'d Arc<Durable>,
    store: &'d Store,
    key: Key,
    token: FencingToken,
}

impl Durable {
    pub(super) async fn send_once(self: &Arc<Self>, call: &Arc<Call>, key: Key) -> Outcome {
        let owned = (Arc::clone(self), Arc::clone(call));
        self.detached(move |reply| async move {
            let (durable, call) = &owned;
            let store = durable.store.once_opened().await;
            let claim = Claim { durable, store, key, token: FencingToken::random() };
            let offer = |max_result| store.claim(&key, claim.token, max_result, durable.now());
            match durable.acquire(call, &key, offer).await {
                Ok(None) => claim.send(call, reply).await,
                Ok(Some(earlier)) => drop(reply.send(earlier)),
                Err(error) => {
                    let may_be_ours = matches!(error, Error::Unsure(_));
                    drop(reply.send(report::refused(call, error.into())));
                    if may_be_ours {
                        claim.settle(KeyOutcome::DidNotHappen, || {}).await;
                    }
                }
            }
        })
        .await
    }

    /// Offers a call until its key is ours, and then gives `None`, or an earlier call answers for it.
    /// `offer` is told how large a stored answer there is room for.
    pub(super) async fn acquire<F: Future<Output = Result<Claimed, Error>>>(
        self: &Arc<Self>,
        call: &Call,
        key: &Key,
        offer: impl Fn(u32) -> F,
    ) -> Result<Option<Outcome>, Error> {
        let store = self.store.get().await?;
        let refused =
            |error: ProxyError, unknown| Outcome { unknown, ..report::refused(call, error) };
        let (mut max_result, mut room) = (SMALL_ANSWER, None);
        let outcome = loop {
            break match offer(max_result).await? {
                Claimed::Ours => return Ok(None),
                Claimed::Withheld(size) => {
                    let room =
                        room.insert(self.answer_room.begin(&call.route.upstream.name, false));
                    let made = timeout_at(call.deadline(), room.make_room(size as usize));
                    if let Some(Ok(())) = Box::pin(call.wait_for(made)).await {
                        max_result = size;
                        continue;
                    }
                    refused(Code::Overloaded.because(NO_ROOM_FOR_ANSWER), false)
                }
                Claimed::Kept(Kept::Answer(mut answer)) => {
                    if let Some(room) = room {
                        answer.body = room.adopt(answer.body);
                    }
                    capture::replay(call, answer)
                }
                Claimed::Kept(Kept::Queued(id)) => queue::replay(call, store.job(id, false).await?),
                Claimed::Pending if self.claims.await_settlement(call, key.id).await => continue,
                Claimed::Pending => refused(Code::UpstreamTimeout.because(STILL_UNDER_WAY), true),
                Claimed::Unknown | Claimed::InDoubt { is_unknown: true }
                    if key.reach == Reach::None
                        && resend::may_follow_unknown_key(call.effect()) =>
                {
                    store.forget_key(key).await?;
                    continue;
                }
                // A call for the queue is to be answered at once, and with a receipt.
                Claimed::Unknown
                    if !queue::is_asked(call)
                        && let Some(found) = self.key_inquiries.answer(call, key.id).await =>
                {
                    found
                }
                Claimed::Unknown => {
                    // If this fails, the next repeat tries again.
                    let _ = self.list_if_orphaned(store, call, key).await;
                    refused(Code::OutcomeUnknown.because(MAY_HAVE_HAPPENED), true)
                }
                Claimed::InDoubt { is_unknown } => refused(in_doubt(call, is_unknown), is_unknown),
                Claimed::Conflict => refused(conflict(call), false),
            };
        };
        call.route.state.metrics.count_shielded(Source::Replay.into());
        Ok(Some(outcome))
    }
}

fn in_doubt(call: &Call, is_unknown: bool) -> ProxyError {
    let code = if is_unknown { Code::OutcomeUnknown } else { Code::IdempotencyConflict };
    code.because(format!("{OTHER_CALLER} {}", advice(call).as_deref().unwrap_or(ADVICE)))
}

/// The earlier request may have been that of another caller, whom `identity` does not tell apart.
fn conflict(call: &Call) -> ProxyError {
    let advised = advice(call).map(|advice| format!("{OTHER_REQUEST} {advice}"));
    Code::IdempotencyConflict.because(advised.unwrap_or_else(|| OTHER_REQUEST.into()))
}

/// `None` if none of the call's headers is in doubt.
fn advice(call: &Call) -> Option<String> {
    let names = call.view().doubtful_headers();
    let names = Vec::from_iter(names.iter().take(MAX_NAMED).map(|name| name.as_str()));
    (!names.is_empty()).then(|| format!("{ADVICE} In doubt here: {}.", names.join(", ")))
}

impl Claim<'_> {
    async fn send(&self, call: &Arc<Call>, reply: oneshot::Sender<Outcome>) {
        let (claims, settled) = (&self.durable.claims.0, CancellationToken::new());
        claims.lock().insert(self.key.id, settled.clone());

        let sending = AssertUnwindSafe(self.send_and_settle(call, reply));
        if sending.catch_unwind().await.is_err() {
            self.durable.list_broken_off(call, Some(self.key), Code::InternalError.into());
            self.settle(KeyOutcome::Unknown, || {}).await;
        }

        // A repeat may already have claimed a key that was freed, and put its own token here.
        settled.cancel();
        let mut claims = claims.lock();
        if claims.get(&self.key.id).is_some_and(CancellationToken::is_cancelled) {
            claims.remove(&self.key.id);
        }
    }

    async fn send_and_settle(&self, call: &Arc<Call>, reply: oneshot::Sender<Outcome>) {
        let mut outcome = match Instant::now() <= call.last_start() {
            true => pipeline::run(&self.durable.proxy, call).await,
            false => report::refused(call, Code::Overloaded.because(NO_TIME_LEFT)),
        };
        if !call.is_round() {
            outcome = self.durable.record_end(call, Some(self.key), outcome).await;
            if reply.is_closed() {
                report::outlived(call, &outcome);
            }
        }
        let happened = outcome.class == Class::Success && !outcome.is_sent_elsewhere();
        let room = &self.durable.answer_room;
        match &mut outcome.result {
            Ok(response) if happened => match capture::take(response, room, call) {
                Capture::Whole(answer) => {
                    self.settle(KeyOutcome::Happened(answer), || drop(reply.send(outcome))).await;
                }
                Capture::Arriving(relay) => {
                    drop(reply.send(outcome));
                    let (answer, ending) = relay.run().await;
                    self.settle(KeyOutcome::Happened(answer), || ending.pass_on()).await;
                }
            },
            _ if let Some(inquiry) = call.inquiry().filter(|_| outcome.unknown) => {
                self.settle_by_inquiry(inquiry, || drop(reply.send(outcome))).await;
            }
            _ => {
                self.settle(KeyOutcome::of_failure(outcome.unknown), || drop(reply.send(outcome)))
                    .await
            }
        }
    }

    /// The caller hears after the store has, but is not kept from a result by a failing store.
    async fn settle(&self, outcome: KeyOutcome, tell_caller: impl FnOnce()) {
        let settle = || self.store.settle(&self.key, self.token, &outcome, self.durable.now());
        let first_try = settle().await;
        tell_caller();
        if first_try.is_err() {
            store::retry_until_ok(settle).await;
        }
    }
}

impl OpenClaims {
    /// False if the call's time ran out first, or its caller left.
    async fn await_settlement(&self, call: &Call, key: KeyId) -> bool {
        let claim = self.0.lock().get(&key).cloned();
        let settled = async {
            match claim {
                Some(claim) => claim.cancelled().await,
                None => sleep(POLL_INTERVAL).await,
            }
        };
        matches!(call.wait_for(timeout_at(call.deadline(), settled)).await, Some(Ok(())))
    }
}
