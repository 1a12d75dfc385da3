//! `seawall run`

use std::{path::PathBuf, sync::Arc};

use super::status::mode_note;
use crate::{
    admin,
    policy::Policy,
    server::{Launch, Reloader, Server, Signals, url_of},
    telemetry::{Exporters, log::Log, panics},
    upstream::LOOPBACK,
};

#[derive(clap::Args)]
pub struct RunArgs {
    /// A policy file, or a folder of them. Without one, the built-in upstreams are served
    path: Option<PathBuf>,
}

pub fn run(args: &RunArgs) -> anyhow::Result<()> {
    let (reloader, policy) = Reloader::load(args.path.clone())?;
    with_telemetry(policy, async |policy, log| {
        raise_file_limit();
        let signals = Signals::listen()?;
        let (server, admin_port) = Server::start(policy, Launch::default()).await?;
        reloader.watch(Arc::clone(&server), log)?;
        tokio::spawn(admin::serve(Arc::clone(&server), admin_port));
        announce(&server);
        server.serve_until_signalled(signals).await;
        Ok(())
    })
}

/// Runs `serve` with the log and the exporters in place, and flushes them after it.
pub(super) fn with_telemetry<T>(
    policy: Policy,
    serve: impl AsyncFnOnce(Policy, Arc<Log>) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let log = Log::install(policy.log.level)?;
    panics::report_to(Arc::clone(&log));
    let exporters = Exporters::start(policy.sentry_dsn.as_ref())?;
    let runtime = super::client::runtime()?;
    let result = runtime.block_on(serve(policy, Arc::clone(&log)));
    runtime.shutdown_background();
    drop(exporters);
    log.flush();
    result
}

/// Each open call holds two descriptors, and the usual soft limit is 1,024.
pub(super) fn raise_file_limit() {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(message = "cannot raise the limit on open files", cause = %error);
    }
}

fn announce(server: &Server) {
    let (addresses, snapshot) = (&server.addresses, server.proxy.snapshot());
    let width = snapshot.policy.upstreams.iter().map(|up| up.name.len()).max().unwrap_or(0);
    let mut text = String::from("Give each SDK its base URL:\n\n");
    for upstream in &snapshot.policy.upstreams {
        let (url, mode) = (addresses.base_url(upstream), mode_note(upstream.mode()));
        text += &format!("  {:width$}  {url}{mode}\n", upstream.name);
    }
    if let Some(files) = server.forward.as_ref().and_then(|forward| forward.trust_files.as_ref()) {
        let (names, url) =
            (snapshot.policy.intercepted_names().join(", "), url_of(addresses.proxy));
        text += &format!("\nOr, for {names}, give the app these variables:\n\n");
        text += &format!("  HTTPS_PROXY={url}\n  HTTP_PROXY={url}\n  NO_PROXY={LOOPBACK}\n");
        text += "  NODE_USE_ENV_PROXY=1\n";
        text.extend(files.variables().map(|(name, file)| format!("  {name}={}\n", file.display())));
    }
    text += &format!("\nStatus page and metrics: {}\n", url_of(addresses.admin));

    let ports =
        Vec::from_iter(addresses.own_ports.iter().map(|(name, port)| format!("{name}={port}")));
    // Nobody need be reading.
    let _ = super::print(text);
    tracing::info!(
        message = "ready",
        version = env!("CARGO_PKG_VERSION"),
        listen = %addresses.proxy,
        admin = %addresses.admin,
        ports = ports.join(","),
    );
}
