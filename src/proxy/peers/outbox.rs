//! News that waits to be sent: the latest on each subject, in bounded memory.

use std::mem::{Discriminant, discriminant};

use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{Event, News};
use crate::util::Digest;

const MAX_WAITING: usize = 4096;
const MAX_REPLY_BYTES: usize = 4 << 20;
const MAX_BATCH: usize = 256;
const MAX_BATCH_BYTES: usize = 128 << 10;

#[derive(Default)]
pub struct Outbox {
    trays: Mutex<Trays>,
    filled: Notify,
}

#[derive(Default)]
struct Trays {
    urgent: IndexMap<(Digest, Discriminant<Event>), (News, Instant)>,
    /// Apart, so that a flood of them neither delays nor crowds out a pause.
    refusals: IndexMap<Digest, (News, Instant)>,
    reply_bytes: usize,
}

impl Outbox {
    /// With no room the news is dropped: the others then find out for themselves.
    pub fn post(&self, news: News, now: Instant) {
        let trays = &mut *self.trays.lock();
        if let Some((outdated, _)) = trays.refusals.swap_remove(&news.scope) {
            trays.reply_bytes -= outdated.reply_bytes();
        }
        if matches!(news.event, Event::Refused(_)) {
            if trays.refusals.len() < MAX_WAITING && trays.reply_bytes < MAX_REPLY_BYTES {
                trays.reply_bytes += news.reply_bytes();
                trays.refusals.insert(news.scope, (news, now));
            }
        } else if trays.urgent.len() < MAX_WAITING {
            trays.urgent.insert((news.scope, discriminant(&news.event)), (news, now));
        }
        self.filled.notify_one();
    }

    pub fn drop_refusals(&self, upstream: &str) {
        let trays = &mut *self.trays.lock();
        trays.refusals.retain(|_, (news, _)| news.upstream != upstream);
        trays.reply_bytes = trays.refusals.values().map(|(news, _)| news.reply_bytes()).sum();
    }

    /// Waits for news. Each wait in it is counted from now.
    pub async fn next(&self) -> Vec<News> {
        loop {
            let batch = self.trays.lock().take();
            if !batch.is_empty() {
                let age = |(news, posted): (News, Instant)| news.aged(posted.elapsed());
                return batch.into_iter().map(age).collect();
            }
            self.filled.notified().await;
        }
    }
}

impl Trays {
    fn take(&mut self) -> Vec<(News, Instant)> {
        let urgent = self.urgent.drain(..MAX_BATCH.min(self.urgent.len()));
        let mut batch = Vec::from_iter(urgent.map(|(_, posted)| posted));
        let bytes_before = self.reply_bytes;
        while batch.len() < MAX_BATCH
            && bytes_before - self.reply_bytes < MAX_BATCH_BYTES
            && let Some((_, posted)) = self.refusals.pop()
        {
            self.reply_bytes -= posted.0.reply_bytes();
            batch.push(posted);
        }
        batch
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::{super::Refused, *};

    fn post(outbox: &Outbox, scope: u128, event: Event) {
        let (upstream, lasts) = ("api".into(), Duration::from_secs(9));
        outbox.post(News { upstream, scope: Digest(scope), lasts, event }, Instant::now());
    }

    fn refused() -> Event {
        Event::Refused(Refused { rule: "gone".into(), count: 1, reply: None })
    }

    #[tokio::test(start_paused = true)]
    async fn a_storm_on_one_scope_is_one_item_and_a_success_withdraws_a_refusal() {
        let outbox = Outbox::default();
        (0..1000).for_each(|_| post(&outbox, 1, Event::NarrowPause));
        post(&outbox, 2, refused());
        post(&outbox, 2, Event::Succeeded);
        tokio::time::advance(Duration::from_secs(2)).await;
        let batch = outbox.next().await;
        let events = Vec::from_iter(batch.iter().map(|news| &news.event));
        assert!(matches!(events[..], [Event::NarrowPause, Event::Succeeded]));
        assert_eq!(batch[0].lasts, Duration::from_secs(7));
    }

    #[tokio::test]
    async fn a_flood_of_refusals_is_bounded_and_holds_up_no_pause() {
        let outbox = Outbox::default();
        (1..100_000).for_each(|scope| post(&outbox, scope, refused()));
        post(&outbox, 0, Event::NarrowPause);
        let all = Vec::from_iter(std::iter::from_fn(|| outbox.next().now_or_never()).flatten());
        assert!(matches!(all[0].event, Event::NarrowPause));
        assert_eq!(all.len(), MAX_WAITING + 1);
    }
}
