//! A request's headers, kept in one buffer.
//!
//! hyper consumes the `HeaderMap` that it sends. A copy of one takes an allocation for most names,
//! and is seldom needed: few calls are sent twice.

use std::iter::from_fn;

use http::{HeaderMap, HeaderName, HeaderValue};

const LENGTH: usize = size_of::<usize>();
/// Enough for what SDKs send, without a pass to add it up.
const USUAL_FIELD: usize = 2 * LENGTH + 48;

#[derive(Clone, Debug, Default)]
pub struct PackedHeaders {
    /// For each field: the lengths of its name and value, and then the two.
    fields: Vec<u8>,
    /// A bit for each name. Most names that are looked for are absent, which a clear bit shows.
    names: u64,
}

impl From<&HeaderMap> for PackedHeaders {
    fn from(map: &HeaderMap) -> Self {
        let (mut fields, mut names) = (Vec::with_capacity(map.len() * USUAL_FIELD), 0);
        for (name, value) in map {
            let (name, value) = (name.as_str().as_bytes(), value.as_bytes());
            names |= bit_of(name);
            fields.extend_from_slice(
                [name.len(), value.len()].map(usize::to_ne_bytes).as_flattened(),
            );
            fields.extend_from_slice(name);
            fields.extend_from_slice(value);
        }
        Self { fields, names }
    }
}

impl PackedHeaders {
    pub fn get(&self, name: &HeaderName) -> Option<&[u8]> {
        self.get_all(name).next()
    }

    pub fn get_all<'h>(&'h self, name: &HeaderName) -> impl Iterator<Item = &'h [u8]> {
        let wanted = name.as_str().as_bytes();
        let fields = if self.names & bit_of(wanted) == 0 { &[] } else { &*self.fields };
        read(fields).filter(move |(name, _)| *name == wanted).map(|(_, value)| value)
    }

    pub fn unpack(&self) -> HeaderMap {
        let field = |(name, value)| {
            HeaderName::from_bytes(name).ok().zip(HeaderValue::from_bytes(value).ok())
        };
        read(&self.fields).filter_map(field).collect()
    }
}

fn read(mut fields: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    from_fn(move || {
        let (name_length, rest) = fields.split_first_chunk()?;
        let (value_length, rest) = rest.split_first_chunk()?;
        let (name, rest) = rest.split_at_checked(usize::from_ne_bytes(*name_length))?;
        let (value, rest) = rest.split_at_checked(usize::from_ne_bytes(*value_length))?;
        fields = rest;
        Some((name, value))
    })
}

fn bit_of(name: &[u8]) -> u64 {
    let last = name.last().copied().unwrap_or_default();
    1 << ((3 * name.len() + usize::from(last)) % u64::BITS as usize)
}
