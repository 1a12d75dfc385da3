//! Rules, which say what a provider's response means, and the examples that test them.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, StatusCode, header::SET_COOKIE, uri::PathAndQuery};
use serde::{Deserialize, Serialize};

use super::selector::Selector;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumCount,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantArray,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Class {
    Success,
    /// The provider or the network failed; it may pass.
    Transient,
    /// The provider asks for less traffic.
    Throttled,
    /// This request will never work.
    Permanent,
    /// An expected refusal, such as a declined card.
    Business,
    /// A person must act: a bad key, no credit.
    Critical,
}

impl Class {
    /// Whether operators count it as a failure. `Permanent` and `Business` are valid answers.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Transient | Self::Throttled | Self::Critical)
    }
}

#[derive(Debug)]
pub struct Rule {
    pub name: Arc<str>,
    pub when: When,
    pub class: Class,
    /// Whether the provider may have acted. Unset, only a transient failure may have.
    pub processed: Option<bool>,
    /// False for a failure that another attempt cannot mend.
    pub retry: bool,
    /// False for a transient failure that says nothing of the provider's health.
    pub breaker: bool,
    /// The provider is still working on an earlier send under the same key.
    pub in_flight: bool,
    /// The wait to use when the answer gives none.
    pub wait: Option<Duration>,
    pub pause: Pause,
    pub remember: Option<Remember>,
    /// What `errors: envelope` tells a customer.
    pub user_message: Option<String>,
}

/// Every part that is given must hold; within a part, any one value will do.
#[derive(Clone, Debug, Default)]
pub struct When {
    pub status: Vec<RangeInclusive<u16>>,
    /// Compared with each value that `code_from` finds.
    pub code: Option<Test>,
    /// Compared with each value that `message_from` finds.
    pub message: Option<Test>,
    /// `header.X`, `json.a.b` and `xml.A.B` of the answer.
    pub fields: Vec<(Selector, Test)>,
}

/// Values are compared as text, so `429` equals `"429"`. A null counts as absent.
#[derive(Clone, Debug)]
pub enum Test {
    /// Some value equals one of these.
    Is(Vec<String>),
    /// Some value holds one of these, in any letter case. They are kept in lower case.
    Contains(Vec<String>),
    /// There is a value, and none equals any of these.
    Not(Vec<String>),
    Present(bool),
}

/// Who waits after a throttle.
#[derive(Debug, Default, PartialEq)]
pub enum Pause {
    /// Whoever the throttles turn out to speak for, in the scope of `throttle.per`.
    #[default]
    Scope,
    /// Only the calls of the same credential that share these fields.
    By(Vec<Selector>),
    /// Nobody but the refused call.
    Off,
}

#[derive(Debug, PartialEq)]
pub struct Remember {
    /// The key `for`. `None` is `auto`.
    pub lasts: Option<Duration>,
    /// Beside credential, method and path. Unset, `[query, body]`; empty, nothing more.
    pub by: Vec<Selector>,
    /// Refusals, with no success between, before the first local answer.
    pub after: u32,
}

/// A named exchange, with the verdict that it should get.
#[derive(Debug)]
pub struct Example {
    pub name: Arc<str>,
    pub request: ExampleRequest,
    pub response: Canned,
    pub expect: Expectation,
}

#[derive(Debug)]
pub struct ExampleRequest {
    pub method: Method,
    pub path: PathAndQuery,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// A fully buffered response.
#[derive(Clone, Debug)]
pub struct Canned {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Canned {
    /// A copy to give to later callers, so without the cookies that were set for this one.
    /// The bytes are copied, since hyper's would keep a connection's whole read buffer alive.
    pub fn copy_of(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let copy = |(name, value): (&HeaderName, &http::HeaderValue)| {
            Some((name.clone(), value.as_bytes().try_into().ok()?))
        };
        let headers =
            headers.iter().filter(|(name, _)| *name != SET_COOKIE).filter_map(copy).collect();
        Self { status, headers, body: Bytes::copy_from_slice(body) }
    }

    /// Roughly the memory that it takes.
    pub fn footprint(&self) -> usize {
        const PER_HEADER: usize = 160;
        self.body.len() + self.headers.values().map(|value| value.len() + PER_HEADER).sum::<usize>()
    }
}

#[derive(Debug)]
pub struct Expectation {
    pub class: Class,
    pub rule: Option<String>,
    pub resend: Option<bool>,
    pub wait: Option<Duration>,
}
