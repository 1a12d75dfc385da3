//! The looks for one lost write, on a task of their own, with exponential backoff.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout_at},
};

use super::{look::Miss, search::Search};
use crate::{
    guard::ContentWrite,
    policy::Canned,
    proxy::{Call, UpstreamState},
    telemetry::Rescue,
};

/// Before the first look, and the least between two.
const FIRST_DELAY: Duration = Duration::from_millis(400);
/// The looks that waiting callers can add to those of the schedule.
const MAX_EXTRA_LOOKS: u32 = 6;
/// A look keeps its turn for this long at least, which bounds an upstream's to 50 a second.
const MIN_TURN: Duration = Duration::from_millis(160);
/// One that stands in line or hangs must not keep those of other accounts waiting.
const MAX_TURN: Duration = Duration::from_secs(1);
/// A caller's wait ends with a look that begins this much earlier.
const LAST_LOOK: Duration = Duration::from_secs(1);
/// Of a caller's time, what is left for the answer to reach it.
const ANSWER_MARGIN: Duration = Duration::from_millis(100);

/// A handle on the search for one write, which goes on whether or not anyone holds one.
#[derive(Clone)]
pub struct Inquiry(Arc<Shared>);

struct Shared {
    /// Closes when the search ends.
    record: watch::Receiver<Option<Canned>>,
    hurry: Arc<Notify>,
    wait: Duration,
    content: Option<(Arc<UpstreamState>, ContentWrite)>,
}

impl Inquiry {
    /// `None` if the upstream has as many as it may.
    pub(super) fn begin(search: Search) -> Option<Self> {
        let state = Arc::clone(&search.call.route.state);
        let Ok(place) = Arc::clone(&state.settling.inquiries).try_acquire_owned() else {
            log(&search.call, "too_many", 0);
            return None;
        };
        let ((found, record), hurry) = (watch::channel(None), Arc::new(Notify::new()));
        let own = search.content.filter(|_| search.alone_until.is_none());
        let (wait, content) = (search.policy.wait, own.map(|own| (state, own)));
        let inquiry = Self(Shared { record, hurry: Arc::clone(&hurry), wait, content }.into());
        Handle::try_current().ok()?.spawn(async move {
            let (ending, looks) = keep_looking(&search, &hurry).await;
            log(&search.call, ending.as_ref().map_or_else(|why| *why, |_| "found"), looks);
            if ending.is_ok() {
                search.call.route.state.savings.count_rescued(Rescue::Settling);
            }
            found.send_replace(ending.ok());
            drop(place);
        });
        Some(inquiry)
    }

    /// The record, or `None` once seawall has given up.
    pub async fn ended(&self) -> Option<Canned> {
        self.0.record.clone().wait_for(Option::is_some).await.ok()?.clone()
    }

    /// For a repeat of the write, which is reason to look again at once.
    pub async fn answer_for_repeat(&self, call: &Call) -> Option<Canned> {
        self.0.hurry.notify_one();
        self.answer_for(call).await
    }

    /// Waits for as long as `call` can afford to.
    pub(super) async fn answer_for(&self, call: &Call) -> Option<Canned> {
        let now = Instant::now();
        let patience = call.patience().and_then(|it| call.began.checked_add(it));
        let left = patience.unwrap_or(call.deadline()).min(call.deadline()) - now;
        let wait = left.saturating_sub(ANSWER_MARGIN).min(self.0.wait);
        let waiting = async {
            if let Ok(ended) = timeout_at(now + wait - LAST_LOOK.min(wait / 2), self.ended()).await
            {
                return ended;
            }
            self.0.hurry.notify_one();
            timeout_at(now + wait, self.ended()).await.ok()?
        };
        call.wait_for(waiting).await?
    }

    /// Whether this process sent the write, and no other that could be taken for it.
    pub fn is_alone(&self) -> bool {
        let is_alone =
            |(state, own): &(Arc<UpstreamState>, _)| !state.settling.twins.lock().has_twin(own);
        self.0.content.as_ref().is_some_and(is_alone)
    }
}

/// Gives the record or why there is none, and the number of looks.
async fn keep_looking(search: &Search, hurry: &Notify) -> (Result<Canned, &'static str>, u32) {
    let (end, state) = (search.lost_at + search.policy.within, &search.call.route.state);
    let (mut delay, mut looks, mut extra_looks) = (FIRST_DELAY, 0, 0);
    let (mut due, mut earliest) = (Instant::now() + delay, Instant::now() + delay);
    loop {
        sleep_until(earliest.min(end)).await;
        let is_extra = tokio::select! {
            biased;
            () = sleep_until(due.min(end)) => false,
            () = hurry.notified(), if extra_looks < MAX_EXTRA_LOOKS => true,
        };
        let turn = Arc::clone(&state.settling.turns).acquire_owned().await;
        let began = Instant::now();
        looks += 1;
        let mut look = pin!(search.run());
        let in_turn = timeout_at(began + MAX_TURN, &mut look).await;
        tokio::spawn(async move {
            sleep_until(began + MIN_TURN).await;
            drop(turn);
        });
        let result = if let Ok(result) = in_turn { result } else { look.await };
        let asked_wait = match result {
            Ok(record) => return (Ok(record), looks),
            Err(Miss::Hopeless(why)) => return (Err(why), looks),
            Err(Miss::NotYet(wait)) => wait.unwrap_or_default(),
        };
        let now = Instant::now();
        if now >= end || asked_wait > end - now {
            return (Err("not_found"), looks);
        }
        earliest = (began + FIRST_DELAY).max(now + asked_wait);
        if is_extra {
            extra_looks += 1;
        } else {
            delay *= 2;
            due = began + delay;
        }
    }
}

fn log(call: &Call, result: &str, looks: u32) {
    tracing::info!(
        message = if result == "found" { "write settled" } else { "write not settled" },
        upstream = &*call.route.upstream.name,
        route = &*call.route.policy.name,
        correlation_id = call.id.to_str().ok(),
        result,
        looks,
    );
}
