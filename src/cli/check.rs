//! `seawall check`

use std::{
    io::{self, Write},
    path::PathBuf,
};

use humantime::format_duration;

use crate::{
    policy::{Example, Inspection, Upstream},
    resend,
    util::words::counted,
};

#[derive(clap::Args)]
pub struct CheckArgs {
    /// A policy file, or a folder of them
    path: PathBuf,
    /// Print the policy with every layer applied and secrets masked
    #[arg(long)]
    print: bool,
    /// Pass over values that need an unset variable or a missing PEM file, as in a pipeline
    #[arg(long)]
    without_secrets: bool,
}

pub fn run(args: &CheckArgs) -> anyhow::Result<()> {
    let mut inspection = Inspection::new(&args.path, args.without_secrets)?;
    let changes = inspection.try_examples(mismatch)?;
    let notes = inspection.notes().into_iter().chain(changes);
    let mut report: String = notes.map(|note| format!("note: {note}\n")).collect();

    let upstreams = &inspection.policy.upstreams;
    let examples = upstreams.iter().map(|upstream| upstream.examples.len() as u64).sum();
    let (upstreams, examples) =
        (counted(upstreams.len() as u64, "upstream"), counted(examples, "example"));
    report += &format!("ok: {upstreams}, {examples}\n");
    if args.print {
        super::print(inspection.resolved()?)?;
        Ok(io::stderr().write_all(report.as_bytes())?)
    } else {
        super::print(report)
    }
}

fn mismatch(upstream: &Upstream, example: &Example) -> Option<String> {
    let found = resend::explain(upstream, &example.request, &example.response);
    let expected = &example.expect;
    let rule = found.rule.as_ref().map(|rule| &*rule.name);
    let wait = |wait: Option<_>| wait.map(|wait| format_duration(wait).to_string());
    let fields = [
        ("class", Some(expected.class.to_string()), Some(found.class.to_string())),
        ("rule", expected.rule.clone(), rule.map(String::from)),
        (
            "resend",
            expected.resend.filter(|&it| !found.agrees_with(it)).map(|it| it.to_string()),
            Some(found.resend.is_ok().to_string()),
        ),
        ("wait", wait(expected.wait), wait(found.wait)),
    ];
    let differences = fields.into_iter().filter_map(|(key, expected, found)| {
        let (expected, found) = (expected?, found.unwrap_or("none".into()));
        (expected != found).then(|| format!("{key} is {found}, not {expected}"))
    });
    let differences = differences.reduce(|all, next| format!("{all}; {next}"))?;
    let cause = rule.map_or("no rule matches".into(), |rule| format!("by the rule `{rule}`"));
    Some(format!("{differences} ({cause})"))
}
