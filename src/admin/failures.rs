//! `/api/failures`: the last calls that met a failure.

use axum::{
    extract::{Query, rejection::QueryRejection},
    response::Response,
};
use serde::Deserialize;
use serde_json::json;

use super::{ApiError, json_off_thread, page_size};
use crate::{
    policy::Class,
    telemetry::recent::{Failure, RECENT},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FailureQuery {
    /// Any of a call's ids.
    id: Option<String>,
    upstream: Option<String>,
    class: Option<Class>,
    limit: Option<usize>,
}

pub(super) async fn list(
    query: Result<Query<FailureQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let Query(query) = query?;
    let limit = page_size(query.limit)?;
    json_off_thread(move || {
        let mut failures = RECENT.newest_first();
        failures.retain(|failure| query.matches(failure));
        json!({ "total": failures.len(), "failures": failures[..limit.min(failures.len())] })
    })
    .await
}

impl FailureQuery {
    fn matches(&self, failure: &Failure) -> bool {
        // Among all upstreams' calls, a part would list its call a second time.
        let is_listed = !failure.is_clean && (!failure.is_part || self.upstream.is_some());
        self.id.as_ref().map_or(is_listed, |id| failure.is_known_as(id))
            && self.upstream.as_ref().is_none_or(|name| *name == *failure.upstream)
            && self.class.is_none_or(|class| failure.class == Some(class))
    }
}
