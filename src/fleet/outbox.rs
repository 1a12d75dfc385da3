//! Events that wait to be sent: the latest on each subject, in bounded memory.

use std::mem::{Discriminant, discriminant};

use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::event::{PeerEvent, PeerEventKind};
use crate::util::Digest;

const MAX_WAITING: usize = 4096;
const MAX_REPLY_BYTES: usize = 4 << 20;
const MAX_BATCH: usize = 256;
const MAX_BATCH_BYTES: usize = 128 << 10;

#[derive(Default)]
pub struct EventOutbox {
    pending: Mutex<PendingEvents>,
    filled: Notify,
}

#[derive(Default)]
struct PendingEvents {
    urgent: IndexMap<(Digest, Discriminant<PeerEventKind>), (PeerEvent, Instant)>,
    /// Apart, so that a flood of them neither delays nor crowds out a pause.
    refusals: IndexMap<Digest, (PeerEvent, Instant)>,
    reply_bytes: usize,
}

impl EventOutbox {
    /// With no room the event is dropped: the others then find out for themselves.
    pub fn post(&self, event: PeerEvent, now: Instant) {
        let pending = &mut *self.pending.lock();
        if let Some((outdated, _)) = pending.refusals.swap_remove(&event.scope) {
            pending.reply_bytes -= outdated.reply_bytes();
        }
        if matches!(event.kind, PeerEventKind::Refused(_)) {
            if pending.refusals.len() < MAX_WAITING && pending.reply_bytes < MAX_REPLY_BYTES {
                pending.reply_bytes += event.reply_bytes();
                pending.refusals.insert(event.scope, (event, now));
            }
        } else if pending.urgent.len() < MAX_WAITING {
            pending.urgent.insert((event.scope, discriminant(&event.kind)), (event, now));
        }
        self.filled.notify_one();
    }

    /// Drops the upstream's refusals and holds.
    pub fn forget(&self, upstream: &str) {
        let pending = &mut *self.pending.lock();
        let is_hold = |event: &PeerEvent| matches!(event.kind, PeerEventKind::RepeatsHeld { .. });
        pending.urgent.retain(|_, (event, _)| event.upstream != upstream || !is_hold(event));
        pending.refusals.retain(|_, (event, _)| event.upstream != upstream);
        pending.reply_bytes = pending.refusals.values().map(|(event, _)| event.reply_bytes()).sum();
    }

    /// Waits for events. The time that each lasts is counted from now.
    pub async fn next(&self) -> Vec<PeerEvent> {
        loop {
            let batch = self.pending.lock().take();
            if !batch.is_empty() {
                let age = |(event, posted): (PeerEvent, Instant)| event.aged(posted.elapsed());
                return batch.into_iter().map(age).collect();
            }
            self.filled.notified().await;
        }
    }
}

impl PendingEvents {
    fn take(&mut self) -> Vec<(PeerEvent, Instant)> {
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

    use super::{super::event::Refused, *};

    fn post(outbox: &EventOutbox, scope: u128, kind: PeerEventKind) {
        let (upstream, lasts) = ("api".into(), Duration::from_secs(9));
        outbox.post(PeerEvent { upstream, scope: Digest(scope), lasts, kind }, Instant::now());
    }

    fn refused() -> PeerEventKind {
        PeerEventKind::Refused(Refused { rule: "gone".into(), count: 1, reply: None })
    }

    #[tokio::test(start_paused = true)]
    async fn a_storm_on_one_scope_is_one_item_and_a_success_withdraws_a_refusal() {
        let outbox = EventOutbox::default();
        (0..1000).for_each(|_| post(&outbox, 1, PeerEventKind::NarrowPause));
        post(&outbox, 2, refused());
        post(&outbox, 2, PeerEventKind::Succeeded);
        tokio::time::advance(Duration::from_secs(2)).await;
        let batch = outbox.next().await;
        let events = Vec::from_iter(batch.iter().map(|event| &event.kind));
        assert!(matches!(events[..], [PeerEventKind::NarrowPause, PeerEventKind::Succeeded]));
        assert_eq!(batch[0].lasts, Duration::from_secs(7));
    }

    #[tokio::test]
    async fn a_flood_of_refusals_is_bounded_and_holds_up_no_pause() {
        let outbox = EventOutbox::default();
        (1..100_000).for_each(|scope| post(&outbox, scope, refused()));
        post(&outbox, 0, PeerEventKind::NarrowPause);
        let all = Vec::from_iter(std::iter::from_fn(|| outbox.next().now_or_never()).flatten());
        assert!(matches!(all[0].kind, PeerEventKind::NarrowPause));
        assert_eq!(all.len(), MAX_WAITING + 1);
    }
}
