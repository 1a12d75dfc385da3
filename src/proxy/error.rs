//! seawall's own errors, in a shape that the caller's SDK reads.

use std::{borrow::Cow, time::Duration};

use http::{
    HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::Value;

use super::Body;
use crate::policy::{Class, OwnErrors};

/// Where an SDK needs a number, a code's is its discriminant above the preset's `first_number`.
/// Callers rely on those, so new codes go at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    UnknownUpstream,
    BadRequest,
    Forbidden,
    PayloadTooLarge,
    IdempotencyConflict,
    RateLimited,
    UpstreamUnreachable,
    UpstreamFailed,
    OutcomeUnknown,
    UpstreamTimeout,
    CircuitOpen,
    Overloaded,
    StoreUnavailable,
    InternalError,
    StreamCut,
    HeadTooLarge,
    SlowCaller,
    NotFound,
}

#[derive(Clone, Debug)]
pub struct ProxyError {
    pub code: Code,
    /// Says what to do, and holds no internals and nothing of the request.
    pub message: Cow<'static, str>,
    pub retry_after: Option<Duration>,
}

/// The body of an error, seawall's own or a provider's in an envelope.
pub(super) struct ErrorBody<'a> {
    pub kind: &'a str,
    pub code: &'a str,
    /// Above the preset's `first_number`.
    pub number: u32,
    pub message: &'a str,
    pub id: &'a HeaderValue,
    pub shape: Option<&'a OwnErrors>,
}

impl Code {
    pub fn status(self) -> StatusCode {
        match self {
            Self::BadRequest => StatusCode::BAD_REQUEST,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::UnknownUpstream | Self::NotFound => StatusCode::NOT_FOUND,
            Self::SlowCaller => StatusCode::REQUEST_TIMEOUT,
            Self::PayloadTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::IdempotencyConflict => StatusCode::UNPROCESSABLE_ENTITY,
            Self::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Self::HeadTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::InternalError => StatusCode::INTERNAL_SERVER_ERROR,
            Self::UpstreamUnreachable
            | Self::UpstreamFailed
            | Self::OutcomeUnknown
            | Self::StreamCut => StatusCode::BAD_GATEWAY,
            Self::CircuitOpen | Self::Overloaded | Self::StoreUnavailable => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::UpstreamTimeout => StatusCode::GATEWAY_TIMEOUT,
        }
    }

    pub fn class(self) -> Class {
        match self {
            Self::RateLimited => Class::Throttled,
            _ if self.status().is_client_error() => Class::Permanent,
            _ => Class::Transient,
        }
    }

    pub fn because(self, message: impl Into<Cow<'static, str>>) -> ProxyError {
        ProxyError { code: self, message: message.into(), retry_after: None }
    }
}

impl ProxyError {
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    pub fn response(&self, shape: Option<&OwnErrors>, id: &HeaderValue) -> Response<Body> {
        let mut response = self.body(shape, id).response(self.code.status());
        if let Some(wait) = self.retry_after {
            let seconds = wait.as_secs() + u64::from(wait.subsec_nanos() > 0);
            response.headers_mut().insert(RETRY_AFTER, seconds.max(1).into());
        }
        response
    }

    fn body<'a>(&'a self, shape: Option<&'a OwnErrors>, id: &'a HeaderValue) -> ErrorBody<'a> {
        let kind = kind_of(self.code.status());
        let (code, number) = (self.code.into(), self.code as u32);
        ErrorBody { kind, code, number, message: &self.message, id, shape }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Detail<'a> {
    r#type: &'a str,
    code: &'a str,
    message: &'a str,
    correlation_id: &'a str,
}

impl<'a> ErrorBody<'a> {
    pub fn response(&self, status: StatusCode) -> Response<Body> {
        let mut response = Response::new(Body::Whole(to_json(self).into()));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.reserve(8);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(name) = self.shape.and_then(|shape| shape.id_header.as_ref()) {
            headers.insert(name, self.id.clone());
        }
        response
    }

    fn detail(&self) -> Detail<'a> {
        let correlation_id = self.id.to_str().unwrap_or_default();
        Detail { r#type: self.kind, code: self.code, message: self.message, correlation_id }
    }
}

/// An error's `type`, by which some SDKs choose what to raise.
pub(super) fn kind_of(status: StatusCode) -> &'static str {
    match status.as_u16() {
        429 => "rate_limit_error",
        400..500 => "invalid_request_error",
        _ => "api_error",
    }
}

/// Puts `values` into a template's strings, in order. A string that is nothing but the name of a
/// number becomes that number.
pub(super) fn fill(template: &Value, values: &[(&str, Value)]) -> Value {
    match template {
        Value::String(text) => match values.iter().find(|(name, _)| name == text) {
            Some((_, value)) => value.clone(),
            None => Value::from(values.iter().fold(text.clone(), |text, (name, value)| {
                text.replace(name, &value.as_str().map_or_else(|| value.to_string(), str::to_owned))
            })),
        },
        Value::Array(items) => items.iter().map(|item| fill(item, values)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| (key.clone(), fill(value, values))).collect()
        }
        other => other.clone(),
    }
}

impl Serialize for ErrorBody<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if !self.shape.is_some_and(|shape| shape.fields.contains_key("error")) {
            map.serialize_entry("error", &self.detail())?;
        }
        if let Some(shape) = self.shape.filter(|shape| !shape.fields.is_empty()) {
            let values = [
                ("{number}", shape.first_number.saturating_add(self.number).into()),
                ("{code}", self.code.into()),
                ("{id}", self.detail().correlation_id.into()),
                ("{message}", self.message.into()),
            ];
            for (key, template) in &shape.fields {
                map.serialize_entry(key, &fill(template, &values))?;
            }
        }
        map.end()
    }
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    let mut json = Vec::with_capacity(512);
    // Writing maps with text keys into memory cannot fail.
    let _ = serde_json::to_writer(&mut json, value);
    json
}
