//! Sends a keyed write at most once: the key is claimed on disk before the send, and settled after.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{copy, detached, later, letter};
use crate::{
    policy::{Class, Effect},
    proxy::{Call, Code, Outcome, Proxy, ProxyError, Source, pipeline, report},
    store::{self, Claimed, Error, FencingToken, Kept, Key, KeyId, Store, Time},
};

/// How often a repeat asks about a key that another replica holds.
const ASK_EVERY: Duration = Duration::from_millis(50);

/// This process's claims, so that repeats can sleep until one is settled.
#[derive(Default)]
pub struct Flights(Mutex<HashMap<KeyId, CancellationToken>>);

pub async fn send(proxy: &Arc<Proxy>, call: &Arc<Call>, key: Key, keep_failure: bool) -> Outcome {
    let owned = (Arc::clone(proxy), Arc::clone(call));
    detached(proxy, move |reply| async move {
        let (proxy, call) = &owned;
        let store = proxy.queue.store().once_opened().await;
        let claim = Claim { proxy, store, key, ticket: FencingToken::random() };
        match acquire(proxy, call, &key, || store.claim(&key, claim.ticket, Time::now())).await {
            Ok(None) => claim.send(call, keep_failure, reply).await,
            Ok(Some(earlier)) => drop(reply.send(earlier)),
            Err(error) => {
                let may_be_ours = matches!(error, Error::Unsure(_));
                drop(reply.send(report::refused(call, error.into())));
                if may_be_ours {
                    claim.settle(store::KeyOutcome::DidNotHappen, || {}).await;
                }
            }
        }
    })
    .await
}

/// Offers a call until its key is ours, and then gives `None`, or an earlier call answers for it.
pub async fn acquire<F: Future<Output = Result<Claimed, Error>>>(
    proxy: &Proxy,
    call: &Call,
    key: &Key,
    offer: impl Fn() -> F,
) -> Result<Option<Outcome>, Error> {
    let store = proxy.queue.store().get().await?;
    let refused =
        |refusal: ProxyError, unknown| Outcome { unknown, ..report::refused(call, refusal) };
    let outcome = loop {
        break match offer().await? {
            Claimed::Ours => return Ok(None),
            Claimed::Kept(Kept::Answer(answer)) => copy::replay(call, answer),
            Claimed::Kept(Kept::Queued(id)) => later::replay(call, store.job(id, false).await?),
            Claimed::Pending if proxy.flights.await_settlement(call, key.id).await => continue,
            Claimed::Pending => refused(Code::UpstreamTimeout.because(STILL_UNDER_WAY), true),
            Claimed::Unknown if call.effect() == Effect::Idempotent => {
                store.forget_key(key.id).await?;
                continue;
            }
            Claimed::Unknown => refused(Code::OutcomeUnknown.because(MAY_HAVE_HAPPENED), true),
            Claimed::Conflict => refused(Code::IdempotencyConflict.because(OTHER_REQUEST), false),
        };
    };
    call.route.state.metrics.count_shielded(Source::Replay.into());
    Ok(Some(outcome))
}

const STILL_UNDER_WAY: &str =
    "The first call under this key is still under way. Repeat it later for its result.";
const NO_TIME_LEFT: &str = "This call spent its time waiting for its key, so it was not sent. \
    Repeat it under the same key.";
const MAY_HAVE_HAPPENED: &str = "The provider may or may not have acted on an earlier copy of \
    this call, so it was not sent again. Check there; if it did not, use a new key.";
const OTHER_REQUEST: &str = "This call matches an earlier one by key, but its request or \
    credential differs. It was not sent. Use a new key for a new call.";

struct Claim<'p> {
    proxy: &'p Arc<Proxy>,
    store: &'p Store,
    key: Key,
    ticket: FencingToken,
}

impl Claim<'_> {
    async fn send(&self, call: &Arc<Call>, keep_failure: bool, reply: oneshot::Sender<Outcome>) {
        let settled = CancellationToken::new();
        self.proxy.flights.0.lock().insert(self.key.id, settled.clone());

        let mut outcome = match Instant::now() <= call.last_start() {
            true => pipeline::run(self.proxy, call).await,
            false => report::refused(call, Code::Overloaded.because(NO_TIME_LEFT)),
        };
        if keep_failure {
            outcome = letter::record_failure(self.proxy, call, Some(self.key), outcome).await;
        }
        let happened = outcome.class == Class::Success && !outcome.is_sent_elsewhere();
        match &mut outcome.result {
            Ok(response) if happened => match copy::take(response) {
                copy::Taken::Whole(answer) => {
                    self.settle(store::KeyOutcome::Happened(answer), || drop(reply.send(outcome)))
                        .await;
                }
                copy::Taken::Arriving(relay) => {
                    drop(reply.send(outcome));
                    let (answer, ending) = relay.run().await;
                    self.settle(store::KeyOutcome::Happened(answer), || ending.pass_on()).await;
                }
            },
            _ => {
                let known = store::KeyOutcome::DidNotHappen;
                let fate = if outcome.unknown { store::KeyOutcome::Unknown } else { known };
                self.settle(fate, || drop(reply.send(outcome))).await;
            }
        }

        // A repeat may already have claimed a key that was freed, and put its own flight here.
        settled.cancel();
        let mut flights = self.proxy.flights.0.lock();
        if flights.get(&self.key.id).is_some_and(CancellationToken::is_cancelled) {
            flights.remove(&self.key.id);
        }
    }

    /// The caller hears after the store has, but is not kept from a result by a failing store.
    async fn settle(&self, fate: store::KeyOutcome, tell_caller: impl FnOnce()) {
        let settle = || self.store.settle(&self.key, self.ticket, &fate, Time::now());
        let first_try = settle().await;
        tell_caller();
        if first_try.is_err() {
            store::retry_until_ok(settle).await;
        }
    }
}

impl Flights {
    /// False if the call's time ran out first, or its caller left.
    async fn await_settlement(&self, call: &Call, key: KeyId) -> bool {
        let flight = self.0.lock().get(&key).cloned();
        let settled = async {
            match flight {
                Some(flight) => flight.cancelled().await,
                None => sleep(ASK_EVERY).await,
            }
        };
        matches!(call.wait_for(timeout_at(call.deadline(), settled)).await, Some(Ok(())))
    }
}
