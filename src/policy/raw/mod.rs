//! The policy as it is written: every key optional, and tied to the node that it came from.
//!
//! `policy_keys` and `layer_keys` declare the keys. `read`, `merge`, `print` and `schema` are what
//! a declaration gets for free, `reader` collects the errors, and the rest read kinds of value.

pub(super) mod address;
pub(super) mod conditions;
pub(super) mod entries;
pub(super) mod layer_keys;
mod lookup;
pub(super) mod merge;
mod message;
mod pattern;
pub(super) mod policy_keys;
pub(super) mod print;
pub(super) mod read;
pub(super) mod reader;
pub(super) mod scalars;
mod schema;
mod template;
