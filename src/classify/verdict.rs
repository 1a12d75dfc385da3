//! What an answer means.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE};

use super::{EventScanner, evidence::Evidence, framing, is_padded_json, opening, wait};
use crate::policy::{Canned, Class, Dialect, Route, Rule, Selector, When};

#[derive(Clone, Copy, Debug)]
pub struct ResponseView<'a> {
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    /// As received: it may be compressed, cut short or empty.
    pub body: &'a [u8],
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub class: Class,
    pub rule: Option<Arc<Rule>>,
    /// The provider's hint, else the rule's `wait`. At most `Timeout::NEVER`.
    pub wait: Option<Duration>,
    /// No wait was asked for, and `wait` is only the reset of a limit that is spent.
    pub wait_is_refill: bool,
    /// The provider may have acted.
    pub processed: bool,
    /// Another attempt might succeed. Whether one is safe is for `resend` to say.
    pub retryable: bool,
    /// The provider's own words, for a business error only.
    pub message: Option<String>,
}

impl Verdict {
    const SUCCESS: Self = Self {
        class: Class::Success,
        rule: None,
        wait: None,
        wait_is_refill: false,
        processed: true,
        retryable: false,
        message: None,
    };
}

/// False when the head of an answer settles its class, so that the body can flow at once.
pub fn needs_body(route: &Route, status: StatusCode) -> bool {
    // Settling must know which record each success was given.
    is_failure(status)
        || route.settle.is_some()
        || rules_for(&route.dialect, status).any(|rule| reads_body(&rule.when))
}

pub fn classify(route: &Route, answer: &ResponseView, now: impl Fn() -> SystemTime) -> Verdict {
    judge_answer(route, answer, &now).verdict
}

/// The values of these fields of an answer, or of a stream's first event.
pub fn fields(route: &Route, answer: &ResponseView, selectors: &[Selector]) -> Vec<Vec<u8>> {
    let evidence = Evidence::new(&route.dialect, answer.headers, answer.body);
    evidence.find(selectors).values.iter().map(|value| value.to_vec()).collect()
}

/// A verdict, and the part of its wait that the provider itself asked for.
pub struct Judgement {
    pub verdict: Verdict,
    pub hint: Option<Duration>,
}

impl Judgement {
    pub const SUCCESS: Self = Self { verdict: Verdict::SUCCESS, hint: None };
}

/// Reads a saved answer as the proxy reads a live one.
pub fn judge_whole(route: &Arc<Route>, response: &Canned) -> Judgement {
    let Canned { status, headers, body } = response;
    if status.is_success() && framing(route, headers).is_some() {
        return judge_stream(route, response);
    }
    let is_read = needs_body(route, *status) || is_padded_json(route, headers);
    let body: &[u8] = if is_read { body } else { &[] };
    judge_answer(route, &ResponseView { status: *status, headers, body }, &SystemTime::now)
}

fn judge_stream(route: &Arc<Route>, response: &Canned) -> Judgement {
    let mut scanner = EventScanner::new(Arc::clone(route), &response.headers);
    scanner.push(response.body.clone());
    let (complete, retryable) = (scanner.finish().is_complete, !scanner.has_content());
    match scanner.into_failure() {
        Some(failure) => failure,
        None if complete => Judgement::SUCCESS,
        None => {
            let verdict = Verdict { class: Class::Transient, retryable, ..Verdict::SUCCESS };
            Judgement { verdict, hint: None }
        }
    }
}

fn judge_answer(route: &Route, answer: &ResponseView, now: &dyn Fn() -> SystemTime) -> Judgement {
    if answer.status.is_success() && opening::is_json_error(route, answer.headers, answer.body) {
        return judge_late_error(
            route,
            &Evidence::new(&route.dialect, answer.headers, answer.body),
            now,
        );
    }
    let mut rules = rules_for(&route.dialect, answer.status).peekable();
    if !is_failure(answer.status) && rules.peek().is_none() {
        return Judgement::SUCCESS;
    }
    let evidence = Evidence::new(&route.dialect, answer.headers, answer.body);
    let rule = rules.find(|rule| evidence.meets(&rule.when));
    conclude(route, rule, class_of(answer.status), &evidence, now)
}

/// An error event's only header is the content type of a stream.
pub(super) fn judge_error_event(route: &Route, data: &[u8]) -> Judgement {
    let content_type = HeaderValue::from_static("text/event-stream");
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, content_type)]);
    // With no clock to count from, a clock time reads as a very long wait, never as a short one.
    judge_late_error(route, &Evidence::new(&route.dialect, &headers, data), &|| UNIX_EPOCH)
}

/// An error that follows a good head is read as the status that its code is. If it is none, a rule
/// that reads the body is judged without its own status, and one that does not is passed over.
fn judge_late_error(route: &Route, evidence: &Evidence, now: &dyn Fn() -> SystemTime) -> Judgement {
    let status = evidence.stated_status();
    let applies = |when: &When| {
        when.status.is_empty()
            || status.is_some_and(|status| has_status(when, status))
            || reads_body(when) && (status.is_none() || has_status(when, StatusCode::OK))
    };
    let rule = route.dialect.rules.iter().find(|it| applies(&it.when) && evidence.meets(&it.when));
    conclude(route, rule, status.map_or(Class::Transient, class_of), evidence, now)
}

fn conclude(
    route: &Route,
    rule: Option<&Arc<Rule>>,
    unruled: Class,
    evidence: &Evidence,
    now: &dyn Fn() -> SystemTime,
) -> Judgement {
    let advice = retry_advice(&route.dialect, evidence.headers());
    let class = match rule {
        Some(rule) => rule.class,
        // The provider knows better than its status does that this may pass.
        None if unruled == Class::Permanent && advice == Some(true) => Class::Transient,
        None => unruled,
    };
    if class == Class::Success {
        let verdict = Verdict { rule: rule.cloned(), ..Verdict::SUCCESS };
        return Judgement { verdict, hint: None };
    }
    let found = wait::hint(route, evidence, now);
    let hint = found.map(|hint| hint.wait);
    let verdict = Verdict {
        class,
        rule: rule.cloned(),
        wait: hint.or(rule.and_then(|rule| rule.wait)),
        wait_is_refill: found.is_some_and(|hint| hint.is_refill),
        processed: rule.and_then(|rule| rule.processed).unwrap_or(class == Class::Transient),
        retryable: matches!(class, Class::Transient | Class::Throttled)
            && rule.is_none_or(|rule| rule.retry)
            && advice != Some(false),
        message: if class == Class::Business { evidence.message() } else { None },
    };
    Judgement { verdict, hint }
}

fn retry_advice(dialect: &Dialect, headers: &HeaderMap) -> Option<bool> {
    headers.get(dialect.retry_header.as_ref()?)?.to_str().ok()?.to_ascii_lowercase().parse().ok()
}

fn class_of(status: StatusCode) -> Class {
    match status.as_u16() {
        ..400 => Class::Success,
        429 => Class::Throttled,
        501 | 505 => Class::Permanent,
        408 | 500.. => Class::Transient,
        _ => Class::Permanent,
    }
}

fn is_failure(status: StatusCode) -> bool {
    status.as_u16() >= 400
}

fn rules_for(dialect: &Dialect, status: StatusCode) -> impl Iterator<Item = &Arc<Rule>> {
    let unstated = is_failure(status) || (dialect.errors_in_success && status.is_success());
    dialect.rules.iter().filter(move |rule| match &*rule.when.status {
        [] => unstated,
        _ => has_status(&rule.when, status),
    })
}

fn has_status(when: &When, status: StatusCode) -> bool {
    when.status.iter().any(|range| range.contains(&status.as_u16()))
}

fn reads_body(when: &When) -> bool {
    when.code.is_some()
        || when.message.is_some()
        || when.fields.iter().any(|(field, _)| !matches!(field, Selector::Header(_)))
}
