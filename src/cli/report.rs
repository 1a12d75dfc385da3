//! `seawall report`, and the report that `seawall exec` leaves for it.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use http::Method;
use jiff::Timestamp;
use serde_json::Value;

use super::client::{AdminArgs, keep_upstream, plain_lines, section};
use crate::{
    admin::report::{self, Report, Suggestion, UpstreamReport},
    policy::UpstreamMode,
    server::Server,
    store,
    util::{file, words::counted},
};

const SAVED: &str = "last-report.json";
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct ReportArgs {
    /// Show only this one
    upstream: Option<String>,
    /// Show the report of the last `seawall exec`, even if another seawall is running
    #[arg(long)]
    last: bool,
    #[command(flatten)]
    admin: AdminArgs,
}

pub(super) fn run(args: &ReportArgs) -> anyhow::Result<()> {
    let (mut report, whose) = match live(args)? {
        Some(report) => (report, "This seawall"),
        None => (saved()?, "The last `seawall exec`"),
    };
    keep_upstream(&mut report, args.upstream.as_deref())?;
    args.admin.print(report, |report| describe(&report, whose))
}

/// `None` if the saved report is to be shown: it was asked for, or no seawall is named or running.
fn live(args: &ReportArgs) -> anyhow::Result<Option<Value>> {
    if args.last {
        return Ok(None);
    }
    let admin = args.admin.connect()?;
    match admin.send(Method::GET, "/api/report", Vec::new()) {
        Err(_) if args.admin.is_default() && saved_path().is_ok_and(|it| it.exists()) => Ok(None),
        answer => admin.read(&answer?).map(Some),
    }
}

fn saved_path() -> anyhow::Result<PathBuf> {
    Ok(store::default_folder().context("there is no state folder; set XDG_STATE_HOME")?.join(SAVED))
}

fn saved() -> anyhow::Result<Value> {
    let path = saved_path()?;
    let read = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("no `seawall exec` has left a report in {}", path.display())
        }
        read => read.and_then(|text| Ok(serde_json::from_slice(&text)?)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces the saved report in one step, since another process may be reading it.
pub(super) fn save(server: &Server) -> anyhow::Result<()> {
    let (report, path) = (report::gather(server), saved_path()?);
    let folder = path.with_file_name("");
    let write = || -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        file::replace(&path, serde_json::to_vec(&report)?, 0o600)
    };
    write().with_context(|| format!("cannot save the report in {}", path.display()))
}

/// So that the report can be read while the app runs, and survives a kill.
pub(super) async fn keep_saved(server: Arc<Server>) {
    let mut saved_at = None;
    loop {
        let activity =
            server.proxy.snapshot().upstreams().map(|it| it.state.metrics.activity()).sum::<u64>();
        // The last save, as the app ends, reports what is wrong.
        if saved_at != Some(activity) && save(&server).is_ok() {
            saved_at = Some(activity);
        }
        tokio::time::sleep(SAVE_INTERVAL).await;
    }
}

fn describe(report: &Report, whose: &str) -> String {
    let time = |at: Timestamp| at.strftime("%F %T");
    let (from, to) = (time(report.started_at), time(report.taken_at));
    let mut lines = vec![format!("{whose}, from {from} to {to} UTC")];
    let (called, idle): (Vec<_>, Vec<_>) =
        report.upstreams.iter().partition(|it| it.figures.calls > 0 || !it.sections.is_empty());
    lines.extend(called.into_iter().flat_map(details));
    if !idle.is_empty() {
        let names = Vec::from_iter(idle.iter().map(|it| it.name.as_str()));
        lines.extend([String::new(), format!("No calls: {}.", names.join(", "))]);
    }
    plain_lines(&lines)
}

fn details(upstream: &UpstreamReport) -> Vec<String> {
    let mode = match upstream.mode {
        UpstreamMode::Enforce => "enforcing",
        UpstreamMode::Observe => "observing",
        UpstreamMode::Mixed => "observing some calls",
    };
    let calls = counted(upstream.figures.calls, "call");
    let mut lines = vec![String::new(), format!("{}: {calls}, {mode}", upstream.name)];
    if upstream.sections.is_empty() {
        lines.push("  Nothing to report.".into());
    }
    lines.extend(upstream.sections.iter().flat_map(|it| section(&it.title, it.sentences.clone())));
    for Suggestion { route, line, why } in &upstream.suggestions {
        let place = route.as_ref().map(|route| format!("  # on the route {route}"));
        lines.extend(section("add", vec![line.clone() + &place.unwrap_or_default(), why.clone()]));
    }
    lines
}
