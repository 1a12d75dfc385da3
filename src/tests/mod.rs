//! Tests of the whole library that need its private parts.

mod simulation;
