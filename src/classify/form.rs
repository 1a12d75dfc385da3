//! Finds fields in query strings and in forms, URL-encoded or multipart.

use std::borrow::Cow;

use memchr::memmem;

use super::{is_type, json::Visit};

pub(super) fn in_body<'a>(
    content_type: Option<&[u8]>,
    body: &'a [u8],
    name: &str,
    visit: Visit<'_, 'a>,
) {
    let Some(content_type) = content_type else {
        return in_pairs(body, name, visit);
    };
    if is_type(content_type, "application/x-www-form-urlencoded") {
        in_pairs(body, name, visit);
    } else if is_type(content_type, "multipart/form-data")
        && let Some(boundary) = parameter(content_type, "boundary")
    {
        in_parts(body, boundary, name, visit);
    }
}

/// Works on bytes, so that two values that are not UTF-8 stay different.
pub(super) fn in_pairs<'a>(text: &'a [u8], name: &str, visit: Visit<'_, 'a>) {
    if text.is_empty() {
        return;
    }
    let mut start = 0;
    for end in memchr::memchr_iter(b'&', text).chain([text.len()]) {
        let pair = &text[start..end];
        start = end + 1;
        // An escaped byte takes three, so a longer key cannot be this name.
        let length = pair.iter().take(3 * name.len() + 1).take_while(|&&byte| byte != b'=').count();
        if *unescaped(&pair[..length]) == *name.as_bytes() {
            visit(unescaped(pair.get(length + 1..).unwrap_or_default()));
        }
    }
}

fn unescaped(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_encoding::percent_decode(text).into();
    }
    let spaced: Vec<u8> = text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
    percent_encoding::percent_decode(&spaced).collect()
}

fn in_parts<'a>(body: &'a [u8], boundary: &[u8], name: &str, visit: Visit<'_, 'a>) {
    let delimiter = [b"\r\n--", boundary].concat();
    let mut start = 0;
    for end in memmem::find_iter(body, &delimiter) {
        let part = &body[start..end];
        start = end + delimiter.len();
        if let Some(head_end) = memmem::find(part, b"\r\n\r\n")
            && part_name(&part[..head_end]) == Some(name.as_bytes())
        {
            visit(part[head_end + 4..].into());
        }
    }
}

fn part_name(head: &[u8]) -> Option<&[u8]> {
    const DISPOSITION: &[u8] = b"content-disposition:";
    let is_disposition = |line: &&[u8]| {
        line.get(..DISPOSITION.len()).is_some_and(|start| start.eq_ignore_ascii_case(DISPOSITION))
    };
    parameter(head.split(|&byte| byte == b'\n').find(is_disposition)?, "name")
}

/// The value of `; name=value` or `; name="value"` in a header.
fn parameter<'h>(header: &'h [u8], name: &str) -> Option<&'h [u8]> {
    header.split(|&byte| byte == b';').find_map(|parameter| {
        let (key, value) = parameter.trim_ascii().split_at_checked(name.len())?;
        match value {
            _ if !key.eq_ignore_ascii_case(name.as_bytes()) => None,
            [b'=', b'"', value @ .., b'"'] | [b'=', value @ ..] => Some(value),
            _ => None,
        }
    })
}
