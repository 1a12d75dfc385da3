//! `seawall health`, for an image that has no curl.

use std::time::Duration;

use anyhow::ensure;
use http::Method;
use serde_json::{Value, json};

use super::client::{AdminArgs, plain};

/// Longer than seawall waits for its workers, and shorter than the image's health check waits.
const TIMEOUT: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
pub(super) struct HealthArgs {
    /// Also fail while seawall is shutting down
    #[arg(long)]
    ready: bool,
    #[command(flatten)]
    admin: AdminArgs,
}

pub(super) fn run(args: &HealthArgs) -> anyhow::Result<()> {
    let path = if args.ready { "/readyz" } else { "/healthz" };
    let answer = args.admin.connect()?.within(TIMEOUT).send(Method::GET, path, Vec::new())?;
    let (status, body) = (answer.status(), String::from_utf8_lossy(answer.body()));
    let words: String = body.trim().chars().take(200).collect();
    ensure!(status.is_success(), "{path} answered {status}: {}", plain(&words));
    args.admin.print(json!({ "ok": true }), |_: Value| "ok\n".into())
}
