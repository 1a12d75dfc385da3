//! The resolved policy: every layer applied, every value checked. It knows nothing of YAML.

mod blocks;
pub(super) mod pattern;
mod policy;
pub(super) mod router;
mod rule;
mod selector;

pub use blocks::{
    Breaker, Concurrency, Dedupe, Dialect, Effect, EgressProxy, ErrorStyle, Failover, Failures,
    Fallback, Handler, Idempotency, Inject, LimitHeaders, OwnErrors, Queue, RateLimit, Retry,
    Secret, Stream, Target, Throttle, Timeout, Tls, Unit,
};
pub(super) use policy::is_host_name;
pub use policy::{
    Admin, Allow, Backend, Limits, Log, Owned, Policy, Route, Shutdown, Store, Upstream,
};
pub use rule::{
    Canned, Class, Example, ExampleRequest, Expectation, Pause, Remember, Rule, Test, When,
};
pub use selector::{Selector, Step};
