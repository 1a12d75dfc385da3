//! Applies edits of the policy while running: all of an edit, or none of it.
//!
//! It compares contents once a second. File watches miss a ConfigMap's swap of a link.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::{Duration, SystemTime},
};

use tokio::signal::unix::{SignalKind, signal};

use super::Server;
use crate::{
    policy::{self, Policy},
    telemetry::log::Log,
};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// An editor may save in several writes, and half a policy can be a valid one.
const SETTLE: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Default)]
pub struct ReloadStatus {
    pub applied_at: Option<SystemTime>,
    /// Why the files as they stand were refused.
    pub problems: Option<String>,
    /// Keys whose new value takes effect only at the next start.
    pub needs_restart: Vec<&'static str>,
}

pub struct Reloader {
    path: Option<PathBuf>,
    /// What the files held when they were last read.
    seen: Option<u64>,
    seen_referenced: u64,
    /// The values with which seawall started, of the keys that need a restart.
    fixed: Vec<(&'static str, u64)>,
}

impl Reloader {
    /// Loads the first policy. With no `path`, the built-in one.
    pub fn load(path: Option<PathBuf>) -> Result<(Self, Policy), policy::Problems> {
        let seen = path.as_deref().and_then(|path| policy::fingerprint(path).ok());
        let policy = policy::load(path.as_deref())?;
        let (seen_referenced, fixed) = (referenced(&policy), fixed_keys(&policy));
        Ok((Self { path, seen, seen_referenced, fixed }, policy))
    }

    /// Reloads on a change and on SIGHUP, on a thread of its own so that no call waits for it.
    pub fn watch(mut self, server: Arc<Server>, log: Arc<Log>) -> io::Result<()> {
        let (asked, requests) = mpsc::sync_channel(1);
        let mut hangups = signal(SignalKind::hangup())?;
        tokio::spawn(async move {
            while hangups.recv().await.is_some() {
                let _ = asked.try_send(());
            }
        });
        let Some(path) = self.path.clone() else { return Ok(()) };
        let watch = move || {
            loop {
                match requests.recv_timeout(LOOK_EVERY) {
                    Err(mpsc::RecvTimeoutError::Disconnected) => return,
                    Err(mpsc::RecvTimeoutError::Timeout) if !self.has_changed(&path, &server) => {}
                    _ => self.reload(&path, &server, &log),
                }
            }
        };
        std::thread::Builder::new().name("reload".into()).spawn(watch).map(drop)
    }

    fn has_changed(&self, path: &Path, server: &Server) -> bool {
        let look = || (policy::fingerprint(path).ok(), referenced(&server.proxy.snapshot().policy));
        let found = look();
        found != (self.seen, self.seen_referenced) && {
            std::thread::sleep(SETTLE);
            look() == found
        }
    }

    fn reload(&mut self, path: &Path, server: &Server, log: &Log) {
        self.seen = policy::fingerprint(path).ok();
        match policy::load(Some(path)) {
            Ok(policy) => {
                let changed =
                    fixed_keys(&policy).into_iter().filter(|key| !self.fixed.contains(key));
                let needs_restart = Vec::from_iter(changed.map(|(key, _)| key));
                let (level, keys) = (policy.log.level, needs_restart.join(", "));
                server.proxy.apply(policy);
                server.fleet.iter().for_each(|fleet| fleet.apply_switches());
                let applied_at = Some(SystemTime::now());
                *server.reload.lock() = ReloadStatus { applied_at, problems: None, needs_restart };
                log.set_level(level);
                tracing::info!(message = "policy reloaded");
                if !keys.is_empty() {
                    tracing::warn!(message = "some changes need a restart", keys);
                }
            }
            Err(problems) => {
                let problems = problems.to_string();
                server.reload.lock().problems = Some(problems.clone());
                tracing::error!(message = "policy refused, the old one still serves", problems);
            }
        }
        self.seen_referenced = referenced(&server.proxy.snapshot().policy);
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Presets and certificates change without the policy's own files changing.
fn referenced(policy: &Policy) -> u64 {
    hash(Vec::from_iter(policy.referenced_files().iter().map(|file| std::fs::read(file).ok())))
}

fn fixed_keys(policy: &Policy) -> Vec<(&'static str, u64)> {
    let own_ports = policy.upstreams.iter().filter_map(|up| Some((&up.name, up.listen?)));
    vec![
        ("listen", hash(policy.listen)),
        ("admin.listen", hash(policy.admin.listen)),
        ("upstreams.*.listen", hash(std::collections::BTreeMap::from_iter(own_ports))),
        ("workers", hash(policy.workers)),
        ("store", hash(&policy.store)),
        ("sentry", hash(&policy.sentry_dsn)),
    ]
}
