//! The latest changes to holds on repeats, for a replica that starts later or was cut off.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Fleet,
    event::{PeerEvent, PeerEventKind},
    pubsub::PubSubItem,
};
use crate::{
    store::{Error, Time, redis::Script},
    util::Digest,
};

static APPEND: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("hold_log.lua")));

const NAME: &str = "holds";
const MAX_ENTRIES: usize = 16_384;

#[derive(Serialize, Deserialize)]
struct HoldChange {
    upstream: String,
    /// `None` ends all of the upstream's holds.
    write: Option<Digest>,
    until: Time,
    repeats: u32,
}

impl HoldChange {
    fn of(item: &PubSubItem, now: Time) -> Option<Self> {
        let (upstream, write, lasts, repeats) = match item {
            PubSubItem::Forget(upstream) => (upstream, None, Duration::ZERO, 0),
            PubSubItem::Event(PeerEvent { upstream, scope, lasts, kind }) => match kind {
                PeerEventKind::RepeatsHeld { repeats } => {
                    (upstream, Some(*scope), *lasts, *repeats)
                }
                PeerEventKind::HoldLifted => (upstream, Some(*scope), Duration::ZERO, 0),
                _ => return None,
            },
            _ => return None,
        };
        Some(Self { upstream: upstream.clone(), write, until: now.plus(lasts), repeats })
    }
}

impl Fleet {
    pub(super) async fn log_holds(&self, items: &[PubSubItem]) -> Option<()> {
        let now = Time::now();
        let changes = Vec::from_iter(items.iter().filter_map(|item| HoldChange::of(item, now)));
        let matter_for = changes.iter().map(|change| change.until.0 - now.0).max()?;
        let seal = |change| {
            let write = |text: &mut _| serde_json::to_writer(text, change).or(Err(Error::Damaged));
            self.key.seal(NAME.as_bytes(), write).ok().map(Vec::from)
        };
        let args = (MAX_ENTRIES, matter_for, changes.iter().map(seal).collect::<Option<Vec<_>>>()?);
        self.track_health(self.link.run(&APPEND, &[self.redis_key(NAME)], args).await)
    }

    /// Takes in the holds that still stand. It ends none, since a hold here may be newer.
    pub(super) async fn catch_up_on_holds(&self) -> Option<()> {
        let mut command = redis::cmd("LRANGE");
        command.arg(self.redis_key(NAME)).arg(0).arg(-1);
        let log: Vec<Vec<u8>> = self.track_health(self.link.query(&command).await)?;
        let open = |sealed: Vec<u8>| {
            serde_json::from_slice(&self.key.open(NAME.as_bytes(), sealed.into()).ok()?).ok()
        };
        let mut holds = HashMap::<String, HashMap<_, _>>::new();
        for HoldChange { upstream, write, until, repeats } in log.into_iter().filter_map(open) {
            let own = holds.entry(upstream).or_default();
            match write {
                Some(write) => _ = own.insert(write, (until, repeats)),
                None => own.clear(),
            }
        }
        let (now, time) = (Instant::now(), Time::now());
        for (upstream, own) in holds {
            for (scope, (until, repeats)) in own.into_iter().filter(|(_, it)| it.0 > time) {
                let (upstream, kind) = (upstream.clone(), PeerEventKind::RepeatsHeld { repeats });
                let event = PeerEvent { upstream, scope, lasts: until.since(time), kind };
                event.apply(&self.proxy, &self.state, now);
            }
        }
        Some(())
    }
}
