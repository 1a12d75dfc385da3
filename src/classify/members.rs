//! Finds a JSON object's members by their colons, with no need of the text before them.
//!
//! Inside a string every quote is escaped, so `"name":` can only be a key. How deep that key lies
//! follows from the brackets that close after it.

use memchr::memchr_iter;

use super::skip;

pub(super) struct Member<'t> {
    text: &'t [u8],
    colon: usize,
    /// All the text before the key's closing quote.
    before: &'t [u8],
}

/// Also gives some colons within strings, which have no name.
pub(super) fn members(text: &[u8]) -> impl DoubleEndedIterator<Item = Member<'_>> {
    memchr_iter(b':', text).filter_map(move |colon| {
        Some(Member { text, colon, before: text[..colon].trim_ascii_end().strip_suffix(b"\"")? })
    })
}

impl<'t> Member<'t> {
    pub fn is_named(&self, name: &str) -> bool {
        let Some(start) = self.before.len().checked_sub(name.len()) else { return false };
        let (earlier, key) = self.before.split_at(start);
        earlier.ends_with(b"\"") && key == name.as_bytes() && !earlier.ends_with(b"\\\"")
    }

    /// The value, and all that follows it.
    pub fn rest(&self) -> &'t [u8] {
        self.text[self.colon + 1..].trim_ascii_start()
    }

    /// The value with its quotes, if it is a string.
    pub fn string(&self) -> Option<&'t [u8]> {
        let rest = Some(self.rest()).filter(|rest| rest.starts_with(b"\""))?;
        rest.get(..skip::string(rest, 1)?)
    }

    /// How many objects hold it. `None` if an array does too, other than one around the whole text.
    pub fn depth(&self) -> Option<usize> {
        let (mut at, mut depth) = (self.colon + 1, 0);
        loop {
            at = skip::container(self.text, at)?;
            let (closed, rest) = self.text.split_at_checked(at)?;
            let goes_on = matches!(rest.trim_ascii_start(), [b',' | b'}' | b']', ..]);
            if closed.ends_with(b"]") {
                return (!goes_on).then_some(depth);
            }
            depth += 1;
            if !goes_on {
                return Some(depth);
            }
        }
    }
}
