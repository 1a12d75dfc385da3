//! YAML in, a checked, layered and immutable policy out.
//!
//! Text becomes a `tree`, which is `read` into the `written` keys. A `document` joins the files,
//! and each `upstream` and `route` is then layered from it into the `model`. Every step goes on
//! past a fault, so that a load reports them all.

mod address;
mod blocks;
mod crosscheck;
mod document;
mod entries;
mod files;
mod layer;
mod load;
mod message;
mod model;
mod pattern;
pub mod preset;
mod print;
mod problem;
mod read;
mod reader;
mod reconcile;
mod route;
mod router;
mod rule;
mod scalars;
mod schema;
mod selector;
#[cfg(test)]
mod tests;
mod tree;
mod upstream;
mod variables;
mod when;
mod written;

pub use blocks::*;
pub use files::fingerprint;
pub use load::{Inspection, load, parse};
pub use model::*;
pub use problem::{Problem, Problems, suggest};
pub use rule::*;
pub use schema::schema;
pub use selector::{Selector, Step};
