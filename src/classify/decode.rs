//! Decodes a copy of a compressed body, whole or piece by piece, in bounded time and memory.

use std::{
    borrow::Cow,
    io::{self, Write},
    mem,
};

use brotli_decompressor::{BrotliDecompressStream, BrotliResult, BrotliState, StandardAlloc};
use bytes::Bytes;
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderMap, header::CONTENT_ENCODING};

use super::MAX_BODY;

/// 8 MiB, the most that HTTP allows a zstd frame to ask for.
const ZSTD_WINDOW_LOG: u32 = 23;
/// A compressed stream is read while it stays within this many times its size, plus one burst.
const MAX_INFLATION: usize = 500;
/// The most that one chunk of it may inflate to.
const MAX_BURST: usize = 4 << 20;

/// The start of a body as plain text; empty if it cannot be read.
pub(super) fn body<'a>(headers: &HeaderMap, received: &'a [u8]) -> Cow<'a, [u8]> {
    let received = received.get(..MAX_BODY).unwrap_or(received);
    match Decoder::for_answer(headers).map(|mut decoder| decoder.push(received, MAX_BODY)) {
        None => received.into(),
        Some(Ok(text) | Err(DecodeError::Full(text))) => text.into(),
        Some(Err(DecodeError::Unreadable)) => Cow::default(),
    }
}

/// A whole body as plain text; `None` if it cannot be read or comes to more than `limit` bytes.
pub fn whole(headers: &HeaderMap, received: &Bytes, limit: usize) -> Option<Bytes> {
    within(headers, received, limit).map(|text| match text {
        Cow::Borrowed(_) => received.clone(),
        Cow::Owned(text) => text.into(),
    })
}

/// As [`whole`], for as much of a body as has come.
pub(super) fn within<'a>(
    headers: &HeaderMap,
    received: &'a [u8],
    limit: usize,
) -> Option<Cow<'a, [u8]>> {
    match Decoder::for_answer(headers) {
        Some(mut decoder) => decoder.push(received, limit).ok().map(Cow::from),
        None => Some(received.into()),
    }
}

/// A compressed answer as it would be with no encoding, so that several readers need one decoding.
pub struct Decoded {
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Decoded {
    /// `None` if it is not compressed, cannot be read or is too large.
    pub fn of(headers: &HeaderMap, received: &[u8]) -> Option<Box<Self>> {
        let body = Decoder::for_answer(headers)?.push(received, MAX_BODY).ok()?;
        let mut headers = headers.clone();
        headers.remove(CONTENT_ENCODING);
        Some(Box::new(Self { headers, body }))
    }
}

/// Decodes a body of any length as it arrives.
pub struct StreamDecoder {
    decoder: Decoder,
    /// How many more bytes may be decoded.
    room: usize,
}

impl StreamDecoder {
    /// `None` for a plain body.
    pub fn for_answer(headers: &HeaderMap) -> Option<Self> {
        Decoder::for_answer(headers).map(|decoder| Self { decoder, room: MAX_BURST })
    }

    pub fn is_known(&self) -> bool {
        !matches!(self.decoder, Decoder::Unknown)
    }

    /// `None` once the body cannot be read.
    pub fn push(&mut self, chunk: &[u8]) -> Option<Bytes> {
        let earned = chunk.len().saturating_mul(MAX_INFLATION);
        self.room = self.room.saturating_add(earned).min(MAX_BURST);
        let text = self.decoder.push(chunk, self.room).ok()?;
        self.room -= text.len();
        Some(text.into())
    }
}

enum Decoder {
    Gzip(Box<MultiGzDecoder<BoundedOutput>>),
    Deflate(Box<ZlibDecoder<BoundedOutput>>),
    Brotli(Box<Brotli>),
    Zstd(Box<zstd::stream::write::Decoder<'static, BoundedOutput>>),
    Unknown,
}

/// Why a decoder can go no further.
enum DecodeError {
    /// The output passed its limit. This is the part that fitted.
    Full(Vec<u8>),
    Unreadable,
}

impl Decoder {
    /// `None` for a plain body.
    pub fn for_answer(headers: &HeaderMap) -> Option<Self> {
        let output = BoundedOutput::default();
        Some(match &*headers.get(CONTENT_ENCODING)?.as_bytes().to_ascii_lowercase() {
            b"" | b"identity" => return None,
            b"gzip" | b"x-gzip" => Self::Gzip(MultiGzDecoder::new(output).into()),
            b"deflate" => Self::Deflate(ZlibDecoder::new(output).into()),
            b"br" => Self::Brotli(Brotli::new(output).into()),
            b"zstd" => Self::zstd(output).unwrap_or(Self::Unknown),
            _ => Self::Unknown,
        })
    }

    fn zstd(output: BoundedOutput) -> io::Result<Self> {
        let mut decoder = zstd::stream::write::Decoder::new(output)?;
        decoder.window_log_max(ZSTD_WINDOW_LOG)?;
        Ok(Self::Zstd(decoder.into()))
    }

    /// All that can be decoded once `input` has been added, if it is at most `room` bytes.
    pub fn push(&mut self, input: &[u8], room: usize) -> Result<Vec<u8>, DecodeError> {
        match self {
            Self::Gzip(decoder) => run(&mut **decoder, MultiGzDecoder::get_mut, input, room),
            Self::Deflate(decoder) => run(&mut **decoder, ZlibDecoder::get_mut, input, room),
            Self::Brotli(decoder) => run(&mut **decoder, |it| &mut it.output, input, room),
            Self::Zstd(decoder) => run(&mut **decoder, |it| it.get_mut(), input, room),
            Self::Unknown => Err(DecodeError::Unreadable),
        }
    }
}

fn run<D: Write>(
    decoder: &mut D,
    output_of: fn(&mut D) -> &mut BoundedOutput,
    input: &[u8],
    room: usize,
) -> Result<Vec<u8>, DecodeError> {
    output_of(decoder).room = room;
    let result = decoder.write_all(input).and_then(|()| decoder.flush());
    let BoundedOutput { text, room } = mem::take(output_of(decoder));
    match result {
        Ok(()) => Ok(text),
        Err(_) if room == 0 => Err(DecodeError::Full(text)),
        Err(_) => Err(DecodeError::Unreadable),
    }
}

/// Fails once it is full, which stops the decoder that writes to it.
#[derive(Default)]
struct BoundedOutput {
    text: Vec<u8>,
    room: usize,
}

impl Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.room == 0 && !bytes.is_empty() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let taken = bytes.len().min(self.room);
        self.text.extend_from_slice(&bytes[..taken]);
        self.room -= taken;
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The library's own writer accepts windows of a gigabyte; the strict state stops at 16 MiB.
struct Brotli {
    state: BrotliState<StandardAlloc, StandardAlloc, StandardAlloc>,
    output: BoundedOutput,
}

impl Brotli {
    fn new(output: BoundedOutput) -> Self {
        let heap = StandardAlloc::default();
        Self { state: BrotliState::new_strict(heap, heap, heap), output }
    }
}

impl Write for Brotli {
    fn write(&mut self, input: &[u8]) -> io::Result<usize> {
        let mut buffer = [0; 4096];
        let (mut unread, mut read) = (input.len(), 0);
        loop {
            let (mut free, mut written) = (buffer.len(), 0);
            let result = BrotliDecompressStream(
                &mut unread,
                &mut read,
                input,
                &mut free,
                &mut written,
                &mut buffer,
                &mut 0,
                &mut self.state,
            );
            self.output.write_all(&buffer[..written])?;
            match result {
                BrotliResult::ResultFailure => return Err(io::ErrorKind::InvalidData.into()),
                BrotliResult::NeedsMoreOutput => {}
                // It asks for input even while it still has output to give.
                BrotliResult::NeedsMoreInput if free == 0 => {}
                BrotliResult::NeedsMoreInput | BrotliResult::ResultSuccess => return Ok(read),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
