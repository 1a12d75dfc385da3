//! `seawall check`

use std::{
    io::{self, Write},
    path::PathBuf,
};

use humantime::format_duration;

use crate::{
    classify,
    policy::{Example, Inspection, Upstream},
};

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
    let changes = inspection.try_examples(mismatch)?;
    let notes = inspection.notes().into_iter().chain(changes);
    let mut report: String = notes.map(|note| format!("note: {note}\n")).collect();

    let upstreams = &inspection.policy.upstreams;
    let examples = upstreams.iter().map(|upstream| upstream.examples.len()).sum();
    let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (upstreams, examples) =
        (counted(upstreams.len(), "upstream"), counted(examples, "example"));
    report += &format!("ok: {upstreams}, {examples}\n");
    if args.print {
        super::print(inspection.resolved()?)?;
        Ok(io::stderr().write_all(report.as_bytes())?)
    } else {
        super::print(report)
    }
}

fn mismatch(upstream: &Upstream, example: &Example) -> Option<String> {
    let found = classify::explain(upstream, &example.request, &example.response);
    let expected = &example.expect;
    let rule = found.rule.as_ref().map(|rule| &*rule.name);
    let wait = |wait: Option<_>| wait.map(|wait| format_duration(wait).to_string());
    let fields = [
        ("class", Some(expected.class.to_string()), Some(found.class.to_string())),
        ("rule", expected.rule.clone(), rule.map(String::from)),
        (
            "resend",
            expected.resend.map(|resend| resend.to_string()),
            Some(found.resend.to_string()),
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
