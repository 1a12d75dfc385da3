//! The blocks of a resolved route.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, uri::Authority};
use serde::{Deserialize, Serialize};
use strum::{EnumString, VariantNames};

use super::{
    rule::{Canned, Example, Rule},
    selector::{Selector, Step},
    stream::StreamRules,
};

/// Which headers may say whose call it is, or may as well change between a call and its repeat.
#[derive(Clone, Debug, PartialEq)]
pub struct HeaderDoubts {
    /// A cookie may be a session, or a load balancer's.
    pub cookies: bool,
    /// `identity` has `header.*`: it is a guess, and what it does not list may be a credential.
    pub unlisted: bool,
    /// Names that are beyond doubt.
    pub neutral: Vec<HeaderName>,
    pub neutral_prefixes: Vec<String>,
}

/// What a call does at the provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Effect {
    /// Reads or computes.
    None,
    /// Changes something, but twice is the same as once.
    Idempotent,
    /// Twice is a duplicate.
    Write,
}

/// The kinds of item, such as tools, that a request may list and still be no write.
#[derive(Debug)]
pub struct HarmlessKinds {
    /// Where the JSON body lists the items.
    pub lists: Vec<Vec<Step>>,
    /// The fields of an item whose values, joined by `/`, are its kind. With none, each key is one.
    pub kind_from: Vec<Vec<Step>>,
    /// Whether an item that has none of those fields is harmless.
    pub allows_unnamed: bool,
    pub names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ErrorStyle {
    /// A provider's failure passes byte for byte.
    Passthrough,
    /// A provider's failure takes the form of seawall's own errors.
    Envelope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Mode {
    Enforce,
    /// Calls pass as they are, and the policy only says what would have become of them.
    Observe,
}

/// The modes of an upstream's routes, and of enforcing ones that relay calls to it, taken together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UpstreamMode {
    #[default]
    Enforce,
    Observe,
    Mixed,
}

/// A timeout that is `off` is [`Timeout::NEVER`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timeout {
    pub connect: Duration,
    pub attempt: Duration,
    /// `None` is `auto`.
    pub write: Option<Duration>,
    pub first_token: Option<Duration>,
    pub idle: Duration,
    pub total: Duration,
    pub response: Duration,
}

impl Timeout {
    /// Also the longest duration that a policy may hold, so that adding one to a time is safe.
    pub const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

    /// The limit on a send or a body that has this key, if one is set.
    pub fn named(&self, key: &str) -> Option<Duration> {
        match key {
            "attempt" => Some(self.attempt),
            "write" => self.write,
            "idle" => Some(self.idle),
            "response" => Some(self.response),
            _ => None,
        }
    }
}

/// `retry: off` is one attempt. Shares run from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retry {
    pub attempts: u32,
    pub base_delay: Duration,
    pub multiplier: f64,
    pub max_delay: Duration,
    pub jitter: f64,
    pub budget: RetryBudget,
    pub risk_duplicates: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RetryBudget {
    Auto,
    Share(f64),
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HedgePolicy {
    /// `None` is `auto`.
    pub after: Option<Duration>,
    /// Above 0, and up to 1.
    pub budget: f64,
}

/// How to tell that a call concerns something which only one upstream holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Affinity {
    pub named_in: Vec<Selector>,
    pub made_in: Vec<Selector>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BreakerPolicy {
    pub failures: Failures,
    pub failure_rate: Option<f64>,
    pub min_calls: u32,
    pub window: Duration,
    /// `None` is `auto`.
    pub open_for: Option<Duration>,
    pub per: Vec<Selector>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failures {
    Auto,
    Exactly(u32),
    Off,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ThrottlePolicy {
    /// False with `throttle: off`: a throttle then delays only the call that got it.
    pub shared: bool,
    pub learn: bool,
    /// The longest that a call waits in line.
    pub max_wait: Duration,
    pub per: Vec<Selector>,
    pub limit_headers: Vec<LimitHeaders>,
    /// Fields whose number the provider charges up front when it is above the prompt's tokens.
    pub reserved_tokens_from: Vec<Selector>,
    /// Request headers in which an SDK states its timeout, in seconds.
    pub patience_from: Vec<HeaderName>,
}

/// The headers in which a provider reports one of its limits.
#[derive(Clone, Debug, PartialEq)]
pub struct LimitHeaders {
    pub counts: Unit,
    pub limit: Option<HeaderName>,
    pub remaining: HeaderName,
    pub reset: Option<HeaderName>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, EnumString, VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Unit {
    Requests,
    /// The estimate for the request.
    Tokens,
    /// Known only from the answer, so a call needs just some to be left.
    OutputTokens,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RateLimit {
    pub unit: Unit,
    pub count: NonZeroU32,
    pub period: Duration,
    /// Unset, `count`.
    pub burst: NonZeroU32,
    pub per: Vec<Selector>,
    /// False with `scope: replica`.
    pub fleet_wide: bool,
}

impl RateLimit {
    /// Whether a restart must not refill it.
    pub fn is_lasting(&self) -> bool {
        self.period >= Duration::from_hours(1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Concurrency {
    pub max: u32,
    /// With `max: auto`, fewer go while the service is overloaded.
    pub is_learned: bool,
    pub max_waiting: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Idempotency {
    pub handled_by: Handler,
    pub ttl: Duration,
    pub header: HeaderName,
    /// Where a request names its account, whichever credential it carries.
    pub account_from: Vec<Selector>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Handler {
    Seawall,
    Upstream,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dedupe {
    pub window: Duration,
    /// Unset, `[query, body]`.
    pub by: Vec<Selector>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct QueuePolicy {
    pub expires_after: Duration,
    /// Rounds of delivery, each a whole call with its own quick retries.
    pub rounds: u32,
    pub base_delay: Duration,
    pub max_delay: Duration,
}

#[derive(Clone, Debug)]
pub enum Fallback {
    /// The last good answer, if no older than this.
    Stale(Duration),
    /// `for_writes` is true only when the route itself asked for this answer.
    Respond {
        answer: Canned,
        for_writes: bool,
    },
    Upstream(Relay),
}

impl Fallback {
    pub fn spare(&self) -> Option<&Relay> {
        if let Self::Upstream(spare) = self { Some(spare) } else { None }
    }
}

/// How a call is put to another upstream: a spare, or a member of a pool.
#[derive(Clone, Debug)]
pub struct Relay {
    pub upstream: Arc<str>,
    /// The path and query there. `{model}` is the mapped model; other names are path parts, or else
    /// `{path}` is the whole path.
    pub path: Option<String>,
    /// From the `model` in the body to the other upstream's. If any is given, no other goes there.
    pub models: Vec<(String, String)>,
    /// Set on the call there.
    pub headers: HeaderMap,
    pub forward_credentials: bool,
}

#[derive(Clone, Debug)]
pub struct PoolPolicy {
    /// Never empty.
    pub members: Vec<Member>,
    /// Whether the pool writes each of these keys, which then replaces the members' own.
    pub sets_timeout: bool,
    pub sets_retry: bool,
    pub sets_effect: bool,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub relay: Relay,
    pub weight: u32,
}

#[derive(Clone, Debug)]
pub struct Inject {
    pub example: Arc<Example>,
    pub rate: f64,
}

/// How to read a provider's responses, and what its SDKs expect of seawall's own errors.
#[derive(Debug, Default)]
pub struct Dialect {
    /// Strongest layer first.
    pub rules: Vec<Arc<Rule>>,
    pub code_from: Vec<Selector>,
    pub message_from: Vec<Selector>,
    pub request_id_from: Vec<HeaderName>,
    /// Wait hints beyond `retry-after-ms` and `Retry-After`.
    pub wait_from: Vec<Selector>,
    /// Carries the provider's `true` or `false`, and switches the SDK's retries off.
    pub retry_header: Option<HeaderName>,
    /// Rules with no `status` apply to 2xx answers too.
    pub errors_in_success: bool,
    pub stream: Option<StreamRules>,
    pub own_errors: OwnErrors,
}

#[derive(Debug, Default)]
pub struct OwnErrors {
    /// Where the SDK looks for a request id.
    pub id_header: Option<HeaderName>,
    /// The first of the numbers that stand for seawall's error codes.
    pub first_number: u32,
    /// Top-level fields. `{message}`, `{code}`, `{id}` and `{number}` are filled into strings;
    /// a string that is just `{number}` becomes a number.
    pub fields: serde_json::Map<String, serde_json::Value>,
}

/// Where a call goes, and how it gets there.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub https: bool,
    pub authority: Authority,
    /// Empty, or a path with a leading slash and no trailing one.
    pub base_path: String,
    pub http2: bool,
    pub tls: Tls,
    pub proxy: Option<EgressProxy>,
}

impl Target {
    pub fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(if self.https { 443 } else { 80 })
    }

    /// The scheme, host and port.
    pub fn origin(&self) -> Result<http::Uri, http::uri::InvalidUri> {
        let scheme = if self.https { "https" } else { "http" };
        format!("{scheme}://{}:{}", self.authority.host(), self.port()).parse()
    }
}

/// The contents of the PEM files, so that a renewed certificate is a changed policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tls {
    /// Trusted beside the system's roots.
    pub ca: Option<String>,
    /// A certificate chain and its private key.
    pub client: Option<(String, Secret)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct EgressProxy {
    /// `http://[user:password@]host:port`
    pub url: Secret,
    /// In the form of `NO_PROXY`: names and networks, with commas between.
    pub no_proxy: String,
}

/// Text that is never printed.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("***")
    }
}
