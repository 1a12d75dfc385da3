//! Follows a write on a route with a `lookup` through its sends, and starts its inquiry.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{
    Request,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Inquiry, search::Search};
use crate::{
    classify::{self, Likeness, TemplateValues},
    guard::ContentWrite,
    policy::{Class, Effect, SettlePolicy},
    proxy::{Body, Call, attempt::Attempt, headers},
    store::{LostSend, Time},
    upstream::RequestBody,
};

/// A call's part in settling. It is empty for most.
#[derive(Default)]
pub struct CallSettling {
    write: Mutex<Option<Box<SentWrite>>>,
    /// Shared with the forms that the call takes at spares and members.
    inquiry: OnceLock<Arc<OnceLock<Inquiry>>>,
}

pub(super) struct SentWrite {
    pub marker: Option<String>,
    marked_body: Option<Bytes>,
    /// Present if the lookup matches by content.
    pub content: Option<ContentWrite>,
    /// When the first send that may have been carried out began, and when the last one ended.
    pub sent_at: Instant,
    pub lost_at: Option<Instant>,
    is_on_wire: bool,
    /// For a write of an earlier process, until when that knew it to have no twin.
    pub alone_until: Option<Instant>,
}

impl CallSettling {
    pub fn of_relayed(origin: &Self) -> Self {
        Self { inquiry: Arc::clone(origin.slot()).into(), ..Self::default() }
    }

    fn slot(&self) -> &Arc<OnceLock<Inquiry>> {
        self.inquiry.get_or_init(Arc::default)
    }
}

impl SentWrite {
    fn new(call: &Call, policy: &SettlePolicy) -> Self {
        let (lookup, view, sent_at) = (&policy.lookup, call.view(), Instant::now());
        // Under a provider's key, a repeat must have the same body as the first call.
        let marker = lookup.marker.as_ref().filter(|_| policy.marks && !call.repeat_is_harmless());
        let marked = marker.and_then(|marker| {
            let text = headers::unique_key().to_str().ok()?.to_owned();
            Some((classify::marked(&view, marker, &text)?.into(), text))
        });
        let (marked_body, marker) = marked.unzip();
        let content = lookup.content.as_ref().map(|content| ContentWrite {
            number: fastrand::u64(1..),
            likeness: Likeness::of(lookup, content, &TemplateValues::of(&view)),
            sent_at,
        });
        let (lost_at, alone_until) = (None, None);
        Self { marker, marked_body, content, sent_at, lost_at, is_on_wire: false, alone_until }
    }
}

impl Call {
    fn settle_policy(&self) -> Option<&SettlePolicy> {
        let is_for =
            |paths: &[String]| paths.is_empty() || paths.iter().any(|it| it == self.target.path());
        let policy = self.route.policy.settle.as_ref();
        policy.filter(|it| {
            !self.is_look && is_for(&it.lookup.only_for) && self.effect() == Effect::Write
        })
    }

    fn with_write<T>(&self, change: impl FnOnce(&mut SentWrite) -> T) -> Option<T> {
        let policy = self.settle_policy()?;
        let mut write = self.settling.write.lock();
        Some(change(write.get_or_insert_with(|| SentWrite::new(self, policy).into())))
    }

    /// For a send that is about to be made. Adds the marker, if it is to have one.
    pub(in crate::proxy) fn begin_write(&self, request: &mut Request<RequestBody>) {
        self.with_write(|write| {
            write.is_on_wire = true;
            if write.lost_at.is_none() {
                write.sent_at = Instant::now();
            }
            if let Some(content) = &mut write.content {
                content.sent_at = write.sent_at;
                self.route.state.settling.twins.lock().begin(content);
            }
            if let Some(marked) = &write.marked_body {
                request.headers_mut().remove(TRANSFER_ENCODING);
                request.headers_mut().insert(CONTENT_LENGTH, marked.len().into());
                *request.body_mut() = RequestBody::Whole(marked.clone());
            }
        });
    }

    /// For every attempt that has ended.
    pub(in crate::proxy) fn end_write(&self, attempt: &Attempt) {
        let Some(policy) = &self.route.policy.settle else { return };
        let (mut slot, now) = (self.settling.write.lock(), Instant::now());
        let Some(write) = slot.as_mut().filter(|write| write.is_on_wire) else { return };
        write.is_on_wire = false;
        let twins = &self.route.state.settling.twins;
        if attempt.verdict.class == Class::Success {
            if let Some((own, content)) = write.content.zip(policy.lookup.content.as_ref()) {
                let answer = attempt.result.as_ref().ok().and_then(|answer| match answer.body() {
                    Body::Whole(body) => {
                        classify::decode_whole(answer.headers(), body, classify::MAX_BODY)
                    }
                    _ => None,
                });
                // An earlier send may have made a second record.
                let answer = answer.filter(|_| write.lost_at.is_none());
                let record = answer.and_then(|it| own.likeness.id_in(content, &it));
                twins.lock().end(&own, record, now);
            }
            *slot = None;
        } else if attempt.verdict.processed {
            write.lost_at = Some(now);
        } else if let Some(own) = write.content.filter(|_| write.lost_at.is_none()) {
            twins.lock().withdraw(&own);
        }
    }

    /// For a call that will be sent no more. If it may have been carried out, the looks begin.
    pub(in crate::proxy) fn begin_inquiry(&self) {
        let Some(policy) = &self.route.policy.settle else { return };
        let Some(mut write) = self.settling.write.lock().take() else { return };
        let Some(lost_at) = write.is_on_wire.then(Instant::now).or(write.lost_at) else { return };
        write.lost_at = Some(lost_at);
        if let Some(own) = &write.content {
            self.route.state.settling.twins.lock().end(own, None, lost_at);
        }
        let history = self.history();
        let goes_again =
            self.is_round() && history.allows(&self.destination(), self.began.elapsed());
        if write.is_on_wire || history.is_unknown() && !goes_again {
            self.search_for(&write, policy);
        }
    }

    fn search_for(&self, write: &SentWrite, policy: &SettlePolicy) {
        if let Some(inquiry) = Search::of(self, write, policy).and_then(Inquiry::begin) {
            self.watched.iter().for_each(|watched| watched.await_record(&inquiry));
            self.settling.slot().get_or_init(|| inquiry);
        }
    }

    /// For a call that has ended or been left: the search for its write, if there is one.
    pub fn inquiry(&self) -> Option<Inquiry> {
        self.begin_inquiry();
        self.settling.inquiry.get()?.get().cloned()
    }

    /// What another process would need to look for the send that is about to be made, or was lost.
    pub fn lost_send(&self, now: Time) -> Option<LostSend> {
        self.with_write(|write| {
            let sent_at = if write.lost_at.is_some() { write.sent_at } else { Instant::now() };
            let twins = self.route.state.settling.twins.lock();
            let is_alone =
                write.lost_at.is_some() && write.content.is_some_and(|own| !twins.has_twin(&own));
            LostSend {
                sent_at: now.minus(sent_at.elapsed()),
                lost_at: write.lost_at.map_or(now, |at| now.minus(at.elapsed())),
                marker: write.marker.clone(),
                alone_until: is_alone.then_some(now),
            }
        })
    }

    /// Goes on with the looks of a process that has ended.
    pub fn resume_inquiry(&self, lost: &LostSend, now: Time) -> Option<Inquiry> {
        let policy = self.settle_policy()?;
        let instant = |time: Time| Instant::now().checked_sub(now.since(time));
        let mut write = SentWrite::new(self, policy);
        (write.sent_at, write.lost_at) = (instant(lost.sent_at)?, Some(instant(lost.lost_at)?));
        write.marker.clone_from(&lost.marker);
        write.alone_until = lost.alone_until.and_then(instant);
        let sent_at = write.sent_at;
        let content = write.content.filter(|_| write.alone_until.is_some());
        write.content = content.map(|own| ContentWrite { sent_at, ..own });
        if let Some((own, lost_at)) = write.content.zip(write.lost_at) {
            self.route.state.settling.twins.lock().end(&own, None, lost_at);
        }
        self.search_for(&write, policy);
        self.inquiry()
    }
}

/// A caller that leaves takes its call with it, perhaps with a send on the wire.
impl Drop for Call {
    fn drop(&mut self) {
        self.begin_inquiry();
    }
}
