//! The command line.

mod breaker;
mod check;
mod client;
mod demo;
mod digest;
mod dlq;
mod exec;
mod explain;
mod forget;
mod health;
mod reference;
mod report;
mod run;
mod status;
mod unknown;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(name = "seawall", version, about)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Serve a policy
    Run(run::RunArgs),
    /// Run an unchanged app behind seawall
    Exec(exec::ExecArgs),
    /// Play incidents against a fake provider, with and without seawall
    Demo,
    /// Validate a policy and try its examples
    Check(check::CheckArgs),
    /// Say what would become of a saved answer, and by which rule
    Explain(explain::ExplainArgs),
    /// Show how each upstream is, why, and what seawall is doing about it
    Status(status::StatusArgs),
    /// Show what seawall has saved or, when observing, would have
    Report(report::ReportArgs),
    /// Override an upstream's breakers: the kill switch
    Breaker(breaker::BreakerArgs),
    /// Drop remembered refusals, or free a stuck idempotency key
    Forget(forget::ForgetArgs),
    /// List, show, replay and delete dead letters
    Dlq(dlq::DlqArgs),
    /// List, show and resolve writes that may or may not have happened
    Unknown(unknown::UnknownArgs),
    /// Sum up the week's errors from Prometheus
    Digest(digest::DigestArgs),
    /// Exit with 0 if a running seawall is healthy
    Health(health::HealthArgs),
    /// List the built-in presets, or print one
    Preset(reference::PresetArgs),
    /// Print the JSON Schema of a policy file, for editors
    Schema,
    /// Print completions for a shell
    Completions(reference::CompletionsArgs),
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        CliCommand::Run(args) => run::run(&args),
        CliCommand::Exec(args) => match exec::run(&args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        CliCommand::Demo => demo::run(),
        CliCommand::Check(args) => check::run(&args),
        CliCommand::Explain(args) => explain::run(&args),
        CliCommand::Status(args) => status::run(&args),
        CliCommand::Report(args) => report::run(&args),
        CliCommand::Breaker(args) => breaker::run(&args),
        CliCommand::Forget(args) => forget::run(&args),
        CliCommand::Digest(args) => digest::run(&args),
        CliCommand::Dlq(args) => dlq::run(&args),
        CliCommand::Unknown(args) => unknown::run(&args),
        CliCommand::Health(args) => health::run(&args),
        CliCommand::Preset(args) => reference::print_preset(&args),
        CliCommand::Schema => reference::print_schema(),
        CliCommand::Completions(args) => reference::print_completions(&args),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    for line in format!("{error:#}").lines() {
        // If stderr is closed, the exit code still reports the failure.
        let _ = writeln!(io::stderr(), "error: {line}");
    }
    ExitCode::FAILURE
}

/// Writes to stdout. A closed pipe, as with `head`, is not an error.
fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
