//! From the keys as written to the model.
//!
//! `policy` joins the files and resolves each `upstream`, which resolves each `route` into its
//! `blocks`. `reconcile` adjusts the defaults on the way, and `crosscheck` checks the result.

mod blocks;
mod crosscheck;
mod intercept;
pub(super) mod policy;
mod presets;
mod reconcile;
mod route;
pub(super) mod upstream;
mod usage;
