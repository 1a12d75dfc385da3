//! From files to a tree of nodes, with variables. It knows none of the policy's keys.

pub(super) mod file_cache;
pub(super) mod files;
pub(super) mod tree;
pub(super) mod variables;
