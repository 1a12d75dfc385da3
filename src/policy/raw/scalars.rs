//! Numbers, durations and words, as people type them.

use std::{num::NonZeroU32, path::PathBuf, sync::Arc, time::Duration};

use bytesize::ByteSize;
use serde_json::{Value as Json, json};
use strum::VariantNames;

use super::{
    read::{FromYaml, OFF, ON, Scalar},
    reader::Reader,
    schema::{Definitions, or_words},
};
use crate::policy::{
    model::{Class, Effect, ErrorStyle, Handler, Mode, Secret, Timeout, Unit},
    problem::suggest,
    yaml::tree::{Node, same_key},
};

pub(super) fn text_or_number() -> Json {
    json!({ "type": ["string", "number"] })
}

impl Scalar for String {
    const EXPECTED: &str = "text";

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn json_schema() -> Json {
        json!({ "type": ["string", "number", "boolean"] })
    }
}

impl Scalar for Secret {
    const EXPECTED: &str = "text";

    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.contains(char::is_control) {
            return Err("expected one line of text; leave the key out to go without".into());
        }
        Ok(Self::new(text))
    }
}

impl FromYaml for PathBuf {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = reader.text(node, "a path")?;
        Some(reader.path(node, text.trim()))
    }

    fn schema(_: &mut Definitions) -> Json {
        json!({ "type": "string" })
    }
}

impl Scalar for bool {
    const EXPECTED: &str = "true or false";

    fn parse(text: &str) -> Result<Self, String> {
        let among = |words: &[&str]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
        if among(ON) || among(OFF) { Ok(among(ON)) } else { Err(Self::unexpected()) }
    }

    fn json_schema() -> Json {
        or_words(None, json!([true, false, "on", "off"]))
    }
}

/// The name of a route, a rule or an example. It must be valid in a header and a metric label.
#[derive(Clone)]
pub struct Identifier(pub Arc<str>);

impl Scalar for Identifier {
    const EXPECTED: &str = "a name of up to 100 ASCII letters, digits, spaces and _ - . : /";

    fn parse(text: &str) -> Result<Self, String> {
        let fits = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.:/ ".contains(&b));
        let fits = fits && (1..=100).contains(&text.len());
        fits.then(|| Self(text.into())).ok_or_else(Self::unexpected)
    }

    fn json_schema() -> Json {
        text_or_number()
    }
}

#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum RateLimitScope {
    Fleet,
    Replica,
}

fn word(text: &str, words: &[&'static str]) -> Result<&'static str, String> {
    let found = words.iter().copied().find(|word| same_key(text, word));
    found.ok_or_else(|| format!("{{value}} is unknown; {}", suggest(text, words.iter().copied())))
}

macro_rules! words {
    ($($type:ty: $words:expr),* $(,)?) => {$(
        impl Scalar for $type {
            const EXPECTED: &str = "a word";

            fn parse(text: &str) -> Result<Self, String> {
                word(text, $words)?.parse().map_err(|_| Self::unexpected())
            }

            fn json_schema() -> Json {
                or_words(None, json!($words))
            }
        }
    )*};
}

const LEVELS: &[&str] = &["error", "warn", "info", "debug", "trace"];

words! {
    Class: <Class as VariantNames>::VARIANTS,
    Effect: Effect::VARIANTS,
    ErrorStyle: ErrorStyle::VARIANTS,
    Handler: Handler::VARIANTS,
    Mode: Mode::VARIANTS,
    RateLimitScope: RateLimitScope::VARIANTS,
    Unit: Unit::VARIANTS,
    tracing::Level: LEVELS,
}

/// Takes `10_000`, `10,000` and the `1e+06` of templates, but not `10.000`: 10 or 10,000?
fn whole_number(text: &str) -> Option<u32> {
    let mut groups = text.split([',', '_', ' ']).skip(1);
    let looks_grouped = text.split_once('.').is_some_and(|(_, decimals)| decimals.len() == 3);
    if looks_grouped || !groups.all(|group| group.len() == 3) {
        return None;
    }
    let number: f64 = text.replace([',', '_', ' '], "").parse().ok()?;
    (number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(&number)).then_some(number as u32)
}

const BILLION: u32 = 1_000_000_000;

#[derive(Clone, Copy)]
pub struct BoundedCount<const MIN: u32 = 1, const MAX: u32 = BILLION>(pub u32);

impl<const MIN: u32, const MAX: u32> Scalar for BoundedCount<MIN, MAX> {
    const EXPECTED: &str = "a whole number";

    fn parse(text: &str) -> Result<Self, String> {
        let count = whole_number(text).filter(|count| (MIN..=MAX).contains(count));
        count
            .map(Self)
            .ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}, found {{value}}"))
    }

    fn json_schema() -> Json {
        json!({ "type": ["integer", "string"], "minimum": MIN, "maximum": MAX })
    }
}

#[derive(Clone, Copy)]
pub struct Multiplier(pub f64);

impl Scalar for Multiplier {
    const EXPECTED: &str = "a number from 1 to 100, such as 1.5";

    fn parse(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().filter(|number| (1.0..=100.0).contains(number));
        number.map(Self).ok_or_else(Self::unexpected)
    }

    fn json_schema() -> Json {
        text_or_number()
    }
}

/// From 0 to 1.
#[derive(Clone, Copy)]
pub struct Fraction(pub f64);

impl Scalar for Fraction {
    const EXPECTED: &str = "a share from 0% to 100%";

    fn parse(text: &str) -> Result<Self, String> {
        let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |n| (n.trim_end(), 100.0));
        let value: f64 = number.parse().map_err(|_| Self::unexpected())?;
        if whole == 1.0 && (value > 1.0 || number == "1") {
            return Err(
                "{value} could be a percentage or a factor; write it with %, as in 25%".into()
            );
        }
        (0.0..=whole).contains(&value).then_some(Self(value / whole)).ok_or_else(Self::unexpected)
    }

    fn json_schema() -> Json {
        json!({ "type": ["string", "number"], "minimum": 0, "maximum": 1 })
    }
}

/// A duration that may be zero.
#[derive(Clone, Copy)]
pub struct Delay(pub Duration);

impl Scalar for Delay {
    const EXPECTED: &str = "a duration such as 500ms, 30s, 5m or 1h";

    fn parse(text: &str) -> Result<Self, String> {
        let is_number = |text: &str| text.trim().parse::<f64>().is_ok_and(f64::is_finite);
        if is_number(text) && text != "0" {
            return Err("{value} needs a unit: ms, s, m, h or d".into());
        }
        if text.strip_suffix('M').is_some_and(is_number) {
            return Err("{value} could be minutes or months; write m for minutes".into());
        }
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(duration) if duration <= Timeout::NEVER => Ok(Self(duration)),
            Ok(_) => Err("{value} is over the limit of 365 days".into()),
            Err(_) => Err(Self::unexpected()),
        }
    }

    fn json_schema() -> Json {
        json!({ "type": ["string", "integer"], "minimum": 0, "maximum": 0 })
    }
}

impl Scalar for Duration {
    const EXPECTED: &str = Delay::EXPECTED;

    fn parse(text: &str) -> Result<Self, String> {
        let Delay(duration) = Delay::parse(text)?;
        if duration < Duration::from_millis(1) {
            return Err("{value} is too short: the least is 1ms, and `off` is no limit".into());
        }
        Ok(duration)
    }
}

#[derive(Clone, Copy)]
pub struct Rate {
    pub count: NonZeroU32,
    pub period: Duration,
}

impl Scalar for Rate {
    const EXPECTED: &str = "a rate such as 100/s, 6000/min or 5/10s";

    fn parse(text: &str) -> Result<Self, String> {
        let halves = text.split_once('/').or_else(|| text.split_once(" per "));
        let (count, period) = halves.ok_or_else(Self::unexpected)?;
        let count = whole_number(count.trim()).and_then(NonZeroU32::new).ok_or(
            "{value} needs a whole number above 0 before the slash; one in two seconds is 1/2s",
        )?;
        let period = period.trim();
        let one = if period.starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
        let period = <Duration as Scalar>::parse(&format!("{one}{period}")).map_err(
            |_| "{value} needs a period after the slash: s, min, h, day, or such as 10s",
        )?;
        if (period / count.get()).is_zero() {
            return Err("{value} is over the limit of a billion a second".into());
        }
        Ok(Self { count, period })
    }
}

/// Bytes, between bounds that are in KiB.
#[derive(Clone, Copy)]
pub struct BoundedSize<const MIN: u64, const MAX: u64>(pub u64);

impl<const MIN: u64, const MAX: u64> Scalar for BoundedSize<MIN, MAX> {
    const EXPECTED: &str = "a size such as 64KiB or 32MiB";

    fn parse(text: &str) -> Result<Self, String> {
        let size: ByteSize = text.parse().map_err(|_| Self::unexpected())?;
        let (min, max) = (ByteSize::kib(MIN), ByteSize::kib(MAX));
        if !(min..=max).contains(&size) {
            return Err(format!("expected a size from {min} to {max}, found {{value}}"));
        }
        Ok(Self(size.as_u64()))
    }

    fn json_schema() -> Json {
        text_or_number()
    }
}
