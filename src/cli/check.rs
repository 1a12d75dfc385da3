//! `seawall check`

use std::path::PathBuf;

use crate::policy::Inspection;

#[derive(clap::Args)]
pub struct Args {
    /// A policy file, or a folder of them
    path: PathBuf,
    /// Print the policy with every layer applied and secrets masked
    #[arg(long)]
    print: bool,
    /// Pass over values that need an unset variable or a missing PEM file, as in a pipeline
    #[arg(long)]
    without_secrets: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut inspection = Inspection::new(&args.path, args.without_secrets)?;
    super::print(if args.print { inspection.resolved()? } else { "ok\n".into() })
}
