//! Sends and receives events, in sealed batches over one channel.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep};

use super::{Fleet, event::PeerEvent};
use crate::store::{Error, redis::Heard};

const CHANNEL: &str = "news";
/// Between batches, in a small fleet. Every replica hears each one, so a large fleet waits longer.
const GAP: Duration = Duration::from_millis(10);
const GAP_PER_REPLICA: Duration = Duration::from_millis(1);
const MAX_GAP: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum PubSubItem {
    #[serde(rename = "news")]
    Event(PeerEvent),
    /// The remembered refusals and held repeats of this upstream.
    Forget(String),
    /// The kill switches in Redis have changed.
    Switched,
    Replicas(u32),
}

#[derive(Serialize, Deserialize)]
struct PubSubBatch<T> {
    from: u64,
    items: Vec<T>,
}

impl Fleet {
    /// Has the others forget an upstream's refusals. False if they could not be told.
    pub async fn forget(&self, upstream: &str) -> bool {
        self.state.outbox.forget(upstream);
        self.publish(vec![PubSubItem::Forget(upstream.into())]).await
    }

    pub(super) async fn publish_events(self: Arc<Self>) {
        loop {
            let event = self.state.outbox.next().await;
            self.publish(event.into_iter().map(PubSubItem::Event).collect()).await;
            sleep((GAP_PER_REPLICA * self.replicas()).clamp(GAP, MAX_GAP)).await;
        }
    }

    pub(super) async fn publish(&self, items: Vec<PubSubItem>) -> bool {
        // First, so that a replica which subscribes meanwhile has it one way or the other.
        self.log_holds(&items).await;
        let batch = PubSubBatch { from: self.id, items };
        let write = |text: &mut _| serde_json::to_writer(text, &batch).map_err(|_| Error::Damaged);
        let Ok(sealed) = self.key.seal(CHANNEL.as_bytes(), write) else { return false };
        let mut command = redis::cmd("PUBLISH");
        command.arg(self.link.key(CHANNEL)).arg(&sealed[..]);
        self.track_health(self.link.query::<u64>(&command).await).is_some()
    }

    pub(super) async fn listen(self: Arc<Self>) {
        let mut inbox = self.link.subscribe(self.link.key(CHANNEL));
        let mut has_missed_events = false;
        while let Some(heard) = inbox.recv().await {
            match heard {
                Heard::Message(sealed) => _ = self.hear(sealed).await,
                Heard::Subscribed => {
                    self.heartbeat.beat_now();
                    // Any of them may have been cleared meanwhile.
                    if std::mem::replace(&mut has_missed_events, true) {
                        self.forget_here(None).await;
                    }
                    self.catch_up_on_holds().await;
                }
            }
        }
    }

    /// Passes over what is sealed under another key, and items that only a later release knows.
    async fn hear(&self, sealed: Bytes) -> Option<()> {
        let text = self.key.open(CHANNEL.as_bytes(), sealed).ok()?;
        let batch: PubSubBatch<&RawValue> = serde_json::from_slice(&text).ok()?;
        if batch.from == self.id {
            return None;
        }
        for item in batch.items {
            match serde_json::from_str(item.get()) {
                Ok(PubSubItem::Event(event)) => {
                    event.apply(&self.proxy, &self.state, Instant::now())
                }
                Ok(PubSubItem::Forget(upstream)) => self.forget_here(Some(upstream)).await,
                Ok(PubSubItem::Switched) => self.heartbeat.beat_now(),
                // Newcomers' counts may cross. A fall shows at the next heartbeat.
                Ok(PubSubItem::Replicas(count)) => {
                    self.state.set_replicas(count.max(self.replicas()))
                }
                Err(_) => {}
            }
        }
        Some(())
    }

    /// With no name, for every upstream.
    async fn forget_here(&self, upstream: Option<String>) {
        upstream.iter().for_each(|upstream| self.state.outbox.forget(upstream));
        let proxy = Arc::clone(&self.proxy);
        let forget = move || match upstream {
            Some(upstream) => {
                proxy.negative_cache.forget(&upstream, Instant::now());
                if let Some(upstream) = proxy.snapshot().upstream(&upstream) {
                    upstream.state.repeat_holds.clear();
                }
            }
            None => proxy.negative_cache.clear(),
        };
        // It looks at every entry.
        let _ = tokio::task::spawn_blocking(forget).await;
    }
}
