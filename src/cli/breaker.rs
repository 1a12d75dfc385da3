//! `seawall breaker`

use super::client::{AdminArgs, upstream_path};
use crate::{
    admin::upstreams::{SetSwitch, Switched},
    policy::UpstreamMode,
    proxy::Switch,
};

#[derive(clap::Args)]
pub(super) struct BreakerArgs {
    action: Action,
    /// Its name in the policy
    upstream: String,
    #[command(flatten)]
    admin: AdminArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Send nothing: calls fail at once, or fall back
    Open,
    /// Send everything, whatever fails
    Close,
    /// Let the breakers decide again
    Auto,
}

pub(super) fn run(args: &BreakerArgs) -> anyhow::Result<()> {
    let switch = match args.action {
        Action::Open => Switch::Open,
        Action::Close => Switch::Closed,
        Action::Auto => Switch::Auto,
    };
    let path = upstream_path(&args.upstream, "breaker");
    let answer = args.admin.connect()?.post(&path, &SetSwitch { switch })?;
    args.admin.print(answer, |Switched { upstream, switch, mode, shared, .. }| {
        let who = if shared == Some(true) { "The fleet" } else { "This seawall" };
        let or_restart = if shared.is_none() { " or a restart" } else { "" };
        let until = format!("until `seawall breaker auto {upstream}`{or_restart}");
        let done = match switch {
            Switch::Open if mode != UpstreamMode::Enforce => format!(
                "Calls to {upstream} that are only observed STILL GO: set `mode: enforce` to stop them.\n\
                 {who} sends it no enforced call {until}.\n"
            ),
            Switch::Open => format!("{who} sends nothing to {upstream} {until}.\n"),
            Switch::Closed => format!("{who} sends every call to {upstream} {until}.\n"),
            Switch::Auto => format!("The breakers of {upstream} decide for themselves.\n"),
        };
        match shared {
            Some(false) => done + "Redis is away: the other replicas follow when it is back.\n",
            _ => done,
        }
    })
}
