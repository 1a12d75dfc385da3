//! Asks the servers about the settings that the store's promises rest on.
//!
//! Hosted services often forbid CONFIG, and some users may not run INFO. What neither tells is
//! reported as unknown.

use std::collections::{BTreeSet, HashMap};

use redis::{Cmd, FromRedisValue, InfoDict, cmd};

use super::{Link, LinkError};

/// Each setting's values across the primaries; none if they do not say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Survey {
    eviction: BTreeSet<String>,
    appendonly: BTreeSet<String>,
    appendfsync: BTreeSet<String>,
}

impl Survey {
    pub async fn of(link: &Link) -> Result<Self, LinkError> {
        let infos: Vec<InfoDict> = if_allowed(link, &cmd("INFO")).await?;
        let info = |field| infos.iter().filter_map(move |info| info.get::<String>(field));
        let mut survey = Self {
            eviction: info("maxmemory_policy").collect(),
            appendonly: info("aof_enabled")
                .map(|enabled| if enabled == "1" { "yes" } else { "no" }.into())
                .collect(),
            appendfsync: BTreeSet::new(),
        };
        for (name, values) in [
            ("maxmemory-policy", &mut survey.eviction),
            ("appendonly", &mut survey.appendonly),
            ("appendfsync", &mut survey.appendfsync),
        ] {
            if values.is_empty() {
                let configs: Vec<HashMap<String, String>> =
                    if_allowed(link, cmd("CONFIG").arg("GET").arg(name)).await?;
                values.extend(configs.into_iter().flat_map(HashMap::into_values));
            }
        }
        Ok(survey)
    }

    /// Why no work may be accepted. The `volatile-` policies spare the store, which sets no TTL.
    pub fn objection(&self) -> Option<String> {
        // The second is Dragonfly's cache mode.
        let drops_any = |policy: &&String| policy.starts_with("allkeys-") || *policy == "eviction";
        self.eviction.iter().find(drops_any).map(|policy| {
            format!(
                "its maxmemory-policy is {policy}, under which Redis may drop keys and queued \
                 calls; set it to noeviction"
            )
        })
    }

    pub fn syncs_every_write(&self) -> bool {
        self.appendonly.iter().eq(["yes"]) && self.appendfsync.iter().eq(["always"])
    }

    pub fn report(&self, address: &str) {
        let [maxmemory_policy, appendonly, appendfsync] =
            [&self.eviction, &self.appendonly, &self.appendfsync].map(|values| {
                let values = Vec::from_iter(values.iter().map(String::as_str));
                if values.is_empty() { "unknown".into() } else { values.join(",") }
            });
        let risk = if self.appendonly.contains("no") {
            "Redis keeps no log of writes: after a restart, only what running replicas \
             remember is restored"
        } else if self.appendfsync.iter().any(|value| value != "always") {
            "Redis does not sync every write: after a crash, only what running replicas \
             remember is restored"
        } else if [&self.eviction, &self.appendonly, &self.appendfsync]
            .iter()
            .any(|it| it.is_empty())
        {
            "Redis does not show all its settings: see that it syncs every write and evicts nothing"
        } else {
            let message = "Redis syncs every write";
            return tracing::info!(address, maxmemory_policy, appendonly, appendfsync, "{message}");
        };
        tracing::warn!(address, maxmemory_policy, appendonly, appendfsync, "{risk}");
    }
}

async fn if_allowed<T: FromRedisValue>(link: &Link, command: &Cmd) -> Result<Vec<T>, LinkError> {
    match link.query_primaries(command).await {
        Err(LinkError::Refused(_)) => Ok(Vec::new()),
        replies => replies,
    }
}
