//! How long a send is waited for.
//!
//! Cutting a read costs another try. Cutting a write that the provider has received only makes an
//! unknown outcome of a slow one, so writes have a limit of their own.

use std::time::Duration;

use super::repeat_is_harmless;
use crate::policy::{Effect, Route};

/// `timeout.write: auto` while a caller waits. Some SDKs have no timeout at all.
const WRITE_WITH_CALLER: Duration = Duration::from_secs(3600);
/// With nobody to give up on it, a write that hangs would hold its slot for the whole hour.
const WRITE_WITHOUT_CALLER: Duration = Duration::from_secs(300);

/// What is known of a send that has had no answer yet.
#[derive(Clone, Copy, Debug)]
pub struct PendingSend {
    pub effect: Effect,
    /// The provider has taken the whole request.
    pub is_uploaded: bool,
    pub has_caller: bool,
    /// From `seawall-timeout`.
    pub has_own_timeout: bool,
}

impl PendingSend {
    /// How long it may go without moving, and the key of `timeout` that says so.
    pub fn limit(self, route: &Route) -> (Duration, &'static str) {
        if self.effect == Effect::None || !self.is_uploaded {
            return (route.timeout.attempt, "attempt");
        }
        let auto = if self.has_caller { WRITE_WITH_CALLER } else { WRITE_WITHOUT_CALLER };
        (route.timeout.write.unwrap_or(auto.max(route.timeout.attempt)), "write")
    }

    /// Whether the call's deadline cuts it as well. It never cuts an unsafe write.
    pub fn ends_with_call(self, route: &Route) -> bool {
        let is_bounded = self.has_own_timeout
            || route.timeout.write.is_some_and(|write| write <= route.timeout.total);
        self.effect == Effect::None || is_bounded && repeat_is_harmless(route, self.effect)
    }
}
