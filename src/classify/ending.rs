//! Follows an ending that is a field, such as `finish_reason`.
//!
//! This sees every event of a stream, so one is walked only if a search for the key says that it
//! may matter.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::json;
use crate::policy::{ClosingField, Step, StreamRules};

/// The key that tells apart the items under a `*`, which may each come in events of their own.
const INDEX: &str = "index";
static INDEX_KEY: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(INDEX));

/// The alternative answers of one stream, a bit for each. Those past 127 share a bit.
#[derive(Default)]
pub(super) struct Endings {
    begun: u128,
    ended: u128,
    has_failed: bool,
}

impl Endings {
    pub fn read(&mut self, data: &[u8], stream: &StreamRules) {
        for ClosingField { path, key } in &stream.closing_fields {
            let may_end = key.as_ref().is_none_or(|key| may_hold(data, key, b'n'));
            if may_end || may_hold(data, &INDEX_KEY, b'0') {
                self.walk(data, path, &stream.error_endings);
            }
        }
    }

    pub fn are_all_in(&self) -> bool {
        (self.begun | 1) & !self.ended == 0
    }

    /// Whether an answer has ended with one of `error_endings`.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    fn walk(&mut self, data: &[u8], field: &[Step], error_endings: &[Finder]) {
        let each = field.iter().position(|step| *step == Step::Each);
        let (to_items, in_item) = field.split_at(each.map_or(0, |at| at + 1));
        json::find(data, to_items, &mut |item| {
            let index = each.and_then(|_| json::member(&item, INDEX));
            let index = index.and_then(|it| str::from_utf8(&it).ok()?.parse::<u32>().ok());
            let bit = 1 << index.unwrap_or(0).min(u128::BITS - 1);
            self.begun |= bit;
            json::find(&item, in_item, &mut |value| {
                if !matches!(&*value, b"" | b"false") {
                    self.ended |= bit;
                    self.has_failed |= error_endings.iter().any(|it| *it.needle() == *value);
                }
            });
        });
    }
}

/// Whether a whole answer in JSON ends with one of `error_endings`.
pub(super) fn is_failed(data: &[u8], stream: &StreamRules) -> bool {
    let mut endings = Endings::default();
    if stream.error_endings.iter().any(|word| word.find(data).is_some()) {
        endings.read(data, stream);
    }
    endings.has_failed
}

/// Whether `key` occurs, at any depth, with a value that does not begin with `usual`.
fn may_hold(data: &[u8], key: &Finder, usual: u8) -> bool {
    key.find_iter(data).any(|at| {
        let rest = data[at + key.needle().len()..].strip_prefix(b"\"").unwrap_or_default();
        let value = rest.trim_ascii_start().strip_prefix(b":").unwrap_or_default();
        value.trim_ascii_start().first().is_some_and(|&first| first != usual)
    })
}
