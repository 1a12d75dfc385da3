mod answers;
mod effects;
mod fields;
mod presets;
mod records;
mod requests;
mod streams;
mod waits;

use std::{
    io::Write,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use flate2::{
    Compression,
    write::{GzEncoder, ZlibEncoder},
};
use http::{HeaderMap, Method, StatusCode};
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::policy::{self, Class, Route, Upstream};

const ENCODINGS: [&str; 4] = ["gzip", "deflate", "br", "zstd"];

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7410), failure_persistence: None, ..Config::default() }
}

/// An upstream with these keys, written as the inside of a YAML `{ }`.
fn upstream(keys: &str) -> Arc<Upstream> {
    let yaml = format!("upstreams: {{ api: {{ url: 'http://127.0.0.1:1', {keys} }} }}");
    policy::parse(&yaml).unwrap_or_else(|problems| panic!("{problems}")).upstreams.remove(0)
}

fn route(keys: &str, path: &str) -> Arc<Route> {
    let upstream = upstream(keys);
    Arc::clone(&upstream.routes[upstream.route_index(&Method::POST, path)])
}

fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

/// Tue, 01 Sep 2026 12:00:00 GMT
fn noon() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_788_264_000)
}

fn judge(route: &Route, status: u16, pairs: &[(&str, &str)], body: impl AsRef<[u8]>) -> Verdict {
    let status = StatusCode::from_u16(status).unwrap();
    classify(route, &ResponseView { status, headers: &headers(pairs), body: body.as_ref() }, noon)
}

fn compress(encoding: &str, text: &[u8]) -> Vec<u8> {
    match encoding {
        "gzip" => {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(text).and_then(|()| encoder.finish()).unwrap()
        }
        "deflate" => {
            let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(text).and_then(|()| encoder.finish()).unwrap()
        }
        "zstd" => zstd::encode_all(text, 1).unwrap(),
        _ if text.is_empty() => vec![0x06],
        // There is no brotli encoder among the dependencies: one stored block, then an empty last.
        _ => {
            let length = u32::from(u16::try_from(text.len() - 1).unwrap());
            [&(length << 4 | 1 << 20).to_le_bytes()[..3], text, &[0x03]].concat()
        }
    }
}
