//! The digest in words, for a terminal and for Slack.

use serde_json::{Value, json};

use super::week::{Calls, WeeklyDigest, WeeklyError, WeeklyRoute, Weeks};
use crate::{
    cli::client::plain,
    util::words::{counted, grouped, percent},
};

const TITLE: &str = "seawall: the last 7 days";
/// Slack refuses a block of over 3,000 characters.
const MAX_LINE: usize = 200;

pub(super) fn terminal(digest: &WeeklyDigest) -> String {
    let section = |(title, lines): (&str, Vec<String>)| {
        let indented = lines.iter().map(|line| format!("  {}\n", plain(line)));
        format!("\n{title}\n{}", String::from_iter(indented))
    };
    format!("{TITLE}\n{}", String::from_iter(sections(digest).map(section)))
}

/// Labels go in plain-text blocks, where Slack reads no mention, link or markup.
pub(super) fn slack(digest: &WeeklyDigest) -> Value {
    let text = |text: String| json!({ "type": "plain_text", "text": text, "emoji": false });
    let mut blocks = vec![json!({ "type": "header", "text": text(TITLE.into()) })];
    for (title, lines) in sections(digest) {
        let heading = json!({ "type": "mrkdwn", "text": format!("*{title}*") });
        let inert = |line: &String| {
            let line = String::from_iter(plain(line).chars().take(MAX_LINE));
            line.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
        };
        let body = text(Vec::from_iter(lines.iter().map(inert)).join("\n"));
        blocks.extend([heading, body].map(|text| json!({ "type": "section", "text": text })));
    }
    let calls = digest.calls.this_week;
    let summary =
        format!("{TITLE}. {} of {} failed.", grouped(calls.failed), counted(calls.calls, "call"));
    json!({ "text": summary, "blocks": blocks })
}

fn sections(digest: &WeeklyDigest) -> [(&'static str, Vec<String>); 3] {
    [
        ("Week on week", trend(digest.calls)),
        ("Top errors, by attempts", ranked(&digest.top_errors, error)),
        ("Routes that fail most", ranked(&digest.top_routes, route)),
    ]
}

fn ranked<T>(items: &[T], describe: fn(&T) -> String) -> Vec<String> {
    if items.is_empty() {
        return vec!["None.".into()];
    }
    (1..).zip(items).map(|(rank, item)| format!("{rank}. {}", describe(item))).collect()
}

fn trend(Weeks { this_week: now, week_before: before }: Weeks<Calls>) -> Vec<String> {
    let calls = counted(now.calls, "call");
    let failed = format!("{} failed, or {}", grouped(now.failed), percent(now.failed_share()));
    if before.calls == 0 {
        return vec![calls, failed, "Prometheus has no calls for the week before.".into()];
    }
    vec![
        format!("{calls}, {}", change(now.calls, before.calls)),
        format!("{failed}, against {} the week before", percent(before.failed_share())),
    ]
}

fn error(WeeklyError { upstream, rule, class, count }: &WeeklyError) -> String {
    let (now, change) = (grouped(count.this_week), change(count.this_week, count.week_before));
    format!("{upstream} {rule} ({class}): {now}, {change}")
}

fn route(WeeklyRoute { upstream, route, calls }: &WeeklyRoute) -> String {
    let Weeks { this_week: now, week_before: before } = calls;
    let (share, of) = (percent(now.failed_share()), counted(now.calls, "call"));
    let before =
        (before.calls > 0).then(|| format!(", against {}", percent(before.failed_share())));
    format!("{upstream} {route}: {share} of {of}{}", before.unwrap_or_default())
}

fn change(now: u64, before: u64) -> String {
    let share = percent(now.abs_diff(before) as f64 / before.max(1) as f64);
    match now {
        _ if before == 0 => "none the week before".into(),
        _ if now == before => "unchanged".into(),
        _ if now > before => format!("up {share}"),
        _ => format!("down {share}"),
    }
}
