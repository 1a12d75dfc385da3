//! `seawall run`

use std::{path::PathBuf, sync::Arc};

use crate::{
    admin,
    server::{Reloader, Server, Signals, url_of},
    telemetry::{Exporters, log::Log, panics},
};

#[derive(clap::Args)]
pub struct RunArgs {
    /// A policy file, or a folder of them. Without one, the built-in upstreams are served
    path: Option<PathBuf>,
}

pub fn run(args: &RunArgs) -> anyhow::Result<()> {
    let (reloader, policy) = Reloader::load(args.path.clone())?;
    let log = Log::install(policy.log.level)?;
    panics::report_to(Arc::clone(&log));
    let exporters = Exporters::start(policy.sentry_dsn.as_ref())?;
    // Each open call holds two descriptors, and the usual soft limit is 1,024.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(message = "cannot raise the limit on open files", cause = %error);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let signals = Signals::listen()?;
        let (server, admin_port) = Server::start(policy).await?;
        reloader.watch(Arc::clone(&server), Arc::clone(&log))?;
        tokio::spawn(admin::serve(Arc::clone(&server), admin_port));
        announce(&server);
        server.serve_until_signalled(signals).await;
        Ok(())
    });
    runtime.shutdown_background();
    drop(exporters);
    log.flush();
    result
}

fn announce(server: &Server) {
    let (addresses, snapshot) = (&server.addresses, server.proxy.snapshot());
    let width = snapshot.policy.upstreams.iter().map(|up| up.name.len()).max().unwrap_or(0);
    let mut text = String::from("Give each SDK its base URL:\n\n");
    for upstream in &snapshot.policy.upstreams {
        text += &format!("  {:width$}  {}\n", upstream.name, addresses.base_url(upstream));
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
