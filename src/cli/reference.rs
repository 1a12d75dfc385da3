//! `seawall preset`, `schema` and `completions`: the commands that print what is built in.

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::policy::{preset, schema, suggest};

#[derive(clap::Args)]
pub(super) struct PresetArgs {
    /// The preset to print, as a start for one of your own
    name: Option<String>,
}

pub(super) fn print_preset(args: &PresetArgs) -> anyhow::Result<()> {
    let Some(name) = &args.name else {
        return preset::names().try_for_each(|name| super::print(format!("{name}\n")));
    };
    let unknown = || format!("there is no preset {name:?}; {}", suggest(name, preset::names()));
    super::print(preset::find(name).with_context(unknown)?.yaml)
}

pub(super) fn print_schema() -> anyhow::Result<()> {
    super::print(schema())
}

#[derive(clap::Args)]
pub(super) struct CompletionsArgs {
    /// The shell; unless given, the one in $SHELL
    #[arg(ignore_case = true)]
    shell: Option<Shell>,
}

pub(super) fn print_completions(args: &CompletionsArgs) -> anyhow::Result<()> {
    let Some(shell) = args.shell.or_else(Shell::from_env) else {
        anyhow::bail!("name the shell, as in `seawall completions bash`");
    };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Cli::command(), "seawall", &mut script);
    super::print(script)
}
