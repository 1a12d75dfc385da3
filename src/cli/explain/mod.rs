//! `seawall explain`

mod exchange;

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use humantime::format_duration;
use serde_json::json;

use self::exchange::{Exchange, RequestLine};
use crate::{
    policy::{Class, Inspection, suggest},
    resend::{self, Explanation, Obstacle},
};

const MAX_INPUT: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct ExplainArgs {
    /// A policy file, or a folder of them
    path: PathBuf,
    /// The upstream that answered
    upstream: String,
    /// Saved `curl -i` output, or JSON lines with `request` and `response`; - reads stdin
    file: PathBuf,
    /// The call that got the answer, such as "GET /v1/models" [default: the file's, or "POST /"]
    #[arg(long, short, value_name = "METHOD PATH")]
    request: Option<RequestLine>,
    /// Print a line of JSON for each exchange
    #[arg(long)]
    json: bool,
}

pub fn run(args: &ExplainArgs) -> anyhow::Result<()> {
    // Nothing is sent, so no secret is needed.
    let inspection = Inspection::new(&args.path, true)?;
    let policy = &inspection.policy;
    let upstream = policy.upstream(&args.upstream).with_context(|| {
        let names = policy.upstreams.iter().map(|upstream| &*upstream.name);
        format!("there is no upstream {:?}; {}", args.upstream, suggest(&args.upstream, names))
    })?;
    let exchanges = read(&args.file)
        .and_then(|bytes| exchange::parse(&bytes))
        .with_context(|| args.file.display().to_string())?;

    let mut notes = Vec::from_iter(inspection.absent_secrets());
    if args.request.is_none() && exchanges.iter().any(|exchange| exchange.request.is_none()) {
        notes.push("the file names no request, so `POST /` is assumed; see --request".into());
    }
    notes.iter().try_for_each(|note| writeln!(io::stderr(), "note: {note}"))?;

    let reports = exchanges.into_iter().map(|Exchange { request, response }| {
        let request = args.request.clone().or(request).unwrap_or_default().into_request();
        let found = resend::explain(upstream, &request, &response);
        if args.json { as_json(&found) } else { as_text(&found) }
    });
    super::print(reports.collect::<Vec<_>>().join(if args.json { "" } else { "\n" }))
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let input: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    input.take(MAX_INPUT + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_INPUT, "the file is over {} MiB", MAX_INPUT >> 20);
    Ok(bytes)
}

fn as_json(found: &Explanation) -> String {
    let report = json!({
        "class": found.class,
        "rule": found.rule.as_ref().map(|rule| &rule.name),
        "resend": found.resend.is_ok(),
        "wait_ms": found.wait.map(|wait| wait.as_millis() as u64),
        "route": found.route.name,
    });
    format!("{report}\n")
}

fn as_text(found: &Explanation) -> String {
    let rule = found.rule.as_deref();
    let remember = rule.and_then(|rule| rule.remember.as_ref()).map(|remember| {
        let by = remember.by.iter().map(|selector| format!(", {selector}")).collect::<String>();
        let lasts =
            remember.lasts.map_or("a few seconds".into(), |it| format_duration(it).to_string());
        let after = remember.after;
        format!("for {lasts} from refusal {after}, by credential, method, path{by}")
    });
    let lines = [
        ("route", Some(found.route.name.to_string())),
        ("class", Some(found.class.to_string())),
        ("rule", Some(rule.map_or("none matches", |rule| &rule.name).into())),
        ("resend", Some(resend_in_words(found).into())),
        ("wait", found.wait.map(|wait| format_duration(wait).to_string())),
        ("remember", remember),
    ];
    lines.into_iter().filter_map(|(key, value)| Some(format!("{key:<10}{}\n", value?))).collect()
}

fn resend_in_words(found: &Explanation) -> &'static str {
    match found.resend {
        Ok(()) if !found.processed => "yes: the provider did not act on it",
        Ok(()) if resend::repeat_is_harmless(&found.route, found.effect) => {
            "yes: a repeat does no harm"
        }
        Ok(()) => "yes: `risk_duplicates` is set",
        Err(Obstacle::Final) if found.class == Class::Success => "no need",
        Err(Obstacle::Final) => "no: it would fail again",
        Err(Obstacle::NotRetryable) => "no: another attempt now would not help",
        Err(Obstacle::Unsafe) => "no: the write may have happened",
        Err(Obstacle::Attempts) => "no: it is safe, but retries are off",
        Err(Obstacle::Wait) => "no: it is safe, but only a queued call would wait so long",
    }
}
