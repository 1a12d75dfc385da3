//! Reports to Sentry whatever is logged as an error, and breakers that open.

mod debounce;
mod transport;

use std::sync::OnceLock;

use anyhow::Context;
use debounce::Debouncer;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;
use transport::Transport;

use super::exporters::variable;
use crate::policy::Secret;

const MAX_QUEUED: usize = 100;
/// Events that agree in these fields are one issue. A bad key fails on every route alike.
const GROUPED_BY: [&str; 4] = ["message", "upstream", "rule", "location"];
/// Only the fields in `TAGS` and `EXTRA` are sent. They leave out a user's id, and a policy's
/// problems, which quote the policy.
const TAGS: [&str; 7] =
    ["upstream", "route", "class", "rule", "correlation_id", "request_id", "injected"];
const EXTRA: [&str; 7] = ["status", "attempt", "reason", "cause", "error", "location", "thread"];

static SENTRY: OnceLock<Sentry> = OnceLock::new();

type LogFields = Map<String, Value>;

struct Sentry {
    debouncer: Mutex<Debouncer>,
    queue: mpsc::Sender<Value>,
    /// The part that all events share.
    template: Value,
}

/// Gives the task that sends events, if there is a DSN.
pub(super) fn install(
    dsn: Option<&Secret>,
    stopping: CancellationToken,
) -> anyhow::Result<Option<impl Future<Output = ()> + use<>>> {
    let dsn = dsn.map(|dsn| dsn.expose().to_owned()).or_else(|| variable("SENTRY_DSN"));
    let Some(dsn) = dsn else { return Ok(None) };
    let transport =
        Transport::new(&dsn).context("expected a DSN such as https://KEY@HOST/PROJECT")?;
    let (queue, queued) = mpsc::channel(MAX_QUEUED);
    let version = env!("CARGO_PKG_VERSION");
    let template = json!({
        "platform": "other",
        "logger": "seawall",
        "release": variable("SENTRY_RELEASE").unwrap_or(format!("seawall@{version}")),
        "environment": variable("SENTRY_ENVIRONMENT").unwrap_or("production".into()),
        "server_name": variable("HOSTNAME"),
        "sdk": { "name": "seawall", "version": version },
    });
    let _ = SENTRY.set(Sentry { debouncer: Mutex::default(), queue, template });
    tracing::info!(message = "reporting to Sentry", host = transport.host());
    Ok(Some(transport.run(queued, stopping)))
}

/// `fields` are a log line's.
pub(super) fn error(fields: impl FnOnce() -> LogFields) {
    if let Some(sentry) = SENTRY.get() {
        sentry.capture("error", &fields());
    }
}

pub fn breaker_opened(upstream: &str, route: &str, reason: impl ToString) {
    let Some(sentry) = SENTRY.get() else { return };
    let reason = reason.to_string();
    let fields = [
        ("message", "breaker opened"),
        ("upstream", upstream),
        ("route", route),
        ("reason", &reason),
    ];
    sentry.capture("warning", &Map::from_iter(fields.map(|(name, it)| (name.into(), it.into()))));
}

impl Sentry {
    fn capture(&self, level: &str, fields: &LogFields) {
        let group =
            Vec::from_iter(GROUPED_BY.iter().filter_map(|&name| fields.get(name)?.as_str()));
        let Some(occurrences) = self.debouncer.lock().admit(group.join("\n"), Instant::now())
        else {
            return;
        };
        let present = |names: [&'static str; 7]| {
            names.into_iter().filter_map(|name| Some((name.to_owned(), fields.get(name)?)))
        };
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);

        let mut event = self.template.clone();
        event["event_id"] = format!("{:032x}", fastrand::u128(..)).into();
        event["timestamp"] = jiff::Timestamp::now().to_string().into();
        event["level"] = level.into();
        event["message"] = json!({ "formatted": title(fields) });
        event["fingerprint"] = group.into();
        event["tags"] = present(TAGS).map(|(name, value)| (name, text(value))).collect();
        event["extra"] = present(EXTRA).map(|(name, value)| (name, value.clone())).collect();
        event["extra"]["occurrences"] = occurrences.into();
        // The queue fills only while Sentry is not taking events.
        let _ = self.queue.try_send(event);
    }
}

fn title(fields: &LogFields) -> String {
    let text = |name: &str| fields.get(name).and_then(Value::as_str);
    let message = text("message").unwrap_or_default();
    match (text("upstream"), text("rule"), text("location")) {
        (Some(upstream), Some(rule), _) if text("class") == Some("critical") => {
            format!("{upstream}: critical error {rule}")
        }
        (Some(upstream), ..) => format!("{upstream}: {message}"),
        (None, _, Some(location)) => format!("seawall: {message} at {location}"),
        (None, _, None) => format!("seawall: {message}"),
    }
}
