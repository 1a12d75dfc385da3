//! W3C trace context (<https://www.w3.org/TR/trace-context/>), and which traces to record.

use http::{HeaderMap, HeaderName, HeaderValue};

pub(super) static TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
pub(super) static TRACESTATE: HeaderName = HeaderName::from_static("tracestate");

const SAMPLED: u8 = 1;
const RANDOM_ID: u8 = 2;
const MAX_STATE: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SpanContext {
    pub trace: u128,
    pub span: u64,
    flags: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sampler {
    pub follows_parent: bool,
    pub ratio: f64,
}

impl SpanContext {
    /// `None` if `traceparent` is absent, repeated or not valid. The trace then starts here.
    pub fn read(headers: &HeaderMap) -> Option<Self> {
        let mut all = headers.get_all(&TRACEPARENT).iter();
        let (Some(only), None) = (all.next(), all.next()) else { return None };
        let mut parts = only.to_str().ok()?.split('-');
        let mut number = |digits: usize| {
            let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            let part = parts.next().filter(|it| it.len() == digits && it.bytes().all(is_digit))?;
            u128::from_str_radix(part, 16).ok()
        };
        let (version, trace, span, flags) = (number(2)?, number(32)?, number(16)?, number(2)?);
        // A later version may add fields.
        let is_whole = version > 0 || parts.next().is_none();
        let context = Self { trace, span: span as u64, flags: flags as u8 };
        (is_whole && version != 0xff && trace != 0 && span != 0).then_some(context)
    }

    pub fn root() -> Self {
        Self { trace: fastrand::u128(1..), span: 0, flags: 0 }.child()
    }

    pub fn child(self) -> Self {
        Self { span: fastrand::u64(1..), flags: self.flags & RANDOM_ID | SAMPLED, ..self }
    }

    pub fn header(self) -> HeaderValue {
        let text = format!("00-{:032x}-{:016x}-{:02x}", self.trace, self.span, self.flags);
        text.try_into().unwrap_or(HeaderValue::from_static(""))
    }
}

/// The `tracestate` to record. A longer one still goes on to the provider.
pub(super) fn state(headers: &HeaderMap) -> Option<String> {
    let parts = headers.get_all(&TRACESTATE).iter().filter_map(|part| part.to_str().ok());
    Some(Vec::from_iter(parts).join(",")).filter(|it| (1..=MAX_STATE).contains(&it.len()))
}

impl Sampler {
    pub fn samples(self, parent: Option<SpanContext>, trace: u128) -> bool {
        // The last seven bytes are the ones that the standard asks to be random.
        const RANGE: u64 = 1 << 56;
        match parent {
            Some(parent) if self.follows_parent => parent.flags & SAMPLED != 0,
            _ => trace as u64 % RANGE < (self.ratio * RANGE as f64) as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: &str = "4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7";

    fn read(values: &[&str]) -> Option<SpanContext> {
        SpanContext::read(
            &values.iter().map(|it| (TRACEPARENT.clone(), it.parse().unwrap())).collect(),
        )
    }

    #[test]
    fn reads_what_the_standard_allows_and_nothing_else() {
        let valid = format!("00-{IDS}-01");
        assert_eq!(read(&[&valid]).unwrap().header(), valid);
        assert_eq!(read(&[&format!("cc-{IDS}-01-more")]), read(&[&valid]));
        assert_eq!(read(&[&valid, &valid]), None);
        for invalid in [
            format!("ff-{IDS}-01"),
            format!("00-{IDS}-01-more"),
            format!("00-{IDS}-+1"),
            format!("00-{IDS}"),
            valid.to_uppercase(),
            valid.replace("00f067aa0ba902b7", &"0".repeat(16)),
            valid.replace("4bf92f3577b34da6a3ce929d0e0e4736", &"0".repeat(32)),
        ] {
            assert_eq!(read(&[&invalid]), None, "{invalid}");
        }
    }

    #[test]
    fn a_child_keeps_the_trace_and_only_the_flags_that_it_knows() {
        let parent = read(&[&format!("00-{IDS}-fe")]).unwrap();
        let child = parent.child();
        assert_eq!((child.trace, child.flags), (parent.trace, SAMPLED | RANDOM_ID));
        assert_ne!(child.span, parent.span);
    }

    #[test]
    fn samples_its_share_unless_it_follows_a_parent() {
        let sampled = |ratio, follows_parent, parent| {
            let (sampler, mut random) =
                (Sampler { follows_parent, ratio }, fastrand::Rng::with_seed(1));
            (0..10_000).filter(|_| sampler.samples(parent, random.u128(..))).count()
        };
        let [yes, no] = ["01", "00"].map(|flags| read(&[&format!("00-{IDS}-{flags}")]));
        assert!((900..1100).contains(&sampled(0.1, true, None)));
        assert_eq!([sampled(0.0, true, yes), sampled(1.0, true, no)], [10_000, 0]);
        assert_eq!([sampled(0.0, false, yes), sampled(1.0, false, no)], [0, 10_000]);
    }
}
