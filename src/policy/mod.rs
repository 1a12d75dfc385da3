//! YAML in, a checked, layered and immutable policy out.
//!
//! Text becomes a `tree`, which is `read` into the `written` keys. A `document` joins the files,
//! and each `upstream` and `route` is then layered from it into the `model`. Every step goes on
//! past a fault, so that a load reports them all.

#[path = "raw/address.rs"]
mod address;
#[path = "model/blocks.rs"]
mod blocks;
#[path = "resolve/crosscheck.rs"]
mod crosscheck;
#[path = "resolve/policy.rs"]
mod document;
#[path = "raw/entries.rs"]
mod entries;
#[path = "yaml/files.rs"]
mod files;
#[path = "raw/merge.rs"]
mod layer;
mod load;
#[path = "raw/message.rs"]
mod message;
#[path = "model/policy.rs"]
mod model;
#[path = "model/pattern.rs"]
mod pattern;
pub mod preset;
#[path = "raw/print.rs"]
mod print;
mod problem;
#[path = "raw/read.rs"]
mod read;
#[path = "raw/reader.rs"]
mod reader;
#[path = "resolve/reconcile.rs"]
mod reconcile;
#[path = "resolve/route.rs"]
mod route;
#[path = "model/router.rs"]
mod router;
#[path = "model/rule.rs"]
mod rule;
#[path = "raw/scalars.rs"]
mod scalars;
#[path = "raw/schema.rs"]
mod schema;
#[path = "model/selector.rs"]
mod selector;
#[cfg(test)]
mod tests;
#[path = "yaml/tree.rs"]
mod tree;
#[path = "resolve/upstream.rs"]
mod upstream;
#[path = "yaml/variables.rs"]
mod variables;
#[path = "raw/conditions.rs"]
mod when;
#[path = "raw/layer_keys.rs"]
mod written;

pub use blocks::*;
pub use files::fingerprint;
pub use load::{Inspection, load, parse};
pub use model::*;
pub use problem::{Problem, Problems, suggest};
pub use rule::*;
pub use schema::schema;
pub use selector::{Selector, Step};
