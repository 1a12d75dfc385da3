//! Splits a byte stream at the ends of server-sent events, however they fall across chunks.

use std::mem;

use bytes::Bytes;
use memchr::memchr2;

/// The most of one event that is held back.
pub(super) const MAX_EVENT: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Framer {
    /// The start of an unfinished event.
    held: Vec<u8>,
    state: FramerState,
    /// The last byte was a CR, so an LF now ends no further line.
    after_cr: bool,
    /// The unfinished event outgrew `MAX_EVENT`, and flows through.
    overflowed: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum FramerState {
    #[default]
    BetweenEvents,
    /// In a comment between events. It is a keepalive, so its line's end releases it.
    InComment,
    InLine,
    BetweenLines,
}

impl Framer {
    /// Calls `read` with each event that `chunk` finishes, or with the start of one that is too
    /// long to hold. Returns the bytes that can now be forwarded.
    pub fn push(&mut self, chunk: Bytes, mut read: impl FnMut(&[u8])) -> Bytes {
        let mut held = mem::take(&mut self.held);
        let scanned = held.len();
        if scanned > 0 {
            held.extend_from_slice(&chunk);
        }
        let text: &[u8] = if scanned > 0 { &held } else { &chunk };

        let mut released = self.scan(text, scanned, &mut read);
        if !self.overflowed && text.len() - released > MAX_EVENT {
            read(&text[released..]);
            self.overflowed = true;
        }
        if self.overflowed {
            released = text.len();
        }

        if scanned > 0 && released == 0 {
            self.held = held;
            return Bytes::new();
        }
        self.held = text[released..].to_vec();
        let mut whole = if scanned > 0 { held.into() } else { chunk };
        whole.truncate(released);
        whole
    }

    /// Returns where the last whole event in `text` ends.
    fn scan(&mut self, text: &[u8], mut at: usize, read: &mut impl FnMut(&[u8])) -> usize {
        let mut start = 0;
        while let Some(&byte) = text.get(at) {
            let was_after_cr = mem::replace(&mut self.after_cr, byte == b'\r');
            at += 1;
            if byte != b'\r' && byte != b'\n' {
                self.state = match self.state {
                    FramerState::BetweenEvents if byte == b':' => FramerState::InComment,
                    FramerState::InComment => FramerState::InComment,
                    _ => FramerState::InLine,
                };
                at = memchr2(b'\r', b'\n', &text[at..]).map_or(text.len(), |length| at + length);
                continue;
            }
            if byte == b'\r' || !was_after_cr {
                if self.state == FramerState::BetweenLines && !self.overflowed {
                    read(&text[start..at]);
                }
                self.state = match self.state {
                    FramerState::InLine => FramerState::BetweenLines,
                    _ => FramerState::BetweenEvents,
                };
            }
            if self.state == FramerState::BetweenEvents {
                (start, self.overflowed) = (at, false);
            }
        }
        start
    }

    pub fn take_held(&mut self) -> Bytes {
        mem::take(&mut self.held).into()
    }

    /// Whether part of an unfinished event has been released.
    pub fn is_mid_event(&self) -> bool {
        self.overflowed
    }
}
