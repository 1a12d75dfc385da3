//! Puts a report's figures into sentences. They claim only what was seen: an observed call would
//! have been retried, and nobody knows whether that would have succeeded.

use super::model::{Did, Figures, Limit, Section, StatedLimit};
use crate::{
    policy::Unit,
    telemetry::{Rescue, Tally, Would},
    util::words::{counted, grouped},
};

pub(super) fn sections(figures: &Figures) -> Vec<Section> {
    let would = figures.would.iter().filter_map(|(&would, &tally)| would_have(would, tally));
    let Tally { calls, succeeded } = figures.client_retries;
    let retries = (calls > 0).then(|| {
        let calls = counted(calls, "call");
        format!(
            "SDK or app retries: {calls} repeated one that had just failed, and {} succeeded.",
            grouped(succeeded)
        )
    });
    let seen = retries.into_iter().chain(figures.limits.iter().map(limit));
    [("did", did(&figures.did)), ("would", would.collect()), ("seen", seen.collect())]
        .into_iter()
        .filter(|(_, sentences)| !sentences.is_empty())
        .map(|(title, sentences)| Section { title: title.into(), sentences })
        .collect()
}

fn did(did: &Did) -> Vec<String> {
    let means = did.rescued.iter().filter(|(_, count)| **count > 0).map(|(by, &count)| {
        let by = match by {
            Rescue::Retry => "a retry",
            Rescue::Wait => "waiting out a throttle",
            Rescue::Hedge => "a hedge",
            Rescue::Failover => "failover",
            Rescue::Settling => "finding the write at the provider",
        };
        format!("{} by {by}", grouped(count))
    });
    let means = format!(": {}", Vec::from_iter(means).join(", "));
    [
        ("Rescued", did.rescued.values().sum(), "call", &*means),
        (
            "Spared",
            did.hopeless_spared,
            "hopeless send",
            ", answering with the provider's own refusal",
        ),
        ("Stopped", did.duplicates_stopped, "repeated write", ""),
        ("Did not resend", did.not_resent, "write", " that may have happened"),
        ("Failed", did.kept_from_failing, "call", " at once, while the breaker was open"),
        ("Gave", did.stand_ins, "failed call", " a stale or default answer"),
        ("Refused", did.refused, "call", " for want of room under a limit"),
    ]
    .into_iter()
    .filter(|(_, count, ..)| *count > 0)
    .map(|(verb, count, noun, rest)| format!("{verb} {}{rest}.", counted(count, noun)))
    .collect()
}

/// Where a call would have been kept back, it says how often the provider served it after all.
fn would_have(would: Would, Tally { calls, succeeded }: Tally) -> Option<String> {
    let (verb, noun, rest) = match would {
        _ if calls == 0 => return None,
        Would::Pass => return None,
        Would::Retry => ("retried", "failed call", ""),
        Would::AnswerFromMemory => ("spared", "hopeless send", ""),
        Would::StopDuplicate => ("stopped", "repeated write", ""),
        Would::ReportUnknown => ("reported", "write", " as of unknown outcome, and not resent"),
        Would::Wait => ("held", "call", " in line"),
        Would::FailFast => ("failed", "call", " at once, with the breaker open"),
        Would::Refuse => ("refused", "call", " for a limit or a key"),
        Would::TimeOut => ("timed out", "call", ""),
    };
    let served = match would {
        Would::Retry | Would::ReportUnknown => String::new(),
        _ if succeeded == 0 => " The provider served none.".into(),
        _ => format!(" The provider served {}.", grouped(succeeded)),
    };
    Some(format!("Would have {verb} {}{rest}.{served}", counted(calls, noun)))
}

fn limit(Limit { route, throttles, accepted_per_second, stated }: &Limit) -> String {
    let place = if route == "default" { String::new() } else { format!(" on {route}") };
    let rate = accepted_per_second.map(|it| format!(", and meanwhile accepted {it:.1} a second"));
    let stated = stated.iter().map(|StatedLimit { limit, unit }| match unit {
        Unit::Requests => counted(*limit, "request"),
        Unit::Tokens => counted(*limit, "token"),
        Unit::OutputTokens => counted(*limit, "output token"),
    });
    let stated = stated.reduce(|all, next| format!("{all} and {next}"));
    format!(
        "The provider throttled {}{place}{}.{}",
        counted(*throttles, "send"),
        rate.unwrap_or_default(),
        stated.map(|it| format!(" It gives its limit as {it}.")).unwrap_or_default()
    )
}
