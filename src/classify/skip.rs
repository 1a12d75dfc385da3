//! Finds where a JSON string, object or array ends, 64 bytes at a time.
//!
//! Each block becomes masks with one bit for each byte, so that the scan need not stop at every
//! escaped quote in prose, short string in a tool schema or digit in an array.

use std::iter::successors;

use wide::{u8x16, u8x64};

const BLOCK: usize = 64;
/// Set in a square bracket, this bit makes it a brace.
const CURLY: u8 = b'{' ^ b'[';

/// The position after the closing quote, given the one after the opening quote.
pub(super) fn string(text: &[u8], mut at: usize) -> Option<usize> {
    // Most strings that are asked about are keys, which are short and have no escapes.
    if let Some(&start) = text.get(at..)?.first_chunk() {
        let is = |byte| u8x16::from_array(start).simd_eq(u8x16::splat(byte));
        let first = (is(b'"') | is(b'\\')).to_bitmask().trailing_zeros() as usize;
        if start.get(first) == Some(&b'"') {
            return Some(at + first + 1);
        }
    }
    loop {
        let quotes = unescaped_quotes(text, at, block_at(text, at)?);
        if let Some(closing) = bits(quotes).next() {
            return Some(at + closing + 1);
        }
        at = past_prose(text, at + BLOCK);
    }
}

/// The position after the closing bracket, given the one after the opening bracket.
pub(super) fn container(text: &[u8], mut at: usize) -> Option<usize> {
    let (mut depth, mut in_string) = (1usize, false);
    loop {
        let block = block_at(text, at)?;
        let strings = prefix_xor(unescaped_quotes(text, at, block));
        let quoted = if in_string { !strings } else { strings };
        let curly = block | u8x64::splat(CURLY);
        let opening = mask(curly, b'{');
        for bit in bits((opening | mask(curly, b'}')) & !quoted) {
            depth = if opening >> bit & 1 == 1 { depth + 1 } else { depth - 1 };
            if depth == 0 {
                return Some(at + bit + 1);
            }
        }
        in_string = quoted >> (BLOCK - 1) == 1;
        at = if in_string { past_prose(text, at + BLOCK) } else { at + BLOCK };
    }
}

/// Within a string, skips the blocks that have no unescaped quote and no escaped backslash.
fn past_prose(text: &[u8], mut at: usize) -> usize {
    if text.get(at - 1) == Some(&b'\\') {
        return at;
    }
    let (quote, backslash) = (u8x64::splat(b'"'), u8x64::splat(b'\\'));
    while let Some(bytes) = text.get(at - 1..at + BLOCK)
        && let (Some(&before), Some(&block)) = (bytes.first_chunk(), bytes.last_chunk())
    {
        let escaped = u8x64::from_array(before).simd_eq(backslash);
        // A backslash where the byte before is one, and a quote everywhere else.
        let unusual = quote ^ (escaped & (quote ^ backslash));
        if u8x64::from_array(block).simd_eq(unusual).any() {
            break;
        }
        at += BLOCK;
    }
    at
}

/// The 64 bytes from `at`, padded with zeros at the end of the text.
#[inline(always)]
fn block_at(text: &[u8], at: usize) -> Option<u8x64> {
    let rest = text.get(at..)?;
    Some(u8x64::from_array(rest.first_chunk().copied().unwrap_or_else(|| {
        let mut last = [0; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        last
    })))
}

#[inline(always)]
fn unescaped_quotes(text: &[u8], at: usize, block: u8x64) -> u64 {
    let (quotes, after_backslash) = (mask(block, b'"'), mask(block, b'\\') << 1);
    // A quote after two backslashes, or in the block's first two bytes, needs its backslashes
    // counted.
    let (after_two, first_two) = (after_backslash & (after_backslash << 1), 0b11);
    let doubtful = quotes & (after_two | first_two);
    let unescaped = bits(doubtful).filter(|bit| !escapes_next(&text[..at + bit]));
    unescaped.fold(quotes & !after_backslash & !doubtful, |all, bit| all | 1 << bit)
}

fn escapes_next(text: &[u8]) -> bool {
    text.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1
}

fn mask(block: u8x64, byte: u8) -> u64 {
    block.simd_eq(u8x64::splat(byte)).to_bitmask()
}

/// Sets the bits from the first set bit up to the second, from the third up to the fourth, and so on.
fn prefix_xor(edges: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(edges, |bits, shift| bits ^ bits << shift)
}

/// The positions of the set bits, lowest first.
fn bits(mask: u64) -> impl Iterator<Item = usize> {
    let left = successors(Some(mask), |left| Some(left & left.wrapping_sub(1)));
    left.take_while(|&left| left != 0).map(|left| left.trailing_zeros() as usize)
}
