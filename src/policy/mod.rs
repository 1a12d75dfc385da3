//! YAML in, a checked, layered and immutable policy out.

mod blocks;
mod model;
mod rule;
mod selector;

pub use blocks::*;
pub use model::*;
pub use rule::*;
pub use selector::{Selector, Step};
