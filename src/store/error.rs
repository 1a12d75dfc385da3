//! How a store fails.

use std::{io, path::PathBuf};

use super::KEY_VARIABLE;

/// A failed operation. The text is for the log, and holds nothing of any call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Nothing was changed.
    #[error("the store is full; raise `store.max_size`, free disk space or delete dead letters")]
    Full,
    /// Nothing was changed.
    #[error("the store failed: {0}")]
    Failed(String),
    /// The change may have been made, or may yet be.
    #[error("the store did not confirm a change: {0}")]
    Unsure(String),
    #[error("a stored record is damaged")]
    Damaged,
}

/// A refusal to open a store, which is left as it was.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another seawall is using the store at {0}; give each its own `store.path`")]
    InUse(PathBuf),
    #[error("the store at {0} was encrypted under another key; set {KEY_VARIABLE} to that key")]
    WrongKey(String),
    #[error("the store at {0} has no key file; set {KEY_VARIABLE} to the key it was made with")]
    NoKey(String),
    #[error(
        "a store in Redis needs {KEY_VARIABLE}, the same on every replica; \
         make one with `openssl rand -hex 32`"
    )]
    NoSharedKey,
    #[error("{0} must hold 64 hex digits, such as `openssl rand -hex 32` prints")]
    BadKey(String),
    #[error(
        "the store at {place} has format {found}, and this seawall reads up to format {known}; \
         run a newer seawall"
    )]
    NewerFormat { place: String, found: u32, known: u32 },
    #[error("this user has no state folder; set `store.path`")]
    NoFolder,
    #[error("cannot open the store at {place}: {cause}")]
    Unusable { place: String, cause: String },
}

impl OpenError {
    pub fn unusable(place: impl ToString, cause: impl ToString) -> Self {
        Self::Unusable { place: place.to_string(), cause: cause.to_string() }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
