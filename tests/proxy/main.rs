//! The behaviour of the real binary, over real sockets. There is a module for each topic.
//!
//! These tests must pass on a machine under heavy load. So they wait for events, not for the
//! clock, and assert on counts, on order and on lower bounds of time.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod support;

mod harness;
mod simulation;
