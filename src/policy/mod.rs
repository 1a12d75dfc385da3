//! YAML in, a checked, layered and immutable policy out.
//!
//! This is a small compiler. Every stage goes on after an error, so that a load reports them all.
//! Each module imports only from those above it here, and never through this file's re-exports:
//!
//! | Module | Holds |
//! |---|---|
//! | `problem` | Diagnostics |
//! | `model` | The resolved policy, which is all that the rest of seawall sees |
//! | `yaml` | Files, text to tree, variables |
//! | `preset` | The text of the built-in presets |
//! | `raw` | The keys as written: their types, how they are read and merged, their JSON Schema |
//! | `resolve` | Presets and layers applied, defaults reconciled, the whole checked |
//! | `load` | The entry points |
//!
//! # Adding a key
//!
//! 1. Declare it in `raw/layer_keys.rs` if a route can have it, else in `raw/policy_keys.rs`.
//!    Reading, merging, `check --print` and the schema follow from that.
//! 2. Add its field in `model`.
//! 3. The function in `resolve` that builds that struct no longer compiles: connect the two there.
//! 4. Put its default, if it has one, in `builtin.yaml`. A load that needs it fails without it.
//!
//! Tests then ask for the key in `docs/policy.md`, and for a new `policies/policy.schema.json`.

mod load;
mod model;
pub mod preset;
mod problem;
mod raw;
mod resolve;
#[cfg(test)]
mod tests;
mod yaml;

pub use load::{Inspection, load_from, parse};
pub use model::*;
pub use problem::{Problem, Problems, closest, suggest};
pub use raw::policy_keys::schema;
pub use yaml::file_cache::FileCache;
