//! `seawall exec`

mod base_urls;
mod child;
mod environment;

use std::{
    ffi::OsString,
    io::{self, Write},
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::{Command, ExitCode},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use child::Child;
use environment::Environment;
use tokio::task::spawn_blocking;

use super::{
    report,
    run::{raise_file_limit, with_telemetry},
};
use crate::{
    admin, policy,
    server::{Launch, Reloader, Server},
    upstream::{EgressProxies, trust_also},
};

/// As a shell has them.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct ExecArgs {
    /// A policy file, or a folder of them. Without one, the built-in upstreams are served
    path: Option<PathBuf>,
    /// The app and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: &ExecArgs) -> anyhow::Result<ExitCode> {
    let (program, arguments) = args.command.split_first().context("name a command after --")?;
    let (reloader, mut policy) = match &args.path {
        Some(path) => Reloader::load(Some(path.clone())).map(|(it, policy)| (Some(it), policy))?,
        None => (None, policy::parse(include_str!("builtin.yaml"))?),
    };
    let free_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    (policy.listen, policy.admin.listen) = (free_port, free_port);
    // seawall makes the app's calls for it, so it takes the same way out and trusts the same roots.
    trust_also(environment::apps_own_roots());
    let launch = Launch { ca_in_memory: true, egress: apps_egress_proxies()? };

    let ended = with_telemetry(policy, async |policy, log| {
        let (server, admin_port) = Server::start(policy, launch).await?;
        tokio::spawn(admin::serve(Arc::clone(&server), admin_port));
        let environment = Environment::of(&server)?;
        let _ = io::stderr().write_all(environment.notice.as_bytes());
        if server.forward.is_some() {
            hide_memory()?;
        }
        let mut command = Command::new(program);
        command.args(arguments).envs(environment.variables.iter().cloned());
        let mut child = match Child::spawn(&mut command) {
            Ok(child) => child,
            Err(error) => return Ok(Err(error)),
        };
        // Only now, so that the app inherits its own limit and its own handling of SIGHUP.
        raise_file_limit();
        if let Some(Err(cause)) = reloader.map(|it| it.watch(Arc::clone(&server), log)) {
            tracing::warn!(message = "edits of the policy will not apply", %cause);
        }
        tokio::spawn(report::keep_saved(Arc::clone(&server)));
        let (status, child) = spawn_blocking(move || (child.wait(), child)).await?;
        server.stop(Duration::ZERO, spawn_blocking(move || child.interrupted())).await;
        if let Err(cause) = report::save(&server) {
            tracing::warn!(message = "no report is left", cause = format!("{cause:#}"));
        }
        Ok(Ok(status?))
    })?;
    Ok(ended.map_or_else(
        |error| {
            let _ = writeln!(io::stderr(), "error: cannot run {program:?}: {error}");
            let is_missing = error.kind() == io::ErrorKind::NotFound;
            ExitCode::from(if is_missing { NOT_FOUND } else { CANNOT_RUN })
        },
        child::end_like,
    ))
}

fn apps_egress_proxies() -> anyhow::Result<EgressProxies> {
    let egress = EgressProxies::from_environment();
    let urls = egress.http.iter().chain(&egress.https).map(|proxy| proxy.url.expose());
    if urls.filter_map(|url| url.split_once("://")).any(|it| !it.0.eq_ignore_ascii_case("http")) {
        bail!(
            "seawall can go only through an http:// proxy; see HTTPS_PROXY, HTTP_PROXY and ALL_PROXY"
        );
    }
    Ok(egress)
}

/// The app runs as the same user, and could otherwise read the CA's key through `/proc`.
fn hide_memory() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_policy_it_serves_what_run_does_and_intercepts_only_twilio() {
        let own = policy::parse(include_str!("builtin.yaml")).unwrap();
        let names =
            |it: &policy::Policy| Vec::from_iter(it.upstreams.iter().map(|up| up.name.clone()));
        assert_eq!(names(&own), names(&policy::load_from(None, &mut Default::default()).unwrap()));
        assert_eq!(own.intercepted_names(), ["*.twilio.com", "api.twilio.com"]);
    }
}
