//! `seawall completions`

use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Args {
    /// The shell; unless given, the one in $SHELL
    #[arg(ignore_case = true)]
    shell: Option<Shell>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let Some(shell) = args.shell.or_else(Shell::from_env) else {
        anyhow::bail!("name the shell, as in `seawall completions bash`");
    };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Cli::command(), "seawall", &mut script);
    super::print(script)
}
