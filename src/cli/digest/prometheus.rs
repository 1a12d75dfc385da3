//! Instant queries.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, bail};
use http::Method;
use serde::Deserialize;

use crate::{cli::client::plain, upstream::Client};

/// Prometheus's own default limit on a query.
const QUERY_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Prometheus(Client);

#[derive(Deserialize)]
pub(super) struct Sample {
    metric: HashMap<String, String>,
    value: (f64, String),
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
enum QueryResponse {
    Success { data: Vector },
    Error { error: String },
}

#[derive(Deserialize)]
struct Vector {
    result: Vec<Sample>,
}

impl Prometheus {
    pub fn new(mut client: Client) -> Self {
        client.timeout = QUERY_TIMEOUT;
        Self(client)
    }

    pub async fn query(&self, query: &str) -> anyhow::Result<Vec<Sample>> {
        let path = format!("/api/v1/query?{}", serde_urlencoded::to_string([("query", query)])?);
        let answer =
            self.0.send(Method::GET, &path, "").await.context("cannot reach Prometheus")?;
        match serde_json::from_slice(answer.body()) {
            Ok(QueryResponse::Success { data }) => Ok(data.result),
            Ok(QueryResponse::Error { error }) => {
                bail!("Prometheus refused a query: {}", plain(&error))
            }
            Err(_) => {
                bail!("{} answered {}, and not as Prometheus does", self.0.host(), answer.status())
            }
        }
    }
}

impl Sample {
    pub fn label(&self, name: &str) -> String {
        self.metric.get(name).cloned().unwrap_or_default()
    }

    /// An increase is an estimate, and so has a fraction.
    pub fn count(&self) -> u64 {
        self.value.1.parse::<f64>().map_or(0, |value| value.round() as u64)
    }
}
