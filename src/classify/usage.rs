//! Reads how many tokens a call used out of its answer, in bounded memory.
//!
//! A report is searched for from the end of a body or event, where providers put it, so the cost
//! does not grow with the answer. What no report covers is estimated, and counted apart.

use std::ops::Index;

use http::HeaderMap;
use smallvec::SmallVec;
use strum::EnumCount;

use super::{
    StreamDecoder, json,
    members::{Member, members},
    tokens::BYTES_PER_TOKEN,
};
use crate::policy::{CountPaths, Step, UsagePolicy};

/// How much is kept of each end of an answer that passes as it arrives.
const HEAD: usize = 1 << 10;
const TAIL: usize = 32 << 10;
/// Compressed bytes are decoded so many at a time, which bounds what they inflate to.
const DECODE_STEP: usize = 4000;
/// An estimate takes no more of a body for text. What is longer mostly holds images or the like.
const MAX_BODY_AS_TEXT: usize = 64 << 10;
/// Each key of the right name costs a pass over the text after it.
const MAX_CANDIDATES: usize = 16;
/// The keys of a report that are read.
const MAX_COUNTS: usize = 64;

/// No token is of two kinds.
#[derive(Clone, Copy, Debug, EnumCount, strum::VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum TokenKind {
    Input,
    CacheRead,
    CacheWrite,
    Output,
    Reasoning,
    /// In the provider's total, and in none of its other counts.
    Other,
    EstimatedInput,
    EstimatedOutput,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    tokens: [u64; TokenKind::COUNT],
    /// The provider's reports cover the whole call.
    pub is_exact: bool,
}

/// The counts as the provider gives them. In a stream they are running totals.
#[derive(Default)]
struct Counts {
    input: Option<u32>,
    output: Option<u32>,
    cache_read: Option<u32>,
    cache_write: Option<u32>,
    reasoning: Option<u32>,
    total: Option<u32>,
}

/// Takes in either a stream's events or a body's pieces.
#[derive(Default)]
pub struct UsageReader {
    counts: Counts,
    decoder: Option<Box<StreamDecoder>>,
    /// Some of the body could not be decoded, so the rest is only measured.
    is_unreadable: bool,
    head: Vec<u8>,
    /// The end of the body, or of the last event that had a report. It is read only at the end,
    /// since some providers report in every event.
    tail: Vec<u8>,
    /// Of a body, once decoded.
    length: usize,
    /// The bytes under `text_keys` in a stream's events.
    written: usize,
    wrote_since_report: bool,
}

impl Index<TokenKind> for Usage {
    type Output = u64;

    fn index(&self, kind: TokenKind) -> &u64 {
        &self.tokens[kind as usize]
    }
}

impl Usage {
    pub const NONE: Self = Self { tokens: [0; TokenKind::COUNT], is_exact: true };

    pub fn total(&self) -> u64 {
        self.tokens.iter().sum()
    }

    /// Of a whole body. `prompt` estimates the request's tokens.
    pub fn of_body(
        policy: &UsagePolicy,
        headers: &HeaderMap,
        body: &[u8],
        prompt: impl FnOnce() -> u32,
    ) -> Self {
        let mut reader = UsageReader::for_body(headers);
        if reader.decoder.is_some() {
            reader.push_body(body);
        } else {
            reader.counts.read_last(policy, body);
            reader.length = body.len();
            if !reader.counts.has_input() {
                reader.head = body[..body.len().min(HEAD)].to_vec();
            }
        }
        reader.finish(policy, prompt)
    }
}

impl UsageReader {
    pub fn for_body(headers: &HeaderMap) -> Self {
        Self { decoder: StreamDecoder::for_answer(headers).map(Box::new), ..Self::default() }
    }

    pub fn push_body(&mut self, piece: &[u8]) {
        let Some(mut decoder) = self.decoder.take() else { return self.push_plain(piece) };
        for step in piece.chunks(DECODE_STEP) {
            let plain = (!self.is_unreadable).then(|| decoder.push(step)).flatten();
            self.is_unreadable = plain.is_none();
            match plain {
                Some(plain) => self.push_plain(&plain),
                None => self.length += step.len(),
            }
        }
        self.decoder = Some(decoder);
    }

    fn push_plain(&mut self, text: &[u8]) {
        self.length += text.len();
        self.head.extend_from_slice(&text[..text.len().min(HEAD - self.head.len())]);
        self.push_tail(text);
    }

    pub(super) fn push_event(&mut self, policy: &UsagePolicy, data: &[u8]) {
        let mut has_report = false;
        for member in members(data) {
            if policy.text_keys.iter().any(|key| member.is_named(key)) {
                let length = member.string().map_or(0, |quoted| quoted.len() - 2);
                self.written += length;
                self.wrote_since_report |= length > 0;
            }
            has_report = has_report || may_be_report(policy, &member);
        }
        if !has_report {
            return;
        }
        self.wrote_since_report = false;
        // The first report may be the only one to give the input.
        if self.counts.has_input() {
            self.tail.clear();
            self.push_tail(data);
        } else {
            self.counts.read_last(policy, data);
        }
    }

    /// Also for the pieces of an event that is too long to hold.
    pub(super) fn push_tail(&mut self, text: &[u8]) {
        let text = &text[text.len().saturating_sub(TAIL)..];
        if self.tail.len() + text.len() > 2 * TAIL {
            self.tail.drain(..self.tail.len() + text.len() - TAIL);
        }
        self.tail.extend_from_slice(text);
        self.wrote_since_report = false;
    }

    pub fn has_input(&self) -> bool {
        self.counts.has_input()
    }

    pub fn finish(mut self, policy: &UsagePolicy, prompt: impl FnOnce() -> u32) -> Usage {
        self.counts.read_last(policy, &self.tail);
        if !self.counts.has_input() {
            let top_level = policy.reports.iter().filter(|key| key.depth == 1);
            for report in top_level.filter_map(|key| json::member(&self.head, &key.name)) {
                self.counts.read(policy, &report);
            }
        }
        let mut usage = self.counts.split(policy);
        let has_output = self.counts.output.or(self.counts.total).is_some();
        let lacks_output = !policy.text_keys.is_empty() && (!has_output || self.wrote_since_report);
        usage.is_exact = self.counts.has_input() && !lacks_output;
        if policy.estimate && !self.counts.has_input() {
            usage.tokens[TokenKind::EstimatedInput as usize] = prompt().into();
        }
        if policy.estimate && lacks_output {
            // A body that holds no text may be vectors or an image, whose size says nothing.
            let mut first = members(&self.head);
            let is_text = self.is_unreadable
                || first.any(|it| policy.text_keys.iter().any(|key| it.is_named(key)));
            let written = if is_text { self.length.min(MAX_BODY_AS_TEXT) } else { self.written };
            let reported = usage[TokenKind::Output] + usage[TokenKind::Reasoning];
            usage.tokens[TokenKind::EstimatedOutput as usize] =
                ((written / BYTES_PER_TOKEN) as u64).saturating_sub(reported);
        }
        usage
    }
}

fn may_be_report(policy: &UsagePolicy, member: &Member) -> bool {
    policy.reports.iter().any(|key| member.is_named(&key.name)) && member.rest().starts_with(b"{")
}

fn count_at(entries: &[(&[u8], &[u8])], path: &[Step]) -> Option<u32> {
    let [Step::Key(name), inner @ ..] = path else { return None };
    let &(_, value) = entries.iter().find(|(key, _)| json::is_key(key, name))?;
    if inner.is_empty() {
        return count(&json::decoded(value)?);
    }
    let mut found = None;
    json::find(value, inner, &mut |number| found = count(&number));
    found
}

/// A fraction of a token is dropped.
fn count(number: &[u8]) -> Option<u32> {
    let number: f64 = str::from_utf8(number).ok()?.parse().ok()?;
    (0.0..=u32::MAX.into()).contains(&number).then_some(number as u32)
}

impl Counts {
    fn has_input(&self) -> bool {
        self.input.or(self.total).is_some()
    }

    /// Reads the last report in `text`, which may lack its start.
    fn read_last(&mut self, policy: &UsagePolicy, text: &[u8]) {
        let candidates = members(text).rev().filter(|member| may_be_report(policy, member));
        for member in candidates.take(MAX_CANDIDATES) {
            let depth = member.depth();
            let mut keys = policy.reports.iter();
            if keys.any(|key| Some(key.depth) == depth && member.is_named(&key.name)) {
                return self.read(policy, member.rest());
            }
        }
    }

    fn read(&mut self, policy: &UsagePolicy, report: &[u8]) {
        let mut entries = SmallVec::<[_; 8]>::new();
        json::entries(report).take(MAX_COUNTS).for_each(|entry| entries.push(entry));
        let entries = &entries[..];
        let raise = |count: &mut Option<u32>, paths: &CountPaths| {
            *count = paths.iter().find_map(|path| count_at(entries, path)).max(*count);
        };
        raise(&mut self.input, &policy.input);
        raise(&mut self.output, &policy.output);
        raise(&mut self.cache_read, &policy.cache_read);
        raise(&mut self.cache_write, &policy.cache_write);
        raise(&mut self.reasoning, &policy.reasoning);
        raise(&mut self.total, &policy.total);
    }

    /// Takes out of each count what another has too.
    fn split(&self, policy: &UsagePolicy) -> Usage {
        let [mut input, mut output, mut cache_read, mut cache_write, mut reasoning, total] = [
            self.input,
            self.output,
            self.cache_read,
            self.cache_write,
            self.reasoning,
            self.total,
        ]
        .map(|count| u64::from(count.unwrap_or(0)));
        let take_from = |whole: &mut u64, part: &mut u64| {
            *part = (*part).min(*whole);
            *whole -= *part;
        };
        if policy.cache_in_input {
            take_from(&mut input, &mut cache_read);
            take_from(&mut input, &mut cache_write);
        }
        let prompt = input + cache_read + cache_write;
        // Servers that copy another's API differ in this, and their total shows it.
        if policy.reasoning_in_output && total < prompt + output + reasoning {
            take_from(&mut output, &mut reasoning);
        }
        let other = total.saturating_sub(prompt + output + reasoning);
        let tokens = [input, cache_read, cache_write, output, reasoning, other, 0, 0];
        Usage { tokens, is_exact: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::ReportKey;

    fn policy() -> UsagePolicy {
        UsagePolicy {
            reports: vec![ReportKey { name: "usage".into(), depth: 1 }],
            input: vec![vec![Step::Key("in".into())]],
            output: Vec::new(),
            cache_read: Vec::new(),
            cache_write: Vec::new(),
            reasoning: Vec::new(),
            total: Vec::new(),
            cache_in_input: true,
            reasoning_in_output: true,
            estimate: true,
            text_keys: vec!["text".into()],
            model_from: Vec::new(),
            by: Vec::new(),
        }
    }

    #[test]
    fn a_count_is_read_however_json_writes_it() {
        let input = |report: &str| {
            let body = format!(r#"{{"usage":{{{report}}}}}"#);
            Usage::of_body(&policy(), &HeaderMap::new(), body.as_bytes(), || 0)[TokenKind::Input]
        };
        for report in [r#""in":1e3"#, r#""in":1000.9"#, r#""in":"1000""#, r#""\u0069n":1000"#] {
            assert_eq!(input(report), 1000, "{report}");
        }
        for report in [r#""in":-1"#, r#""in":1e10"#, r#""in":"NaN""#, r#""in":"7 or so""#] {
            assert_eq!(input(report), 0, "{report}");
        }
    }

    #[test]
    fn no_text_or_split_hides_the_report_or_fakes_one() {
        let (policy, mut rng) = (policy(), fastrand::Rng::with_seed(1));
        let scraps = ["\"usage\":", "{\"in\":7}", "\"", "\\", "}", "]", ",", ":", "\"text\":"];
        for _ in 0..300 {
            let junk = String::from_iter((0..rng.usize(..400)).map(|_| scraps[rng.usize(..9)]));
            let other = serde_json::json!([junk, { "usage": { "in": 7 }, &junk[..]: 1 }]);
            let body = format!(r#"{{"a":{other},"usage":{{"in":3}},"z":{other}}}"#);
            let mut reader = UsageReader::default();
            body.as_bytes().chunks(rng.usize(1..999)).for_each(|piece| reader.push_body(piece));
            assert_eq!(reader.finish(&policy, || 0)[TokenKind::Input], 3, "{body}");

            // What is not JSON may give any count, but must give one.
            let mut reader = UsageReader::default();
            reader.push_event(&policy, junk.as_bytes());
            assert!(reader.finish(&policy, || 1).total() > 0);
        }
    }
}
