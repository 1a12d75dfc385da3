//! The traits of a call, by which guards tell the calls that fail from those that do not.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use crate::{
    classify::RequestView,
    guard::{Trait, Traits},
    proxy::Call,
    util::Digest,
};

/// The same on every replica, so that they can tell each other of footprints.
const HASHER: FixedState = FixedState::with_seed(0);
/// A longer segment of a path is an id, whatever it is made of.
const MAX_WORD: usize = 24;
/// A request is told from others by its length, and so much of each end of its body.
const SAMPLE: usize = 16 << 10;

/// Those that the head shows.
pub fn of_head(call: &Call, view: &RequestView) -> Traits {
    let (method, path) = (call.method.as_str(), call.target.path());
    let (mut endpoint, mut ids) = (HASHER.hash_one(method), None);
    for segment in path.split('/') {
        let word = Some(segment).filter(|it| !is_id(it));
        endpoint = HASHER.hash_one((endpoint, word));
        if word.is_none() {
            ids = Some(HASHER.hash_one((ids, segment)));
        }
    }
    Traits::default()
        .with(Trait::Credential, view.credential().0 as u64)
        .with(Trait::Endpoint, endpoint)
        .with(Trait::Resource, ids.unwrap_or(endpoint))
}

/// Adds those that cost a read of the body.
pub fn add_body(traits: &mut Traits, call: &Call) {
    if traits.get(Trait::Request).is_some() {
        return;
    }
    let model = call.model();
    let request = match call.payload.bytes() {
        Some(body) => {
            let ends = (body.chunks(SAMPLE).next(), body.rchunks(SAMPLE).next());
            HASHER.hash_one((call.target.query(), body.len(), ends))
        }
        None => HASHER.hash_one(&call.id),
    };
    *traits = traits.with(Trait::Model, HASHER.hash_one(model)).with(Trait::Request, request);
}

/// The calls that a fault of the account hits alike: a key may lack one endpoint or one model.
pub fn account_scope(call: &Call) -> Digest {
    let mut traits = of_head(call, &call.view());
    add_body(&mut traits, call);
    let scope = [Trait::Credential, Trait::Endpoint, Trait::Model].map(|it| traits.get(it));
    Digest(HASHER.hash_one(scope).into())
}

/// A version, such as `v1` or `v1beta`, is a word.
pub fn is_id(segment: &str) -> bool {
    let is_version = matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..]) && segment.len() < 10;
    let is_odd = |byte: u8| byte.is_ascii_digit() || matches!(byte, b'@' | b'%' | b'+');
    segment.len() > MAX_WORD || !is_version && segment.bytes().any(is_odd)
}
