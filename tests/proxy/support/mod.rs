//! Seawall as a process, with a scripted upstream behind it and a plain client in front.
//!
//! ```ignore
//! let upstream = Upstream::in_turn([status(503), ok("hello")]);
//! let seawall = Seawall::before(&upstream, "retry: { base_delay: 1ms }").await;
//! let answer = seawall.get("/api/greeting").await;
//! assert_eq!((answer.text(), upstream.count()), ("hello", 2));
//! ```

mod client;
mod command;
mod http2;
mod paused;
mod policy;
mod providers;
mod reply;
mod seawall;
mod tls;
mod tunnel;
mod upstream;
mod wire;

use std::time::Duration;

pub use client::*;
pub use http2::*;
pub use paused::*;
pub use policy::*;
pub use providers::*;
pub use reply::*;
pub use seawall::*;
pub use serde_json::{Value, json};
pub use tls::*;
pub use tokio::time::{Instant, sleep};
pub use tunnel::*;
pub use upstream::*;
pub use wire::*;

/// How long a test waits for something that should happen at once.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Fails the test instead of hanging it.
pub async fn soon<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    let result = tokio::time::timeout(PATIENCE, future).await;
    result.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Waits for a state that announces itself by no event.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !holds().await {
            sleep(ms(10)).await;
        }
    };
    soon(what, polling).await;
}

/// Bytes with no pattern, so that a lost, doubled or moved piece shows.
pub fn noise(length: usize) -> bytes::Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes.into()
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> bytes::Bytes {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes.as_ref()).unwrap();
    encoder.finish().unwrap().into()
}
