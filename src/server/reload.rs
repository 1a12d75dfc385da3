//! Applies edits of the policy while running: all of an edit, or none of it.
//!
//! It compares contents once a second. File watches miss a ConfigMap's swap of a link.
//! While an edit is refused, the policy that serves is built anew with any secrets that changed.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    time::{Duration, SystemTime},
};

use tokio::signal::unix::{SignalKind, signal};

use super::Server;
use crate::{
    policy::{self, FileCache, Policy, Problem, Problems},
    proxy::Snapshot,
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
    seen: FileCache,
    /// What the policy that serves was built from.
    serving: FileCache,
    /// The values with which seawall started, of the keys that need a restart.
    fixed: Vec<(&'static str, u64)>,
}

impl Reloader {
    /// Loads the first policy. With no `path`, the built-in one.
    pub fn load(path: Option<PathBuf>) -> Result<(Self, Policy), Problems> {
        let mut seen = FileCache::default();
        let policy = policy::load_from(path.as_deref(), &mut seen)?;
        Ok((Self { path, serving: seen.clone(), seen, fixed: fixed_keys(&policy) }, policy))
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
                    Err(mpsc::RecvTimeoutError::Timeout) if !self.has_changed() => {}
                    _ => self.reload(&path, &server, &log),
                }
            }
        };
        std::thread::Builder::new().name("reload".into()).spawn(watch).map(drop)
    }

    fn has_changed(&self) -> bool {
        let found = self.seen.reread();
        found != self.seen && {
            std::thread::sleep(SETTLE);
            found.reread() == found
        }
    }

    fn reload(&mut self, path: &Path, server: &Server, log: &Log) {
        self.seen = FileCache::default();
        match load_to_replace(&server.proxy.snapshot(), path, &mut self.seen) {
            Ok(policy) => {
                self.serving = self.seen.clone();
                self.apply(policy, server, log);
                server.reload.lock().problems = None;
                tracing::info!(message = "policy reloaded");
            }
            Err(problems) => {
                if let Some(policy) = self.rotate_secrets(path, &server.proxy.snapshot()) {
                    self.apply(policy, server, log);
                    tracing::info!(message = "secrets reloaded");
                }
                let problems = problems.to_string();
                server.reload.lock().problems = Some(problems.clone());
                tracing::error!(message = "policy refused, the old one still serves", problems);
            }
        }
    }

    /// The policy that serves, with as many of the changed secrets as it can take.
    fn rotate_secrets(&mut self, path: &Path, live: &Snapshot) -> Option<Policy> {
        let mut rotated = None;
        for secrets in self.serving.secret_sets() {
            if let Some(mut files) = self.serving.with_secrets(&secrets, &mut self.seen)
                && let Ok(policy) = load_to_replace(live, path, &mut files)
            {
                (self.serving, rotated) = (files, Some(policy));
            }
        }
        rotated
    }

    fn apply(&self, policy: Policy, server: &Server, log: &Log) {
        let changed = fixed_keys(&policy).into_iter().filter(|key| !self.fixed.contains(key));
        let needs_restart = Vec::from_iter(changed.map(|(key, _)| key));
        log.set_level(policy.log.level);
        server.proxy.apply(policy);
        server.fleet.iter().for_each(|fleet| fleet.apply_switches());
        if !needs_restart.is_empty() {
            tracing::warn!(
                message = "some changes need a restart",
                keys = needs_restart.join(", ")
            );
        }
        let mut status = server.reload.lock();
        (status.applied_at, status.needs_restart) = (Some(SystemTime::now()), needs_restart);
    }
}

/// Also refuses a policy in which one upstream would take over the calls that another is getting.
fn load_to_replace(
    live: &Snapshot,
    path: &Path,
    files: &mut FileCache,
) -> Result<Policy, Problems> {
    let policy = policy::load_from(Some(path), files)?;
    for upstream in live.upstreams().filter(|it| it.state.is_called_by_host.load(Relaxed)) {
        let name = &upstream.policy.name;
        if let Some(other) = policy.by_host.displacer(name, &live.policy.by_host) {
            let message = format!(
                "`{}` would take the calls that `{name}` is getting at /HOST/; write `hosts: off` \
                 on the one that should not get them",
                other.name
            );
            return Err(Problem::in_file(path.display(), message).into());
        }
    }
    Ok(policy)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn fixed_keys(policy: &Policy) -> Vec<(&'static str, u64)> {
    let own_ports = policy.upstreams.iter().filter_map(|up| Some((&up.name, up.listen?)));
    vec![
        ("listen", hash(policy.listen)),
        ("admin.listen", hash(policy.admin.listen)),
        ("upstreams.*.listen", hash(std::collections::BTreeMap::from_iter(own_ports))),
        ("upstreams.*.intercept", hash(policy.intercepted_names())),
        ("ca", hash([&policy.intercept.ca_path, &policy.intercept.ca_public_path])),
        ("limits.memory", hash(policy.limits.memory)),
        ("workers", hash(policy.workers)),
        ("store", hash(&policy.store)),
        ("sentry", hash(&policy.sentry_dsn)),
    ]
}
