//! What is inside a sealed record: one line of JSON, then a body as it is.
//!
//! A field may be added, with a default, under the same format version.

use std::mem;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, de::DeserializeOwned};

use super::{Error, FencingToken, Hash, JobId, Key, MasterKey, Time};
use crate::{
    policy::{Canned, Class},
    resend::SendHistory,
    telemetry::recent::Stage,
    util::Digest,
};

/// A call as its caller made it. Headers from the policy are laid on top at each send.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredRequest {
    pub method: String,
    /// One of the upstream's `hosts`, if the caller named one.
    pub host: Option<String>,
    /// The path and query, after the upstream's prefix.
    pub target: String,
    #[serde(with = "headers")]
    pub headers: HeaderMap,
    #[serde(skip)]
    pub body: Bytes,
    #[serde(default, with = "headers", skip_serializing_if = "HeaderMap::is_empty")]
    pub trailers: HeaderMap,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredResponse {
    #[serde(with = "status")]
    pub status: StatusCode,
    #[serde(with = "headers")]
    pub headers: HeaderMap,
    /// False if the body was too large or was cut short; it is then empty.
    pub whole: bool,
    #[serde(skip)]
    pub body: Bytes,
}

/// What a repeat of a keyed call gets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    Answer(StoredResponse),
    Queued(JobId),
}

/// The part of a job that changes with each round of delivery.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobProgress {
    /// A keyed hash of the credential that may read the job's state.
    pub caller: Hash,
    /// The call's doubtful headers, each with a keyed hash of its value.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub doubtful_headers: Vec<(String, Hash)>,
    pub correlation_id: String,
    /// In the default store, the upstream's host and port when the call was accepted.
    pub address: Option<String>,
    pub expires: Time,
    /// Rounds since it was accepted or last replayed.
    pub rounds: u32,
    /// While `sending` is set, it counts that send as one of unknown outcome.
    #[serde(flatten)]
    pub sends: SendHistory,
    /// Set before each send, and cleared with its result.
    pub sending: bool,
    /// Kept with the send of unknown outcome, if its route has a `lookup`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost_send: Option<LostSend>,
    pub key: Option<Key>,
    /// The enqueue's claim on that key, which a dead letter gives up. Its caller may then repeat
    /// the call, so a replay must claim the key anew.
    pub holds_key: Option<FencingToken>,
    pub history: Vec<Round>,
    /// The latest.
    pub answer: Option<StoredResponse>,
    /// It is the record of an ordinary call, and has not been queued since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_live: bool,
    /// The idempotency key as it was sent, by which a person finds the call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_text: Option<String>,
    /// Under which `hold_repeats` refuses the call's repeats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolution: Option<Resolution>,
}

/// What was learned of a call after its outcome had been unknown.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resolution {
    pub at: Time,
    pub stage: Stage,
}

/// What any process needs to look for a job's write at the provider.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LostSend {
    pub sent_at: Time,
    pub lost_at: Time,
    pub marker: Option<String>,
    /// Until then, its process had sent no write whose record could pass for this one's.
    pub alone_until: Option<Time>,
}

/// One pass through the attempt loop, with its quick retries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub at: Time,
    pub attempts: u32,
    pub class: Class,
    pub rule: Option<String>,
    /// The provider's status, if it answered.
    pub status: Option<u16>,
    /// seawall's own error code, if it did not.
    pub error: Option<String>,
    pub unknown: bool,
    /// The provider's own id for its answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
}

impl StoredRequest {
    /// No path followed the upstream's prefix.
    pub fn is_bare(&self) -> bool {
        !self.target.starts_with('/')
    }
}

impl From<Canned> for StoredResponse {
    fn from(Canned { status, headers, body }: Canned) -> Self {
        Self { status, headers, whole: true, body }
    }
}

impl StoredResponse {
    pub fn drop_body(&mut self) {
        self.whole = false;
        self.body = Bytes::new();
    }
}

pub(super) trait Record: Serialize + DeserializeOwned + Clone {
    /// Authenticated with the id, so that one kind of record cannot pass for another.
    const KIND: u8;

    fn body(&mut self) -> Option<&mut Bytes>;

    fn seal(mut self, key: &MasterKey, id: &[u8]) -> Result<Bytes, Error> {
        let body = self.body().map(mem::take).unwrap_or_default();
        key.seal(&[&[Self::KIND], id].concat(), |text| {
            serde_json::to_writer(&mut *text, &self).map_err(|_| Error::Damaged)?;
            // With room for the tag, so that a large body is copied once.
            text.reserve(body.len() + 32);
            text.push(b'\n');
            text.extend_from_slice(&body);
            Ok(())
        })
    }

    fn open(key: &MasterKey, id: &[u8], sealed: Bytes) -> Result<Self, Error> {
        let text = key.open(&[&[Self::KIND], id].concat(), sealed)?;
        let line = memchr::memchr(b'\n', &text).ok_or(Error::Damaged)?;
        let mut record: Self = serde_json::from_slice(&text[..line]).map_err(|_| Error::Damaged)?;
        if let Some(body) = record.body() {
            *body = text.slice(line + 1..);
        }
        Ok(record)
    }
}

impl Record for StoredRequest {
    const KIND: u8 = b'r';

    fn body(&mut self) -> Option<&mut Bytes> {
        Some(&mut self.body)
    }
}

impl Record for Kept {
    const KIND: u8 = b'k';

    fn body(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Answer(answer) => Some(&mut answer.body),
            Self::Queued(_) => None,
        }
    }
}

impl Record for JobProgress {
    const KIND: u8 = b'p';

    fn body(&mut self) -> Option<&mut Bytes> {
        self.answer.as_mut().map(|answer| &mut answer.body)
    }
}

/// Pairs in order. A value need not be UTF-8, so each byte stands as the character of its number.
mod headers {
    use super::*;

    pub fn serialize<S: Serializer>(headers: &HeaderMap, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(headers.iter().map(|(name, value)| {
            (name.as_str(), value.as_bytes().iter().copied().map(char::from).collect::<String>())
        }))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<HeaderMap, D::Error> {
        let pair = |(name, value): (String, String)| {
            let bytes: Vec<u8> = value.chars().map(|c| c.try_into().ok()).collect::<Option<_>>()?;
            Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(bytes).ok()?))
        };
        let headers: Option<HeaderMap> = Vec::deserialize(input)?.into_iter().map(pair).collect();
        headers.ok_or_else(|| de::Error::custom("not a header"))
    }
}

mod status {
    use super::*;

    pub fn serialize<S: Serializer>(status: &StatusCode, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_u16(status.as_u16())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<StatusCode, D::Error> {
        StatusCode::from_u16(u16::deserialize(input)?).map_err(de::Error::custom)
    }
}
