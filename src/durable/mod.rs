//! Calls that involve the store: keyed and deduplicated writes, queued calls, and calls whose
//! failure is recorded. Each is sent through the proxy's pipeline like any other.
//!
//! ```text
//! key → ┬ Prefer: respond-async → store the job with its key → 202
//!       └ claim → pipeline → settle → answer
//! ```

mod answer_room;
mod capture;
pub mod dead_letter;
mod idempotency;
pub mod queue;
pub mod story;
pub mod unknown;

use std::sync::Arc;

use bytes::Bytes;
pub use idempotency::write_key;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::{
    proxy::{Call, Code, Outcome, Proxy, ProxyError, Stop, pipeline, report},
    store::{self, LazyStore, Time},
};

pub struct Durable {
    pub proxy: Arc<Proxy>,
    pub store: LazyStore,
    pub queue: queue::Queue,
    answer_room: Arc<answer_room::AnswerRoom>,
    claims: idempotency::OpenClaims,
    key_inquiries: idempotency::KeyInquiries,
    unknown: unknown::UnknownList,
    catalog: story::Catalog,
    clock: fn() -> Time,
}

impl Durable {
    pub fn new(proxy: Arc<Proxy>, store: LazyStore, clock: fn() -> Time) -> Arc<Self> {
        let (queue, (claims, key_inquiries, unknown, catalog)) =
            (queue::Queue::new(clock()), Default::default());
        let answer_room = answer_room::AnswerRoom::new(&proxy.snapshot().policy.limits);
        Arc::new(Self {
            proxy,
            store,
            queue,
            answer_room,
            claims,
            key_inquiries,
            unknown,
            catalog,
            clock,
        })
    }

    /// False for a call that has no need of the store, and goes straight to the pipeline.
    pub fn concerns(call: &Call) -> bool {
        !call.is_upgrade()
            && (idempotency::applies(call)
                || queue::is_asked(call)
                || call.route.policy.dead_letter)
    }

    /// Readies a call to outlive its caller.
    pub fn share(mut call: Call) -> Arc<Call> {
        call.abandoned = Some(CancellationToken::new());
        Arc::new(call)
    }

    /// Dropping the future abandons the call: a send in flight finishes, and no other starts.
    pub async fn run(self: &Arc<Self>, call: &Arc<Call>) -> Outcome {
        let _caller_waits = call.abandoned.clone().map(CancellationToken::drop_guard);
        let key = match self.key_of(call).await {
            Ok(key) => key,
            Err(error) => return report::refused(call, error),
        };
        match key {
            _ if queue::is_asked(call) => self.enqueue(call, key).await,
            Some(key) => self.send_once(call, key).await,
            None => {
                let watch = self.watch(call);
                let outcome = pipeline::run(&self.proxy, call).await;
                watch.disarm();
                self.record_end(call, None, outcome).await
            }
        }
    }

    fn now(&self) -> Time {
        (self.clock)()
    }

    /// Runs work that must end whether or not anyone waits for its outcome. Shutdown does wait.
    async fn detached<F>(&self, work: impl FnOnce(oneshot::Sender<Outcome>) -> F) -> Outcome
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (reply, outcome) = oneshot::channel();
        let (open, work) = (self.proxy.workload.begin(), work(reply));
        tokio::spawn(async move {
            work.await;
            drop(open);
        });
        outcome.await.unwrap_or_else(|_| {
            let lost = Code::InternalError.because("seawall lost track of the call.");
            Outcome { unknown: true, ..lost.into() }
        })
    }
}

fn whole_body(call: &Call) -> Result<&Bytes, ProxyError> {
    call.payload.bytes().ok_or_else(|| match call.payload.why_streamed() {
        Some(Stop::BodyTooLarge) => Code::PayloadTooLarge
            .because("A keyed or queued call must fit in limits.replay. This one was not sent."),
        _ => Code::Overloaded
            .because("seawall has no room to hold this call, so it was not sent. Try again later."),
    })
}

impl From<store::Error> for ProxyError {
    fn from(_: store::Error) -> Self {
        let message = "seawall's store is full or failing, so the call was not sent. \
                       Try again later; seawall's log has the cause.";
        Code::StoreUnavailable.because(message)
    }
}
