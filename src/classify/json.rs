//! Finds fields in JSON text without building a tree.
//!
//! A parser would do, but this runs on every call to find one short field behind megabytes of
//! prompt, and on bodies that were cut short. So values off the path are skipped, not validated;
//! a search ends at its field, so the first of two equal keys wins; and recursion follows the
//! selector, never the document. Where safety depends on the answer, use [`find_strictly`].

use std::{borrow::Cow, iter::from_fn, ops::Range};

use memchr::memchr;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{skip, without_mark};
use crate::policy::Step;

/// Takes each value found: a string decoded, anything else as written. Nulls are left out.
pub type Visit<'v, 'a> = &'v mut dyn FnMut(Cow<'a, [u8]>);

/// Visits the values at `path`. Returns false if the text broke off before the search was over.
pub(super) fn find<'a>(text: &'a [u8], path: &[Step], visit: Visit<'_, 'a>) -> bool {
    JsonCursor::new(text).walk(path, false, visit).is_some()
}

/// Takes each value found, as written. Nulls are left out. `None` ends the search.
pub(super) type Check<'c, 'a> = &'c mut dyn FnMut(&'a [u8]) -> Option<()>;

/// Checks the values at `path`. Gives `None` if one fails, or if another parser might find others:
/// the text is not one whole object or array, or a key on the way is repeated or escaped.
pub(super) fn find_strictly<'a>(text: &'a [u8], path: &[Step], check: Check<'_, 'a>) -> Option<()> {
    let mut cursor = JsonCursor::new(text);
    matches!(cursor.peek()?, b'{' | b'[').then_some(())?;
    cursor.walk_strictly(path, check)?;
    cursor.peek().is_none().then_some(())
}

/// Whether `text` is one object or array, to its end.
pub(super) fn is_whole(text: &[u8]) -> bool {
    find_strictly(text, &[], &mut |_| Some(())).is_some()
}

/// Whether `text` is an object in which each key that is not null passes, as written.
pub(super) fn all_keys(text: &[u8], passes: impl Fn(&[u8]) -> bool) -> bool {
    let mut cursor = JsonCursor::new(text);
    let mut walk = || {
        cursor.expect(b'{')?;
        while let Some(key) = cursor.next_key()? {
            (cursor.value()? == b"null" || passes(key.get(1..key.len() - 1)?)).then_some(())?;
        }
        Some(())
    };
    walk().is_some()
}

/// Each key of an object with its quotes, and its value, both as written.
pub(super) fn entries(text: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut cursor = JsonCursor::new(text);
    let is_object = cursor.expect(b'{').is_some();
    from_fn(move || is_object.then(|| Some((cursor.next_key()??, cursor.value()?)))?)
}

/// The value of a top-level key.
pub(super) fn member<'a>(text: &'a [u8], name: &str) -> Option<Cow<'a, [u8]>> {
    decoded(entries(text).find(|(key, _)| is_key(key, name))?.1)
}

/// The item of a one-item array.
pub(super) fn only_item(text: &[u8]) -> Option<&[u8]> {
    let mut cursor = JsonCursor::new(text);
    cursor.expect(b'[')?;
    let item = cursor.value()?;
    cursor.expect(b']').map(|()| item)
}

/// Where the top-level members of one text are. However many fields are asked for, by however many
/// readers, that level is scanned only once.
#[derive(Default)]
pub struct Outline(Mutex<Scanned>);

#[derive(Default)]
struct Scanned {
    /// Where each key so far is, and where its value starts.
    members: SmallVec<[(Range<usize>, usize); 8]>,
    is_exhausted: bool,
}

impl Outline {
    /// `text` must be the same each time.
    pub(super) fn find<'a>(&self, text: &'a [u8], path: &[Step], visit: Visit<'_, 'a>) {
        let text = without_mark(text);
        if let [Step::Key(name), rest @ ..] = path
            && JsonCursor::new(text).peek() == Some(b'{')
        {
            let mut scanned = self.0.lock();
            if let Some(at) = scanned.locate(text, name) {
                drop(scanned);
                JsonCursor { text, at }.walk(rest, false, visit);
                return;
            }
            if scanned.is_exhausted {
                return;
            }
        }
        find(text, path, visit);
    }
}

impl Scanned {
    /// Past this many keys, a search starts afresh rather than take more memory.
    const MAX_MEMBERS: usize = 64;

    fn locate(&mut self, text: &[u8], name: &str) -> Option<usize> {
        let is_it = |key: &Range<usize>| text.get(key.clone()).is_some_and(|it| is_key(it, name));
        if let Some(&(_, at)) = self.members.iter().find(|(key, _)| is_it(key)) {
            return Some(at);
        }
        while !self.is_exhausted && self.members.len() < Self::MAX_MEMBERS {
            let Some((key, at)) = self.next_member(text) else {
                self.is_exhausted = true;
                break;
            };
            self.members.push((key.clone(), at));
            if is_it(&key) {
                return Some(at);
            }
        }
        None
    }

    fn next_member(&self, text: &[u8]) -> Option<(Range<usize>, usize)> {
        let mut cursor = JsonCursor { text, at: 0 };
        match self.members.last() {
            Some(&(_, at)) => {
                cursor.at = at;
                cursor.value()?;
            }
            None => cursor.expect(b'{')?,
        }
        let key = cursor.next_key()??;
        let start = key.as_ptr().addr() - text.as_ptr().addr();
        Some((start..start + key.len(), cursor.at))
    }
}

/// Its methods return `None` where the text is broken or cut short.
struct JsonCursor<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> JsonCursor<'a> {
    fn new(text: &'a [u8]) -> Self {
        Self { text: without_mark(text), at: 0 }
    }

    /// Follows `path` into the next value. With `to_end`, leaves the cursor behind that value.
    fn walk(&mut self, path: &[Step], to_end: bool, visit: Visit<'_, 'a>) -> Option<()> {
        let Some((step, rest)) = path.split_first() else {
            decoded(self.value()?).into_iter().for_each(visit);
            return Some(());
        };
        let in_object = match self.peek()? {
            b'{' => true,
            b'[' => false,
            _ => return self.value().map(drop),
        };
        self.at += 1;
        for index in 0usize.. {
            let key = if in_object { self.next_key()? } else { self.next_item()? };
            let Some(key) = key else { break };
            match step {
                Step::Each => self.walk(rest, true, visit)?,
                Step::Key(name) if in_object && !is_key(key, name) => drop(self.value()?),
                Step::Key(name) if !in_object && name.parse() != Ok(index) => drop(self.value()?),
                Step::Key(_) => {
                    self.walk(rest, to_end, visit)?;
                    return if to_end { self.leave_container() } else { Some(()) };
                }
            }
        }
        Some(())
    }

    /// Follows `path` through the whole of the next value.
    fn walk_strictly(&mut self, path: &[Step], check: Check<'_, 'a>) -> Option<()> {
        let Some((step, rest)) = path.split_first() else {
            return self.value().and_then(|it| if it == b"null" { Some(()) } else { check(it) });
        };
        let in_object = match self.peek()? {
            b'{' => true,
            b'[' => false,
            _ => return self.value().map(drop),
        };
        self.at += 1;
        let mut was_found = false;
        for index in 0usize.. {
            let key = if in_object { self.next_key()? } else { self.next_item()? };
            let Some(key) = key else { break };
            let is_on_path = match step {
                Step::Each => true,
                Step::Key(name) if in_object => is_key(key, name),
                Step::Key(name) => name.parse() == Ok(index),
            };
            if key.contains(&b'\\') || (is_on_path && was_found) {
                return None;
            }
            if is_on_path {
                was_found = *step != Step::Each;
                self.walk_strictly(rest, check)?;
            } else {
                self.value()?;
            }
        }
        Some(())
    }

    /// The next key with its quotes, leaving the cursor at its value; `None` at the object's end.
    fn next_key(&mut self) -> Option<Option<&'a [u8]>> {
        if !self.has_next(b'}')? {
            return Some(None);
        }
        (self.peek()? == b'"').then_some(())?;
        let key = self.value()?;
        self.expect(b':').map(|()| Some(key))
    }

    /// As `next_key`, for the items of an array, whose keys are empty.
    fn next_item(&mut self) -> Option<Option<&'a [u8]>> {
        Some(self.has_next(b']')?.then_some(&[]))
    }

    fn has_next(&mut self, closer: u8) -> Option<bool> {
        let byte = self.peek()?;
        self.at += usize::from(byte == closer || byte == b',');
        Some(byte != closer)
    }

    /// Steps over the next value, and returns it as written.
    fn value(&mut self) -> Option<&'a [u8]> {
        let first = self.peek()?;
        let start = self.at;
        self.at += 1;
        match first {
            b'"' => self.at = skip::string(self.text, self.at)?,
            b'{' | b'[' => self.leave_container()?,
            b'-' | b'0'..=b'9' | b't' | b'f' | b'n' => {
                // A number at the very end of the text may have lost digits.
                let ends = |byte: &u8| matches!(byte, b',' | b'}' | b']' | ..=b' ');
                self.at += self.text.get(self.at..)?.iter().position(ends)?;
            }
            _ => return None,
        }
        self.text.get(start..self.at)
    }

    fn leave_container(&mut self) -> Option<()> {
        skip::container(self.text, self.at).map(|end| self.at = end)
    }

    fn expect(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.at += 1)
    }

    fn peek(&mut self) -> Option<u8> {
        while self.text.get(self.at)?.is_ascii_whitespace() {
            self.at += 1;
        }
        self.text.get(self.at).copied()
    }
}

pub(super) fn is_key(written: &[u8], name: &str) -> bool {
    let [b'"', inner @ .., b'"'] = written else { return false };
    // Escapes only ever make a key longer than its name, and the two agree up to the first.
    let differs =
        |&(at, byte): &(usize, &u8)| *byte == b'\\' || name.as_bytes().get(at) != Some(byte);
    if inner.len() > name.len()
        && matches!(inner.iter().enumerate().find(differs), Some((_, b'\\')))
    {
        return decoded(written).is_some_and(|key| *key == *name.as_bytes());
    }
    inner == name.as_bytes()
}

/// A string without its quotes and escapes, anything else as written, and `None` for null.
pub(super) fn decoded(written: &[u8]) -> Option<Cow<'_, [u8]>> {
    match written {
        b"null" => None,
        [b'"', inner @ .., b'"'] => {
            let unescaped = memchr(b'\\', inner).and_then(|_| serde_json::from_slice(written).ok());
            Some(unescaped.map_or(inner.into(), |text: String| text.into_bytes().into()))
        }
        _ => Some(written.into()),
    }
}
