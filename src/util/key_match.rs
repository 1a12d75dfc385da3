//! Finds an idempotency key by what a person knows of it.

use percent_encoding::percent_decode_str;

/// The worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyMatch {
    None,
    /// The key ends with the text, after a separator, as `texts/17` does with a job's id.
    End,
    /// The text is the key, with or without its percent-encoding.
    Whole,
}

impl KeyMatch {
    pub fn of(text: &str, key: &str) -> Self {
        let decoded = percent_decode_str(key).decode_utf8_lossy();
        let compare = |key: &str| match key.strip_suffix(text) {
            _ if text.is_empty() => Self::None,
            Some("") => Self::Whole,
            Some(start) if start.ends_with(['/', ':', '|', '#']) => Self::End,
            _ => Self::None,
        };
        compare(key).max(compare(&decoded))
    }
}

#[cfg(test)]
mod tests {
    use super::{KeyMatch, KeyMatch::*};

    #[test]
    fn a_key_is_known_by_its_decoded_text_or_its_last_part() {
        let texts = ["texts%2Fjob%2017", "texts/job 17", "job 17", "17", "texts", ""];
        let found = texts.map(|text| KeyMatch::of(text, "texts%2Fjob%2017"));
        assert_eq!(found, [Whole, Whole, End, None, None, None]);
    }
}
