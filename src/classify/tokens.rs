//! How many tokens a prompt holds, by the estimate that providers use to admit it: a quarter of
//! its characters.

use std::sync::LazyLock;

use memchr::{
    memchr,
    memmem::{self, Finder},
};

pub(super) const BYTES_PER_TOKEN: usize = 4;
/// About what an inline image costs, whatever its size.
const TOKENS_PER_ATTACHMENT: usize = 1000;
const MIN_ATTACHMENT: usize = TOKENS_PER_ATTACHMENT * BYTES_PER_TOKEN;

const MARKER: &[u8] = b"\"data";
/// A long text is only sampled, since a pass over megabytes costs as much as sending them. `STRIDE`
/// is short enough that every attachment contains a whole sample.
const SAMPLE: usize = 64;
const STRIDE: usize = MIN_ATTACHMENT - 2 * SAMPLE;
const MAX_READ_WHOLE: usize = 64 << 10;

static ESCAPE: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(br"\u"));

pub(super) fn in_text(body: &[u8]) -> usize {
    let (mut rest, mut bytes) = (body, 0);
    while let Some((before, after)) = split_at_attachment(rest) {
        bytes += text_length(before) + MIN_ATTACHMENT;
        rest = after;
    }
    (bytes + text_length(rest)).div_ceil(BYTES_PER_TOKEN)
}

/// Some SDKs write a character of three bytes as an escape of six.
fn text_length(text: &[u8]) -> usize {
    let count = |text| ESCAPE.find_iter(text).count();
    let escapes = match text.len() {
        ..=MAX_READ_WHOLE => count(text),
        _ => samples(text).map(count).sum::<usize>() * STRIDE / (SAMPLE - 1),
    };
    text.len().saturating_sub(3 * escapes)
}

fn samples(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.chunks(STRIDE).filter_map(|chunk| chunk.get(..SAMPLE))
}

/// Whether some run of samples that look like base64 begins just after a marker.
fn may_hold_attachment(text: &[u8]) -> bool {
    let mut was_dense = false;
    samples(text).enumerate().skip(1).any(|(number, sample)| {
        let is_dense =
            sample.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/\\-_".contains(byte));
        let begins = !std::mem::replace(&mut was_dense, is_dense) && is_dense;
        let before = ((number - 1) * STRIDE).saturating_sub(SAMPLE)..number * STRIDE + SAMPLE;
        begins && memmem::find(&text[before], MARKER).is_some()
    })
}

/// The text before and after the first attachment: a long base64 string, in a `data:` URL or under
/// the key `data`.
fn split_at_attachment(text: &[u8]) -> Option<(&[u8], &[u8])> {
    if text.len() < MIN_ATTACHMENT || (text.len() > MAX_READ_WHOLE && !may_hold_attachment(text)) {
        return None;
    }
    memmem::find_iter(text, MARKER).find_map(|at| {
        let string = match &text[at + MARKER.len()..] {
            [b':', url @ ..] => url,
            [b'"', b':', value @ ..] => value.trim_ascii_start().strip_prefix(b"\"")?,
            _ => return None,
        };
        let (content, after) = string.split_at(memchr(b'"', string)?);
        let is_prose = content.get(..MIN_ATTACHMENT)?.iter().any(|byte| !byte.is_ascii_graphic());
        (!is_prose).then_some((&text[..at], after))
    })
}
