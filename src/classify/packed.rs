//! A request's headers, kept in one buffer.
//!
//! hyper consumes the `HeaderMap` that it sends. A copy of one takes an allocation for most names,
//! and is seldom needed: few calls are sent twice.

use std::iter::from_fn;

use http::{HeaderMap, HeaderName, HeaderValue};

/// Enough for what SDKs send, without a pass to add it up.
const USUAL_FIELD: usize = 64;

pub struct PackedHeaders {
    /// For each field: whether it is sensitive, the lengths of its name and value, and the two.
    fields: Vec<u8>,
    /// A bit for each name. Most names that are looked for are absent, which a clear bit shows.
    names: u64,
}

struct Field<'h> {
    name: &'h [u8],
    value: &'h [u8],
    /// HTTP/2 keeps such a value out of its compression tables.
    is_sensitive: bool,
}

impl From<&HeaderMap> for PackedHeaders {
    fn from(map: &HeaderMap) -> Self {
        let (mut fields, mut names) = (Vec::with_capacity(map.len() * USUAL_FIELD), 0);
        for (name, value) in map {
            fields.push(value.is_sensitive().into());
            let (name, value) = (name.as_str().as_bytes(), value.as_bytes());
            let lengths = [name.len(), value.len()].map(usize::to_ne_bytes);
            fields.extend_from_slice(lengths.as_flattened());
            fields.extend_from_slice(name);
            fields.extend_from_slice(value);
            names |= bit_of(name);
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
        read(fields).filter(move |field| field.name == wanted).map(|field| field.value)
    }

    pub fn unpack(&self) -> HeaderMap {
        let typed = |field: Field| {
            let mut value = HeaderValue::from_bytes(field.value).ok()?;
            value.set_sensitive(field.is_sensitive);
            Some((HeaderName::from_bytes(field.name).ok()?, value))
        };
        read(&self.fields).filter_map(typed).collect()
    }
}

fn read(mut fields: &[u8]) -> impl Iterator<Item = Field<'_>> {
    from_fn(move || {
        let (&is_sensitive, rest) = fields.split_first()?;
        let (name_length, rest) = rest.split_first_chunk()?;
        let (value_length, rest) = rest.split_first_chunk()?;
        let (name, rest) = rest.split_at_checked(usize::from_ne_bytes(*name_length))?;
        let (value, rest) = rest.split_at_checked(usize::from_ne_bytes(*value_length))?;
        fields = rest;
        Some(Field { name, value, is_sensitive: is_sensitive != 0 })
    })
}

fn bit_of(name: &[u8]) -> u64 {
    let last = name.last().copied().unwrap_or_default();
    1 << ((3 * name.len() + usize::from(last)) % u64::BITS as usize)
}
