//! Connections to providers, and the facts of what was and was not delivered over them.

mod body;
mod client;
mod dial;
mod egress;
mod error;
mod http1;
mod http2;
mod pool;
mod progress;
mod resolve;
mod socket;
mod tls;

pub use body::{BoxError, RequestBody, ResponseBody};
pub use client::Client;
pub use dial::{Dial, Dialed, Io, Network, Protocols};
pub use egress::{EgressProxies, LOOPBACK, proxy_for, proxy_variable};
pub use error::{Delivery, Fault, SendError};
pub use http1::MAX_HEADERS;
pub use pool::{Freshness, Pool, SendFailure};
pub use progress::Progress;
pub use tls::{crypto_provider, trust_also};
