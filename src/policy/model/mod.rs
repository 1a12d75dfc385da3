//! The resolved policy: every layer applied, every value checked. It knows nothing of YAML.

mod blocks;
mod hosts;
mod intercept;
pub(super) mod pattern;
mod policy;
pub(super) mod router;
mod rule;
mod selector;
mod settle;
mod stream;
mod usage;

pub use blocks::{
    Affinity, BreakerPolicy, Concurrency, Dedupe, Dialect, Effect, EgressProxy, ErrorStyle,
    Failures, Fallback, Handler, HarmlessKinds, HeaderDoubts, HedgePolicy, Idempotency, Inject,
    LimitHeaders, Member, Mode, OwnErrors, PoolPolicy, QueuePolicy, RateLimit, Relay, Retry,
    RetryBudget, Secret, Target, ThrottlePolicy, Timeout, Tls, Unit, UpstreamMode,
};
pub use hosts::{HostTable, host_matches, hosts_overlap};
pub use intercept::{InterceptSettings, SdkSettings, path_below};
pub(super) use policy::is_host_name;
pub use policy::{
    AdminSettings, Allow, Limits, LogSettings, Owned, Policy, Route, Shutdown, StoreLocation,
    StoreSettings, Upstream,
};
pub use rule::{
    Canned, Class, Example, ExampleRequest, Expectation, Pause, Remember, Rule, Test, When,
};
pub use selector::{Selector, Step};
pub use settle::{
    Condition, ContentMatch, Field, JsonPath, JsonTemplate, Lookup, Marker, MarkerPlace,
    SettlePolicy, TargetTemplate, Template, TemplatePart,
};
pub use stream::{ClosingField, StreamRules};
pub use usage::{CountPaths, ReportKey, UsagePolicy};
