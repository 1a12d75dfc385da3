//! The behaviour of the real binary, over real sockets. There is a module for each topic.
//!
//! These tests must pass on a machine under heavy load. So they wait for events, not for the
//! clock, and assert on counts, on order and on lower bounds of time.

// So that clippy takes the helpers for test code too.
#![cfg(test)]

mod support;

mod account_faults;
mod addressing;
mod admin_access;
mod affinity;
mod bad_peers;
mod breaker;
mod browsers;
mod buffers;
mod bulkhead;
mod callers;
mod classification;
mod cli;
mod client_retries;
mod connections;
mod dead_letters;
mod duplicates;
mod durability;
mod errors;
mod exec;
mod fallback;
mod first_content;
mod forwarding;
mod harmless;
mod hedging;
mod idempotency;
mod inject;
mod intercept;
mod layout;
mod memory;
mod misdirected;
mod observing;
mod old_stores;
mod operating;
mod overload;
mod panics;
mod pools;
mod presets;
mod queue;
mod rate_limits;
mod reload;
mod remembered;
mod repeats;
mod report;
mod resending;
mod retries;
mod scale;
mod secrets;
mod sentry;
mod settling;
mod shutdown;
mod slow_calls;
mod stories;
mod streams;
mod telemetry;
mod throttling;
mod traces;
mod trailers;
mod transparency;
mod unknown;
mod uploads;
mod usage;
