//! Holds a good answer back until its first content, since up to then it can still be replaced.
//!
//! If that takes more than a moment, the caller gets the head and the keep-alives meanwhile, lest
//! its own timers run out.

use std::time::Duration;

use http::response::Parts;
use tokio::time::Instant;

use crate::{
    classify::{self, Framing},
    policy::Timeout,
    proxy::{Call, EarlyHead, streaming_body::StreamingBody},
};

/// A head goes early once the call is this old. It cannot report what happens later, so one that
/// came late still gets `MIN_HEAD_DELAY` for an error to follow it.
const HEAD_DELAY: Duration = Duration::from_secs(2);
const MIN_HEAD_DELAY: Duration = Duration::from_secs(1);
/// An event that has been held for this long is made up for with a blank line, which keeps the
/// connection alive and which, unlike a comment, every SDK skips.
const BLANK_LINE_DELAY: Duration = Duration::from_secs(1);
/// A preamble that still grows after this long is let go, for clients that time events, not bytes.
const MAX_PREAMBLE_TIME: Duration = Duration::from_secs(60);

/// Returns when content or an error has come, the body has ended, or holding it would do harm.
pub async fn wait(call: &Call, head: &mut Parts, flow: &mut StreamingBody) {
    let began = Instant::now();
    let never = began + Timeout::NEVER;
    let Some(early) = call.early_head.as_deref() else {
        return flow.hold(never, is_decided).await;
    };
    if !early.is_committed() {
        flow.hold(head_due(call, began), is_decided).await;
    }
    if !early.is_committed() && (is_decided(flow) || must_show_preamble(call, flow)) {
        return;
    }
    if flow.decode(&mut head.headers) {
        pass_keep_alives(call, early, head, flow, began).await;
        flow.drop_byte_order_mark();
    }
}

/// A write that cannot go again gains nothing by the wait, and its preamble may hold the only id
/// by which the caller can find it.
pub fn must_show_preamble(call: &Call, flow: &StreamingBody) -> bool {
    flow.event_count() > 0 && !call.repeat_is_harmless() && !call.route.policy.retry.risk_duplicates
}

fn is_decided(flow: &StreamingBody) -> bool {
    !flow.is_opening() || flow.held().len() >= classify::MAX_BODY
}

fn head_due(call: &Call, now: Instant) -> Instant {
    let usual = (call.began + HEAD_DELAY).max(now + MIN_HEAD_DELAY);
    let in_time = call.patience().map_or(usual, |patience| now + patience.min(HEAD_DELAY * 2) / 2);
    usual.min(in_time).min(call.deadline()).min(now + call.route.policy.timeout.attempt)
}

async fn pass_keep_alives(
    call: &Call,
    early: &EarlyHead,
    head: &Parts,
    flow: &mut StreamingBody,
    began: Instant,
) {
    let is_timed = call.route.policy.timeout.first_token.is_some();
    let is_text = flow.events().is_some_and(|events| events.framing() == Framing::Text);
    let (mut sifted, mut events, mut blank_line_at) = (0, flow.event_count(), None);
    while !is_decided(flow) && !must_show_preamble(call, flow) {
        early.commit(call, head);
        let now = Instant::now();
        if std::mem::replace(&mut events, flow.event_count()) < flow.event_count() {
            if !is_timed && now >= began + MAX_PREAMBLE_TIME {
                return;
            }
            blank_line_at = blank_line_at.or(is_text.then_some(now + BLANK_LINE_DELAY));
        }
        let keep_alives = flow.take_keep_alives(sifted);
        if !keep_alives.is_empty() {
            blank_line_at = None;
            early.pass(&keep_alives);
        } else if blank_line_at.take_if(|at| *at <= now).is_some() {
            early.pass(b"\n");
        }
        sifted = flow.held().len();
        let has_news = |flow: &StreamingBody| is_decided(flow) || flow.held().len() > sifted;
        flow.hold(blank_line_at.unwrap_or(began + Timeout::NEVER), has_news).await;
    }
}
