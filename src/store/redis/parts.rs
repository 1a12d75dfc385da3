//! The store's parts, each under a hash tag of its own, and the scripts that run in them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use redis::{FromRedisValue, Value};
use serde_json::Value as Json;

use super::{Link, LinkError, Script};
use crate::store::{Hash, backend::Room};

/// Part of the format: it decides where a key is found.
pub const KEY_PARTS: usize = 16;

/// A script of `lua/FOLDER`, after the code that it shares with others.
macro_rules! script {
    ($folder:literal, $name:literal) => {{
        static SCRIPT: std::sync::LazyLock<super::Script> = std::sync::LazyLock::new(|| {
            super::Script::new(concat!(
                include_str!("lua/common.lua"),
                include_str!(concat!("lua/", $folder, "/common.lua")),
                "return respond(function()\n",
                include_str!(concat!("lua/", $folder, "/", $name, ".lua")),
                "end)",
            ))
        });
        &*SCRIPT
    }};
}
pub(super) use script;

pub struct Parts {
    pub jobs: Part,
    pub keys: [Part; KEY_PARTS],
    max_size: u64,
}

pub struct Part {
    link: Link,
    /// See `lua/common.lua`.
    declared: [String; 2],
    /// Bytes, as last heard.
    pub used: AtomicU64,
}

impl Parts {
    pub fn new(link: &Link, max_size: u64) -> Self {
        let part = |tag: &str| Part {
            link: link.clone(),
            declared: ["meta", "absent"].map(|name| link.key(format_args!("{{{tag}}}:{name}"))),
            used: AtomicU64::new(0),
        };
        let keys = std::array::from_fn(|index| part(&format!("k{index}")));
        Self { jobs: part("store"), keys, max_size }
    }

    pub fn of_key(&self, name: Hash) -> &Part {
        &self.keys[usize::from(name[0]) % KEY_PARTS]
    }

    pub fn used(&self) -> u64 {
        self.keys.iter().chain([&self.jobs]).map(|part| part.used.load(Relaxed)).sum()
    }

    pub fn has_room_for(&self, bytes: u64) -> bool {
        Room::NewWork.allows(self.used() + bytes, self.max_size)
    }

    /// How large a part may grow, given the others. `None` is without limit.
    pub fn allowance(&self, part: &Part, room: Room) -> Option<u64> {
        let elsewhere = self.used().saturating_sub(part.used.load(Relaxed));
        room.limit(self.max_size).map(|limit| limit.saturating_sub(elsewhere))
    }
}

impl Part {
    pub async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        args: Json,
        blobs: &[&[u8]],
    ) -> Result<T, LinkError> {
        let (used, is_full, reply): (i64, bool, Value) =
            self.link.run(script, &self.declared, (args.to_string(), blobs)).await?;
        self.used.store(used.try_into().unwrap_or(0), Relaxed);
        if is_full {
            return Err(LinkError::Full);
        }
        T::from_redis_value(reply).map_err(|_| LinkError::misshapen())
    }
}
