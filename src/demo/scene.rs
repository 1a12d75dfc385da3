//! What a scene's YAML says.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Deserializer, de::Error};

use super::{Figure, limit::ProviderLimit};
use crate::policy::Unit;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scene {
    pub name: String,
    pub story: String,
    /// Gives seawall its policy, and the fake provider its replies and header names.
    pub(super) preset: String,
    /// seawall is given only the `url`.
    #[serde(default)]
    pub(super) url_only: bool,
    /// seawall is given `hedge: on` as well.
    #[serde(default)]
    pub(super) hedge: bool,
    pub(super) app: App,
    pub(super) provider: Behaviour,
    /// Further providers, with which seawall pools the first. The app alone calls only that.
    #[serde(default)]
    pub(super) pooled_with: Vec<Behaviour>,
    pub figures: Vec<Figure>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct App {
    pub calls: usize,
    /// So many of the calls come first, and are in no figure.
    #[serde(default)]
    pub warm_up: usize,
    /// How long a caller waits for the whole answer.
    #[serde(default = "default_patience", deserialize_with = "duration")]
    pub patience: Duration,
    /// Calls start at this rate whatever the answers do. Unset, each waits for the one before.
    pub per_second: Option<f64>,
    pub spike: Option<Spike>,
    pub request: RequestTemplate,
    /// So many calls in every ten are marked, for a fault or a figure to single out.
    #[serde(default)]
    pub marked_in_ten: usize,
    pub marked_path: Option<String>,
    pub marked_body: Option<String>,
    /// How often the app sends a failed call again.
    #[serde(default)]
    pub repeats: usize,
}

/// A spell, in seconds, in which calls start at another rate.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Spike {
    pub per_second: f64,
    pub from: f64,
    pub until: f64,
}

/// A POST, or with no body a GET. `{n}` is the call's number; `{prompt}` is 200 to 1,800 bytes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RequestTemplate {
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub body: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Behaviour {
    /// Of a success. A failure comes at once.
    #[serde(deserialize_with = "duration")]
    pub latency: Duration,
    /// A success takes up to this much longer, at random.
    #[serde(deserialize_with = "duration")]
    pub spread: Duration,
    /// A success is an event stream, whose latency is the time to its content.
    pub streams: bool,
    /// It works on so many calls at once and queues the rest, even when their callers have left.
    pub workers: Option<usize>,
    pub fault: Option<SceneFault>,
    pub throttle: Option<SceneThrottle>,
    pub listing: Option<SceneListing>,
}

/// The provider lists the writes that it has carried out.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SceneListing {
    #[serde(deserialize_with = "duration")]
    pub lag: Duration,
    /// `{n}` is the call's number, `{id}` the record's, and `{date}` when it was made.
    pub record: String,
    /// `{records}` are those of them that are listed, with commas between.
    pub page: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SceneFault {
    /// The preset's example to answer with. With neither this nor `takes`, the first send of a
    /// call is carried out and its reply is lost.
    pub example: Option<String>,
    /// The send succeeds, but only after this long.
    #[serde(deserialize_with = "duration")]
    pub takes: Duration,
    pub share: f64,
    pub marked_only: bool,
    /// The replies to a call's repeats are lost too.
    pub loses_repeats: bool,
    #[serde(deserialize_with = "duration")]
    pub from: Duration,
    #[serde(deserialize_with = "duration")]
    pub until: Duration,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct SceneThrottle {
    pub limit: ProviderLimit,
    /// The limit counts tokens, of so many bytes each, and not requests.
    pub bytes_per_token: Option<f64>,
    #[serde(flatten)]
    pub enforcer: Enforcer,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Enforcer {
    /// The fake provider refuses with this example of the preset's.
    Refusal {
        example: String,
        #[serde(default)]
        retry_after: bool,
        #[serde(default)]
        limit_headers: bool,
    },
    /// A gateway in front of the fake provider, which the caller starts with these directives.
    Gateway(String),
}

impl Scene {
    pub fn parse_all(yaml: &str) -> anyhow::Result<Vec<Self>> {
        // By way of JSON, so that an enum is written as a one-key map and not with a YAML tag.
        let mut document: serde_yaml::Value = serde_yaml::from_str(yaml)?;
        document.apply_merge()?;
        Ok(serde_json::from_value(serde_json::to_value(document)?)?)
    }

    /// The rate and directives of the gateway that this scene needs, if any.
    pub fn gateway(&self) -> Option<(f64, &str)> {
        match self.provider.throttle.as_ref()? {
            SceneThrottle { limit, enforcer: Enforcer::Gateway(text), .. } => {
                Some((limit.rate, text))
            }
            _ => None,
        }
    }
}

impl App {
    /// When a call starts, if the usual rate is `per_second`.
    pub fn start_of(&self, call: usize, per_second: f64) -> Duration {
        let usual = call as f64 / per_second;
        Duration::from_secs_f64(self.spike.map_or(usual, |spike| {
            let (speed, length) = (spike.per_second / per_second, spike.until - spike.from);
            usual - (usual - spike.from).clamp(0.0, length * speed) * (1.0 - 1.0 / speed)
        }))
    }

    pub fn is_marked(&self, call: usize) -> bool {
        // Stepping by three spreads the marked calls out.
        call * 3 % 10 < self.marked_in_ten
    }
}

impl SceneThrottle {
    pub fn unit(&self) -> Unit {
        if self.bytes_per_token.is_some() { Unit::Tokens } else { Unit::Requests }
    }
}

impl SceneFault {
    pub fn loses_replies(&self) -> bool {
        self.example.is_none() && self.takes.is_zero()
    }
}

impl Default for SceneFault {
    fn default() -> Self {
        let (from, until) = (Duration::ZERO, Duration::MAX);
        let (marked_only, loses_repeats) = (false, false);
        Self {
            example: None,
            takes: Duration::ZERO,
            share: 1.0,
            marked_only,
            loses_repeats,
            from,
            until,
        }
    }
}

fn default_patience() -> Duration {
    Duration::from_secs(45)
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}
