//! The heartbeat, which counts the replicas and keeps their kill switches alike.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Map, json};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{Fleet, pubsub::PubSubItem};
use crate::{proxy::Switch, store::redis::Script};

static BEAT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("heartbeat.lua")));

const HEARTBEAT: Duration = Duration::from_secs(5);
const HEARTBEAT_WHILE_CUT_OFF: Duration = Duration::from_secs(1);
const GONE_AFTER: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Heartbeat {
    orders: Mutex<Switches>,
    /// Whether this replica has announced itself. Held for a whole heartbeat, so that an older
    /// reply never lands on a newer one.
    is_known: tokio::sync::Mutex<bool>,
    called: Notify,
}

/// By upstream.
#[derive(Default)]
struct Switches {
    agreed: BTreeMap<String, SwitchSetting>,
    /// Given to this replica, and not yet in Redis.
    pending: BTreeMap<String, (Switch, Instant)>,
}

#[derive(Deserialize)]
struct SwitchSetting {
    switch: Switch,
    /// Milliseconds on Redis's clock.
    at: u64,
}

impl Heartbeat {
    pub fn beat_now(&self) {
        self.called.notify_one();
    }
}

impl Fleet {
    /// Sets the switch here at once. False if the others must wait for Redis to come back.
    pub async fn set_switch(&self, upstream: &str, switch: Switch) -> bool {
        self.heartbeat.orders.lock().pending.insert(upstream.into(), (switch, Instant::now()));
        self.apply_switches();
        let is_shared = self.beat().await.is_some();
        if !is_shared {
            self.heartbeat.beat_now();
        }
        is_shared
    }

    /// Also for after a reload, which may add an upstream that the fleet has switched off.
    pub fn apply_switches(&self) {
        let orders = self.heartbeat.orders.lock();
        for upstream in self.proxy.snapshot().upstreams() {
            let (name, cell) = (&*upstream.state.name, &upstream.state.switch);
            match (orders.pending.get(name), orders.agreed.get(name)) {
                (Some((switch, _)), _) => cell.set(*switch),
                (None, Some(&SwitchSetting { switch, .. })) if switch != cell.get() => {
                    cell.set(switch);
                    let switch = <&str>::from(switch);
                    tracing::warn!(
                        message = "breaker switched by the fleet",
                        upstream = name,
                        switch
                    );
                }
                _ => {}
            }
        }
    }

    pub(super) async fn keep_beating(self: Arc<Self>) {
        loop {
            let beat = if self.is_up() { HEARTBEAT } else { HEARTBEAT_WHILE_CUT_OFF };
            let _ = timeout(beat, self.heartbeat.called.notified()).await;
            self.beat().await;
        }
    }

    pub(super) async fn beat(&self) -> Option<()> {
        let mut is_known = self.heartbeat.is_known.lock().await;
        let (sent_at, known) = {
            let orders = self.heartbeat.orders.lock();
            (Instant::now(), orders.to_json())
        };
        let keys = ["replicas", "switches"].map(|name| self.redis_key(name));
        let args = (self.id, GONE_AFTER.as_millis() as u64, known);
        let Some(reply) = self.track_health(self.link.run(&BEAT, &keys, args).await) else {
            *is_known = false;
            return None;
        };
        let (replicas, agreed, has_changed): (u32, String, bool) = reply;
        self.state.set_replicas(replicas);
        {
            let mut orders = self.heartbeat.orders.lock();
            orders.agreed = serde_json::from_str(&agreed).ok()?;
            orders.pending.retain(|_, (_, given_at)| *given_at > sent_at);
        }
        self.apply_switches();

        let is_new = !std::mem::replace(&mut *is_known, true);
        let items = [
            is_new.then_some(PubSubItem::Replicas(replicas)),
            has_changed.then_some(PubSubItem::Switched),
        ];
        if is_new || has_changed {
            self.publish(items.into_iter().flatten().collect()).await;
        }
        Some(())
    }
}

impl Switches {
    fn to_json(&self) -> String {
        let agreed = self.agreed.iter().map(|(upstream, SwitchSetting { switch, at })| {
            (upstream.clone(), json!({ "switch": switch, "at": at }))
        });
        let pending = self.pending.iter().map(|(upstream, (switch, given_at))| {
            let age = given_at.elapsed().as_millis() as u64;
            (upstream.clone(), json!({ "switch": switch, "age": age }))
        });
        json!(Map::from_iter(agreed.chain(pending))).to_string()
    }
}
