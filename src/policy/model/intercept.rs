//! How an app that has not been changed comes to an upstream: by a variable, or by interception.

use std::path::PathBuf;

use super::blocks::EgressProxy;

/// What `seawall exec` must know of a provider's SDKs.
#[derive(Debug, Default)]
pub struct SdkSettings {
    /// The variables from which they read their base URL.
    pub env: Vec<String>,
    /// While one of these is set, `env` would redirect another provider's client.
    pub env_unless: Vec<String>,
    /// Paths that some SDK calls without their first segment, which it takes to be in the base URL.
    pub short_paths: Vec<String>,
    /// Which of them interception misses or breaks.
    pub intercept_note: Option<String>,
}

/// The process's part in interception.
#[derive(Clone, Debug, Default)]
pub struct InterceptSettings {
    /// The folder of the CA's keys.
    pub ca_path: Option<PathBuf>,
    /// The folder of the certificates that apps trust.
    pub ca_public_path: Option<PathBuf>,
    /// The way out for hosts that are not intercepted.
    pub proxy: Option<EgressProxy>,
}

impl SdkSettings {
    /// The segment that `path` lacks, if it is one of `short_paths` or lies below one.
    pub fn missing_prefix(&self, path: &str) -> Option<&str> {
        self.short_paths.iter().find_map(|whole| {
            let (prefix, short) = whole.split_at(whole.get(1..)?.find('/')? + 1);
            path_below(short, path).map(|_| prefix)
        })
    }
}

/// What follows `base` in a path and query, if that begins with its whole segments.
pub fn path_below<'p>(base: &str, path: &'p str) -> Option<&'p str> {
    path.strip_prefix(base).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}
