//! The commands, one to a file.

mod breaker;
mod check;
mod client;
mod completions;
mod demo;
mod digest;
mod dlq;
mod explain;
mod forget;
mod health;
mod preset;
mod run;
mod schema;
mod status;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(name = "seawall", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a policy
    Run(run::Args),
    /// Play incidents against a fake provider, with and without seawall
    Demo,
    /// Validate a policy and try its examples
    Check(check::Args),
    /// Say what would become of a saved answer, and by which rule
    Explain(explain::Args),
    /// Show how each upstream is, why, and what seawall is doing about it
    Status(status::Args),
    /// Override an upstream's breakers: the kill switch
    Breaker(breaker::Args),
    /// Drop remembered refusals, or free a stuck idempotency key
    Forget(forget::Args),
    /// List, show, replay and delete dead letters
    Dlq(dlq::Args),
    /// Sum up the week's errors from Prometheus
    Digest(digest::Args),
    /// Exit with 0 if a running seawall is healthy
    Health(health::Args),
    /// List the built-in presets, or print one
    Preset(preset::Args),
    /// Print the JSON Schema of a policy file, for editors
    Schema,
    /// Print completions for a shell
    Completions(completions::Args),
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(args) => run::run(&args),
        Command::Demo => demo::run(),
        Command::Check(args) => check::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Breaker(args) => breaker::run(&args),
        Command::Forget(args) => forget::run(&args),
        Command::Digest(args) => digest::run(&args),
        Command::Dlq(args) => dlq::run(&args),
        Command::Health(args) => health::run(&args),
        Command::Preset(args) => preset::run(&args),
        Command::Schema => schema::run(),
        Command::Completions(args) => completions::run(&args),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    for line in format!("{error:#}").lines() {
        // With stderr gone, the exit code is all that is left to say it with.
        let _ = writeln!(io::stderr(), "error: {line}");
    }
    ExitCode::FAILURE
}

/// Writes to stdout. A reader that has seen enough, such as `head`, is no failure.
fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
