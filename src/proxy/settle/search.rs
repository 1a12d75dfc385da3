//! What is known of one lost write, and whether the provider's list proves that it happened.

use std::{
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue,
    header::{CONTENT_TYPE, DATE},
    uri::PathAndQuery,
};
use indexmap::IndexMap;
use jiff::Timestamp;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::{
    look::{self, Listing, Miss},
    sent::SentWrite,
    source_header, state,
};
use crate::{
    classify::{self, Expected, TemplateValues},
    guard::{ContentWrite, MAX_COMMIT_DELAY},
    policy::{Canned, ContentMatch, SettlePolicy},
    proxy::{Call, headers},
};

/// `{since}` is this long before the send, for a provider whose clock is behind.
const SINCE_MARGIN: Duration = Duration::from_secs(60);
/// Of a larger request, only the short fields are held while it is looked for.
const MAX_HELD: usize = 256 << 10;

pub struct Search {
    /// A copy of the write, which is never sent.
    pub call: Call,
    pub policy: SettlePolicy,
    pub lost_at: Instant,
    sent_at: Instant,
    pub alone_until: Option<Instant>,
    list: PathAndQuery,
    proof: Proof,
    pub content: Option<ContentWrite>,
}

enum Proof {
    Marker(String),
    Content(Expected),
}

impl Search {
    /// `None` if the request has too little to go by.
    pub(super) fn of(call: &Call, write: &SentWrite, policy: &SettlePolicy) -> Option<Self> {
        let body = call.payload.bytes()?;
        let view = call.view();
        let values = TemplateValues {
            marker: write.marker.as_deref(),
            since: wall_time(write.sent_at).checked_sub(SINCE_MARGIN).ok()?,
            ..TemplateValues::of(&view)
        };
        let proof = match &write.marker {
            Some(marker) => Proof::Marker(marker.clone()),
            None if body.len() > MAX_HELD || write.content.is_none() => return None,
            None => Proof::Content(Expected::of(policy.lookup.content.as_ref()?, &values)?),
        };
        let held =
            if body.len() > MAX_HELD { short_fields(body) } else { Bytes::copy_from_slice(body) };
        Some(Self {
            list: policy.lookup.lists.iter().find_map(|list| values.target(list))?,
            call: call.beside(call.method.clone(), call.target.clone(), call.headers.clone(), held),
            policy: policy.clone(),
            lost_at: write.lost_at?,
            sent_at: write.sent_at,
            alone_until: write.alone_until,
            content: write.content,
            proof,
        })
    }

    /// One look, and a second for the whole record if the first finds it.
    pub async fn run(&self) -> Result<Canned, Miss> {
        let lookup = Arc::clone(&self.policy.lookup);
        let listing = look::get(&self.call, &self.list).await?;
        let records = classify::records(&lookup, &listing.body).ok_or(Miss::Hopeless("no_list"))?;
        let found = match (&self.proof, &lookup.marker, self.content.zip(lookup.content.as_ref())) {
            (Proof::Marker(text), Some(marker), content) => {
                let record = records.into_iter().find(|it| classify::has_marker(marker, it, text));
                if let Some((record, (own, content))) = record.as_ref().zip(content)
                    && let Some(id) = own.likeness.id_in(content, record)
                {
                    self.call.route.state.settling.twins.lock().give(&own, id, Instant::now());
                }
                record
            }
            (Proof::Content(expected), _, Some((own, content))) => {
                let made = self.time_made(&listing);
                if made.is_empty() {
                    return Err(Miss::Hopeless("no_proof"));
                }
                let matches =
                    records.into_iter().filter(|it| expected.is_met_by(content, it, &made));
                self.claim(&own, content, matches.collect()).await
            }
            _ => return Err(Miss::Hopeless("no_proof")),
        };
        let listed = found.ok_or(Miss::NotYet(None))?;
        // The write is proved, so the part that the list has is better than no answer.
        let whole =
            lookup.fetch.as_ref().and_then(|it| self.filling(&listed, |with| with.target(it)));
        let record = match whole {
            Some(target) => look::get(&self.call, &target).await.map_or(listed, |it| it.body),
            None => listed,
        };
        let mut headers = HeaderMap::from_iter([source_header()]);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(name) =
            self.call.route.upstream.name.parse().ok().filter(|_| self.call.is_of_pool())
        {
            headers.insert(&headers::UPSTREAM, name);
        }
        let body = self.filling(&record, |with| classify::stand_in(&lookup, with));
        Ok(Canned { status: lookup.status, headers, body })
    }

    fn filling<T>(&self, record: &[u8], fill: impl FnOnce(&TemplateValues) -> T) -> T {
        fill(&TemplateValues { record, ..TemplateValues::of(&self.call.view()) })
    }

    /// Takes the one of the `matches` that can be no other call's.
    async fn claim(
        &self,
        own: &ContentWrite,
        content: &ContentMatch,
        matches: Vec<Bytes>,
    ) -> Option<Bytes> {
        let ids: Vec<u64> =
            matches.iter().map(|it| own.likeness.id_in(content, it)).collect::<Option<_>>()?;
        let state = &self.call.route.state;
        (!ids.is_empty()).then_some(())?;
        // Asked after the list was read, so that they know of every twin that it can show.
        let at_peers = state::twins_at_peers(state, own).await?;
        let mut twins = state.settling.twins.lock();
        let id = twins.only_candidate(own, &ids, &at_peers)?;
        twins.give(own, id, Instant::now());
        matches.into_iter().zip(ids).find_map(|(record, it)| (it == id).then_some(record))
    }

    /// The seconds, by the provider's clock, in which the write's record can have been made.
    fn time_made(&self, listing: &Listing) -> RangeInclusive<i64> {
        let date = listing.headers.get(DATE).and_then(|date| date.to_str().ok());
        let date = date.and_then(|date| httpdate::parse_http_date(date).ok());
        let ours = SystemTime::now() - listing.answered_at.elapsed();
        let theirs = provider_time(ours, date, listing.answered_at - listing.asked_at);
        let second = |at: Instant, clock: SystemTime| {
            let then = Timestamp::try_from(clock - (listing.answered_at - at));
            then.unwrap_or_default().as_second()
        };
        let last = second(self.lost_at, theirs).saturating_add_unsigned(MAX_COMMIT_DELAY.as_secs());
        // A twin that the earlier process sent after that is known to nobody.
        let alone = self.alone_until.map(|at| second(at, date.unwrap_or(ours)) - 1);
        second(self.sent_at, theirs)..=alone.map_or(last, |alone| alone.min(last))
    }
}

fn short_fields(object: &[u8]) -> Bytes {
    let mut fields: IndexMap<String, &RawValue> =
        serde_json::from_slice(object).unwrap_or_default();
    fields.retain(|name, value| name.len() + value.get().len() <= MAX_HELD / 64);
    fields.truncate(64);
    serde_json::to_vec(&fields).unwrap_or_default().into()
}

fn wall_time(at: Instant) -> Timestamp {
    Timestamp::now().checked_sub(at.elapsed()).unwrap_or_default()
}

/// The provider's time when an answer came. Our own clock is finer, so it stands unless the answer's
/// `Date`, which is in whole seconds and was written during `round_trip`, shows it to be off.
fn provider_time(ours: SystemTime, date: Option<SystemTime>, round_trip: Duration) -> SystemTime {
    let fits = |date: &SystemTime| {
        ours.duration_since(*date).is_ok_and(|later| later < round_trip + Duration::from_secs(1))
    };
    date.filter(|date| !fits(date)).unwrap_or(ours)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_providers_date_overrules_a_clock_that_is_off() {
        let at = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
        let theirs = |ours, date: Option<u64>| {
            provider_time(at(ours), date.map(at), Duration::from_millis(50))
        };
        assert_eq!(theirs(100_700, Some(100_000)), at(100_700));
        assert_eq!(theirs(100_700, None), at(100_700));
        assert_eq!(theirs(100_700, Some(400_000)), at(400_000));
        assert_eq!(theirs(100_700, Some(90_000)), at(90_000));
    }
}
