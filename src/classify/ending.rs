//! Follows an ending that is a field, such as `finish_reason`.
//!
//! This sees every event of a stream, so one is walked only if a search for the key says that it
//! may matter.

use memchr::memmem;

use super::json;
use crate::policy::Step;

/// The key that tells apart the items under a `*`, which may each come in events of their own.
const INDEX: &str = "index";

/// The alternative answers of one stream, a bit for each. Those past 127 share a bit.
#[derive(Default)]
pub(super) struct Endings {
    begun: u128,
    ended: u128,
}

impl Endings {
    pub fn read(&mut self, data: &[u8], fields: &[Vec<Step>]) {
        let has_other_index = !fields.is_empty() && may_hold(data, INDEX, b'0');
        for field in fields {
            let may_end = match field.last() {
                Some(Step::Key(key)) if key.parse::<usize>().is_err() => may_hold(data, key, b'n'),
                _ => true,
            };
            if may_end || has_other_index {
                self.walk(data, field);
            }
        }
    }

    pub fn are_all_in(&self) -> bool {
        (self.begun | 1) & !self.ended == 0
    }

    fn walk(&mut self, data: &[u8], field: &[Step]) {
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
                }
            });
        });
    }
}

/// Whether `key` occurs, at any depth, with a value that does not begin with `usual`.
fn may_hold(data: &[u8], key: &str, usual: u8) -> bool {
    memmem::find_iter(data, key).any(|at| {
        let rest = data[at + key.len()..].strip_prefix(b"\"").unwrap_or_default();
        let value = rest.trim_ascii_start().strip_prefix(b":").unwrap_or_default();
        value.trim_ascii_start().first().is_some_and(|&first| first != usual)
    })
}
