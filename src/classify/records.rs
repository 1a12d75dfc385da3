//! Reads a provider's list of records, and picks those that a write may have made.

use std::{hash::Hasher, ops::RangeInclusive, str};

use bytes::Bytes;
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use memchr::memmem;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use siphasher::sip::SipHasher13;

use super::{
    TemplateValues,
    template::{first, unless_required},
};
use crate::{
    policy::{ContentMatch, Lookup, Marker, Template},
    util::Digest,
};

/// Of a number, since a phone number may be written with or without its prefix.
const DIGITS_COMPARED: usize = 8;
/// Of a text, since every write pays for the comparison and only a lost one gains by it.
const LETTERS_COMPARED: usize = 2048;

/// A coarse hash of where a write is listed, and of each field by which it is matched. It has no
/// personal data to keep, and errs towards calling two writes alike: a provider may tidy a text.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Likeness {
    list: u32,
    /// Zero for a field that the request lacks, which the provider may fill with anything.
    fields: [u32; ContentMatch::MAX_CONDITIONS],
}

/// What the record of one write must hold: for each condition, the values that meet it.
pub struct Expected(Vec<Vec<String>>);

impl Likeness {
    pub fn of(lookup: &Lookup, content: &ContentMatch, values: &TemplateValues) -> Self {
        let path = lookup.lists.iter().find_map(|list| values.text(&list.path).ok());
        let path = path.unwrap_or_default();
        // One list may be served in several formats.
        let stem = path.rsplit_once('.').filter(|(_, format)| !format.contains('/'));
        let list = coarse_hash(0, stem.map_or(&path, |(stem, _)| stem), usize::MAX);
        let mut fields = [0; ContentMatch::MAX_CONDITIONS];
        for (hash, condition) in fields.iter_mut().zip(&content.conditions) {
            let mut used = condition.values.iter().flat_map(Template::fields);
            let value = used.find_map(|field| values.get(field));
            *hash = value.map_or(0, |value| coarse_hash(list, &value, DIGITS_COMPARED));
        }
        Self { list, fields }
    }

    /// Whether the record of one could be taken for the other's.
    pub fn is_twin_of(&self, other: &Self) -> bool {
        let mut pairs = self.fields.iter().zip(&other.fields);
        self.list == other.list && pairs.all(|(a, b)| a == b || *a == 0 || *b == 0)
    }

    /// The id of a record in this write's list, or in the answer to it.
    pub fn id_in(&self, content: &ContentMatch, record: &[u8]) -> Option<u64> {
        let id = first(record, &content.id)?;
        Some(Digest::of([&self.list.to_le_bytes()[..], &id]).0 as u64)
    }
}

/// Of the first ASCII letters and digits, or for a number its last `digits`. Never zero.
fn coarse_hash(salt: u32, text: &str, digits: usize) -> u32 {
    let kept = text.bytes().filter(u8::is_ascii_alphanumeric).map(|it| it.to_ascii_lowercase());
    let kept = Vec::from_iter(kept.take(LETTERS_COMPARED));
    let is_number = kept.iter().all(u8::is_ascii_digit);
    let mut hasher = SipHasher13::new_with_keys(salt.into(), 0);
    hasher.write(&kept[if is_number { kept.len().saturating_sub(digits) } else { 0 }..]);
    (hasher.finish() as u32).max(1)
}

impl Expected {
    /// `None` if the request lacks something that a match needs.
    pub fn of(content: &ContentMatch, values: &TemplateValues) -> Option<Self> {
        let mut all = Vec::new();
        for condition in &content.conditions {
            let filled = condition.values.iter().map(|value| unless_required(values.text(value)));
            let filled: Vec<Option<String>> = filled.collect::<Option<_>>()?;
            all.push(filled.into_iter().collect::<Option<_>>().unwrap_or_default());
        }
        // A request with none of the fields would match any record.
        let mut used =
            content.conditions.iter().flat_map(|it| &it.values).flat_map(Template::fields);
        used.any(|field| values.get(field).is_some()).then_some(Self(all))
    }

    /// `made` is in seconds since 1970. A field that the record lacks counts as empty.
    pub fn is_met_by(
        &self,
        content: &ContentMatch,
        record: &[u8],
        made: &RangeInclusive<i64>,
    ) -> bool {
        let has_content = content.conditions.iter().zip(&self.0).all(|(condition, values)| {
            let mut found = condition.fields.iter().map(|it| first(record, it).unwrap_or_default());
            values.is_empty() || found.any(|found| values.iter().any(|it| it.as_bytes() == &*found))
        });
        let created = || second_of(str::from_utf8(&first(record, &content.created)?).ok()?);
        has_content && created().is_some_and(|second| made.contains(&second))
    }
}

/// From RFC 3339, RFC 2822, or seconds since 1970.
fn second_of(time: &str) -> Option<i64> {
    let written =
        time.parse::<Timestamp>().or_else(|_| DateTimeParser::new().parse_timestamp(time));
    written.map(Timestamp::as_second).ok().or_else(|| time.split('.').next()?.parse().ok())
}

/// `None` if the answer is no list of records.
pub fn records(lookup: &Lookup, answer: &Bytes) -> Option<Vec<Bytes>> {
    let list = first(answer, &lookup.items)?;
    let records: Vec<&RawValue> = serde_json::from_slice(&list).ok()?;
    Some(records.iter().map(|record| Bytes::copy_from_slice(record.get().as_bytes())).collect())
}

pub fn has_marker(marker: &Marker, record: &[u8], text: &str) -> bool {
    first(record, &marker.found_in).is_some_and(|it| memmem::find(&it, text.as_bytes()).is_some())
}

/// The body that stands in for the lost reply.
pub fn stand_in(lookup: &Lookup, values: &TemplateValues) -> Bytes {
    match &lookup.answer {
        Some(template) => values.json(template).to_string().into(),
        None => Bytes::copy_from_slice(values.record),
    }
}
