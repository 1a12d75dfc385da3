//! Opens the store that the policy asks for, no sooner than it is needed.
//!
//! Most policies could handle a key and never see one. They must start on a read-only root and
//! beside other seawalls, so the default store is not made before the first keyed write.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Mutex, SetOnce},
    time::Instant,
};

use super::{
    Error, MasterKey, OpenError, Store,
    redis::{Link, Redis},
    sqlite::Sqlite,
};
use crate::policy::{self, Mode, Policy, Route};

/// How long a failure to open stands for the calls that follow it.
const REOPEN_AFTER: Duration = Duration::from_secs(1);

pub struct LazyStore {
    settings: policy::StoreSettings,
    store: SetOnce<Arc<Store>>,
    /// The last failure to open. Locked while opening, so that only one call tries.
    failure: Mutex<Option<(Instant, Error)>>,
}

impl LazyStore {
    pub fn new(settings: policy::StoreSettings) -> Self {
        Self { settings, store: SetOnce::new(), failure: Mutex::new(None) }
    }

    #[cfg(test)]
    pub fn with(settings: policy::StoreSettings, store: Store) -> Self {
        Self { store: SetOnce::new_with(Some(Arc::new(store))), ..Self::new(settings) }
    }

    /// Whether the policy relies on a store, so that seawall must not start without it.
    pub fn is_required_by(policy: &Policy) -> bool {
        let mut routes = policy.upstreams.iter().flat_map(|upstream| &upstream.routes);
        let needs_it = |route: &Arc<Route>| match route.mode {
            Mode::Enforce => route.queue.is_some() || route.dedupe.is_some() || route.dead_letter,
            // What was queued before is still to be delivered.
            Mode::Observe => {
                route.queue.is_some() && default_folder().is_some_and(|it| Sqlite::is_in(&it))
            }
        };
        !is_default(&policy.store) || routes.any(needs_it)
    }

    /// The default folder serves whichever policy this user runs next.
    pub fn is_default(&self) -> bool {
        is_default(&self.settings)
    }

    /// The store, if it has been opened.
    pub fn opened(&self) -> Option<&Arc<Store>> {
        self.store.get()
    }

    /// Whether the store takes new work; `None` if nothing has needed it.
    pub fn is_up(&self) -> Option<bool> {
        let has_failed = || self.failure.try_lock().is_ok_and(|failure| failure.is_some());
        self.opened().map(|store| store.is_up()).or_else(|| has_failed().then_some(false))
    }

    /// Waits for someone else to open the store.
    pub async fn once_opened(&self) -> &Arc<Store> {
        self.store.wait().await
    }

    /// For start-up, which reports the refusal itself.
    pub async fn open(&self) -> Result<&Arc<Store>, OpenError> {
        let _only_opener = self.failure.lock().await;
        self.open_once().await
    }

    /// For a call. Opens the store if need be, and logs the cause if that fails.
    pub async fn get(&self) -> Result<&Arc<Store>, Error> {
        if let Some(store) = self.opened() {
            return Ok(store);
        }
        let mut failure = self.failure.lock().await;
        if let Some((_, error)) = failure.as_ref().filter(|(at, _)| at.elapsed() < REOPEN_AFTER) {
            return Err(error.clone());
        }
        self.open_once().await.map_err(|cause| {
            tracing::error!(error = %cause, "the store cannot be opened");
            failure.insert((Instant::now(), Error::Failed(cause.to_string()))).1.clone()
        })
    }

    /// For an operator who looks for what an earlier run stored. Creates no store, and leaves one
    /// that another seawall is using.
    pub async fn open_if_present(&self) -> Option<&Arc<Store>> {
        if self.opened().is_none() && default_folder().is_some_and(|it| Sqlite::exists_in(&it)) {
            let _ = self.open().await;
        }
        self.opened()
    }

    async fn open_once(&self) -> Result<&Arc<Store>, OpenError> {
        if let Some(store) = self.opened() {
            return Ok(store);
        }
        // It cannot have been set meanwhile: whoever opens holds the lock.
        let _ = self.store.set(Arc::new(connect(&self.settings).await?));
        Ok(self.store.wait().await)
    }
}

fn is_default(settings: &policy::StoreSettings) -> bool {
    settings.backend == policy::StoreLocation::Sqlite { path: None }
}

pub fn default_folder() -> Option<PathBuf> {
    Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("seawall"))
}

/// Unless its signal is caught, a write past `ulimit -f` ends the process instead of failing.
fn survive_file_size_limit() {
    const SIGXFSZ: i32 = 25;
    // The handler stays for good.
    let _ = signal(SignalKind::from_raw(SIGXFSZ));
}

async fn connect(settings: &policy::StoreSettings) -> Result<Store, OpenError> {
    let (key, max_size) = (MasterKey::from_environment()?, settings.max_size);
    match &settings.backend {
        policy::StoreLocation::Sqlite { path } => {
            survive_file_size_limit();
            let folder = path.clone().or_else(default_folder).ok_or(OpenError::NoFolder)?;
            let place = folder.display().to_string();
            let opening = tokio::task::spawn_blocking(move || Sqlite::open(&folder, key, max_size));
            let (backend, key) = opening.await.map_err(|it| OpenError::unusable(place, it))??;
            Ok(Store::new(Box::new(backend), key))
        }
        policy::StoreLocation::Redis { url, prefix, tls } => {
            let key = key.ok_or(OpenError::NoSharedKey)?;
            let link = Link::new(url, prefix, tls)?;
            Ok(Store::new(Box::new(Redis::open(link, key.clone(), max_size).await?), key))
        }
    }
}
