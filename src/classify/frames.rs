//! The binary framing of events that Smithy specifies: a length, typed headers and a payload, with
//! a CRC-32 after the lengths and another at the end.

use std::mem;

use bytes::{Buf, BufMut, Bytes};
use serde_json::{Value, json};

use super::{event::Event, framer::MAX_EVENT};

/// The two lengths and their checksum.
const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
const STRING: u8 = 7;

#[derive(Default)]
pub(super) struct FrameSplitter {
    /// The start of an unfinished frame.
    held: Vec<u8>,
    /// How much is left of a frame that is too long to hold, and flows through.
    overflow: usize,
}

impl FrameSplitter {
    /// Calls `read` with each event that `chunk` finishes, and returns the bytes that can now be
    /// forwarded. The error holds all that is left of a stream that is not made of frames.
    pub fn push(&mut self, chunk: Bytes, mut read: impl FnMut(Event)) -> Result<Bytes, Bytes> {
        if !self.held.is_empty() {
            self.held.extend_from_slice(&chunk);
            let is_short = |length| self.held.len() < length && length <= MAX_EVENT;
            if self.held.len() < PRELUDE || length(&self.held).is_some_and(is_short) {
                return Ok(Bytes::new());
            }
        }
        let mut text = if self.held.is_empty() { chunk } else { mem::take(&mut self.held).into() };
        let mut at = mem::take(&mut self.overflow);
        while let Some(rest) = text.get(at..).filter(|rest| rest.len() >= PRELUDE) {
            let Some(length) = length(rest) else { return Err(text) };
            if length > rest.len() && length <= MAX_EVENT {
                break;
            }
            read(rest.get(..length).and_then(parse).unwrap_or(Event::of_data(&[])));
            at = at.saturating_add(length);
        }
        self.overflow = at.saturating_sub(text.len());
        self.held = text.get(at..).unwrap_or_default().to_vec();
        text.truncate(at);
        Ok(text)
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether part of an unfinished frame has been released.
    pub fn is_mid_event(&self) -> bool {
        self.overflow > 0
    }
}

/// The length of the frame that `text` begins with, if its prelude is sound.
fn length(text: &[u8]) -> Option<usize> {
    let (mut lengths, sum) = text.get(..PRELUDE)?.split_at(PRELUDE - CHECKSUM);
    let length = (sum == checksum(lengths)).then(|| lengths.get_u32() as usize)?;
    (length >= PRELUDE + CHECKSUM).then_some(length)
}

/// An exception is given as the error event that says the same: `{"error":{"code":…,"message":…}}`.
fn parse(frame: &[u8]) -> Option<Event<'_>> {
    let size = frame.get(4..)?.try_get_u32().ok()? as usize;
    let (headers, payload) = frame.get(PRELUDE..frame.len() - CHECKSUM)?.split_at_checked(size)?;
    let header = |name: &str| find_header(headers, name.as_bytes());
    let Some(code) = header(":exception-type").or_else(|| header(":error-code")) else {
        return Some(Event { name: header(":event-type"), data: payload.into() });
    };
    let fields: Value = serde_json::from_slice(payload).unwrap_or_default();
    let message = fields["message"].as_str().map(str::as_bytes).or(header(":error-message"));
    let [code, message] = [code, message.unwrap_or_default()].map(String::from_utf8_lossy);
    let data = json!({ "error": { "code": code, "message": message } }).to_string();
    Some(Event { name: None, data: data.into_bytes().into() })
}

fn find_header<'h>(mut headers: &'h [u8], wanted: &[u8]) -> Option<&'h [u8]> {
    loop {
        let size = headers.try_get_u8().ok()?;
        let name = headers.split_off(..usize::from(size))?;
        let size = match headers.try_get_u8().ok()? {
            0 | 1 => 0,
            2 => 1,
            3 => 2,
            4 => 4,
            5 | 8 => 8,
            6 | STRING => headers.try_get_u16().ok()?.into(),
            9 => 16,
            _ => return None,
        };
        let value = headers.split_off(..size)?;
        if name == wanted {
            return Some(value);
        }
    }
}

/// A frame on which a client raises the exception `kind`.
pub fn exception(kind: &str, payload: &[u8]) -> Vec<u8> {
    let headers = [
        (":message-type", "exception"),
        (":exception-type", kind),
        (":content-type", "application/json"),
    ];
    frame(&headers, payload)
}

pub(super) fn frame(headers: &[(&str, &str)], payload: &[u8]) -> Vec<u8> {
    let mut block = Vec::new();
    for (name, value) in headers {
        let size = u16::try_from(value.len()).unwrap_or(u16::MAX);
        block.put_u8(name.len() as u8);
        block.put_slice(name.as_bytes());
        block.put_u8(STRING);
        block.put_u16(size);
        block.put_slice(&value.as_bytes()[..size.into()]);
    }
    let mut frame = Vec::new();
    frame.put_u32((PRELUDE + block.len() + payload.len() + CHECKSUM) as u32);
    frame.put_u32(block.len() as u32);
    frame.extend(checksum(&frame));
    frame.extend(block.iter().chain(payload));
    frame.extend(checksum(&frame));
    frame
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM] {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum().to_be_bytes()
}
