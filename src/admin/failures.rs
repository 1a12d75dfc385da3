//! `/api/failures`: the last calls that met a failure.

use axum::{
    extract::{Query, rejection::QueryRejection},
    response::Response,
};
use serde::Deserialize;
use serde_json::json;

use super::{ApiError, json_off_thread};
use crate::{
    policy::Class,
    telemetry::recent::{Failure, RECENT},
};

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FailureQuery {
    /// A correlation id, or a provider's request id.
    id: Option<String>,
    upstream: Option<String>,
    class: Option<Class>,
    limit: Option<usize>,
}

pub(super) async fn list(
    query: Result<Query<FailureQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let Query(query) = query?;
    let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(ApiError::bad_request(format!("limit must be from 1 to {MAX_LIMIT}.")));
    }
    json_off_thread(move || {
        let mut failures = RECENT.newest_first();
        failures.retain(|failure| query.matches(failure));
        json!({ "total": failures.len(), "failures": failures[..limit.min(failures.len())] })
    })
    .await
}

impl FailureQuery {
    fn matches(&self, failure: &Failure) -> bool {
        let has_id = |id: &String| {
            failure.correlation_id == *id
                || failure.failed_attempts.iter().any(|it| it.request_id.as_ref() == Some(id))
        };
        self.id.as_ref().is_none_or(has_id)
            && self.upstream.as_ref().is_none_or(|name| *name == *failure.upstream)
            && self.class.is_none_or(|class| failure.class == Some(class))
    }
}
