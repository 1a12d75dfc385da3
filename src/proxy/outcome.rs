//! How a call ended.

use std::{borrow::Cow, sync::Arc, time::SystemTime};

use http::{Response, StatusCode};

use super::{Body, Code, ProxyError};
use crate::{
    classify::Verdict,
    policy::{Class, Rule},
    telemetry::Rescue,
};

pub struct Outcome {
    /// An answer to pass on, or one of seawall's own errors.
    pub result: Result<Response<Body>, ProxyError>,
    pub class: Class,
    pub rule: Option<Arc<Rule>>,
    /// A business error's own words.
    pub message: Option<String>,
    /// `None` for the first-choice upstream's fresh answer.
    pub source: Option<Source>,
    pub attempts: u32,
    /// The call failed, yet may have had an effect.
    pub unknown: bool,
    /// Why a failure that may pass was not tried again.
    pub stop: Option<Stop>,
    pub failed_attempts: Vec<FailedAttempt>,
    /// What a success is owed to, if one plain send would not have brought it.
    pub rescued_by: Option<Rescue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    Proxy,
    Memory,
    Replay,
    Settled,
    Stale,
    Default,
    Failover,
    Injected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Stop {
    Attempts,
    /// The provider, or a rule, said that another attempt would not help.
    NotRetryable,
    UnsafeToResend,
    /// The wait did not fit in the time left.
    Deadline,
    Budget,
    CircuitOpen,
    RateLimited,
    Overloaded,
    BodyTooLarge,
    BufferFull,
    Abandoned,
    /// The call is the client's own retry of one that has used up its attempts.
    ClientRetry,
}

#[derive(Clone, Debug)]
pub struct FailedAttempt {
    pub at: SystemTime,
    pub class: Class,
    pub status: Option<StatusCode>,
    /// The rule's name, or else `status_503`, `timeout` and the like.
    pub kind: Cow<'static, str>,
    pub cause: Option<String>,
    pub request_id: Option<String>,
}

impl Outcome {
    /// An outcome for which nothing has been sent.
    pub fn new(
        result: Result<Response<Body>, ProxyError>,
        class: Class,
        source: Option<Source>,
    ) -> Self {
        Self {
            result,
            class,
            rule: None,
            message: None,
            source,
            attempts: 0,
            unknown: false,
            stop: None,
            failed_attempts: Vec::new(),
            rescued_by: None,
        }
    }

    pub(super) fn unsafe_to_send() -> Self {
        let message = "Another send of this call may have been carried out, so it was not sent.";
        Self { stop: Some(Stop::UnsafeToResend), ..Code::OutcomeUnknown.because(message).into() }
    }

    pub fn judged(
        result: Result<Response<Body>, ProxyError>,
        verdict: Verdict,
        source: Option<Source>,
    ) -> Self {
        let Verdict { class, rule, message, .. } = verdict;
        Self { rule, message, ..Self::new(result, class, source) }
    }

    /// Whether the caller gets a failure, and no stand-in for it.
    pub fn is_failure(&self) -> bool {
        self.class != Class::Success
            && !matches!(self.source, Some(Source::Stale | Source::Default))
    }

    pub fn status(&self) -> StatusCode {
        self.result.as_ref().map_or_else(|refusal| refusal.code.status(), Response::status)
    }

    /// The provider did not act, and asks for the same call at another address. A 302 or 303 is
    /// also how a server says where the result is.
    pub fn is_sent_elsewhere(&self) -> bool {
        self.rule.is_none() && matches!(self.status().as_u16(), 301 | 307 | 308)
    }
}

impl From<ProxyError> for Outcome {
    fn from(refusal: ProxyError) -> Self {
        let class = refusal.code.class();
        Self::new(Err(refusal), class, Some(Source::Proxy))
    }
}
