//! The files around the database: the lock, the key, the stamp and the reserve.
//!
//! The stamp is a file of its own because merely opening a database can change it, and a refusal
//! must change nothing.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use crate::store::{MasterKey, OpenError, Stamp, seal};

pub const DATABASE: &str = "store.db";
const KEY: &str = "store.key";
const LOCK: &str = "store.lock";
const RESERVE: &str = "store.reserve";
const STAMP: &str = "store.json";

/// A store's folder, locked until this is dropped or the process ends.
pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    pub fn lock(path: &Path) -> Result<Self, OpenError> {
        let failed = |cause: io::Error| OpenError::unusable(path.display(), cause);
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed)?;
        let lock = private().open(path.join(LOCK)).map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(OpenError::InUse(path.to_owned())),
            Err(TryLockError::Error(cause)) => Err(failed(cause)),
        }
    }

    /// The key of this store: the given one, else the key file's. Stamps a new store.
    pub fn unlock(&self, given: Option<MasterKey>) -> Result<MasterKey, OpenError> {
        let key_file = self.path.join(KEY).display().to_string();
        let key = match given {
            Some(key) => Some(key),
            None => self.read(KEY)?.map(|text| MasterKey::parse(&text, &key_file)).transpose()?,
        };
        if let Some(text) = self.read(STAMP)? {
            let stamp: Stamp = serde_json::from_str(&text)
                .map_err(|cause| self.unusable(format!("{STAMP} is damaged: {cause}")))?;
            stamp.admits(key.as_ref(), &self.path.display().to_string())?;
        } else if self.database().exists() {
            return Err(self.unusable(format!("{STAMP} is missing; restore it with {DATABASE}")));
        }
        let key = match key {
            Some(key) => key,
            None => {
                let text = hex::encode(seal::random::<32>());
                self.write(KEY, &text)?;
                MasterKey::parse(&text, &key_file)?
            }
        };
        if !self.database().exists() {
            let stamp = serde_json::to_string(&key.stamp()).map_err(|it| self.unusable(it))?;
            self.write(STAMP, &stamp)?;
            // SQLite gives its other files the mode of this one.
            private().open(self.database()).map_err(|it| self.unusable(it))?;
        }
        Ok(key)
    }

    pub fn database(&self) -> PathBuf {
        self.path.join(DATABASE)
    }

    pub fn unusable(&self, cause: impl ToString) -> OpenError {
        OpenError::unusable(self.path.display(), cause)
    }

    /// How large a file of this size could grow. Where the system will not say, without bound.
    pub fn reachable_from(&self, size: u64) -> u64 {
        let free = fs4::available_space(&self.path).unwrap_or(u64::MAX);
        size.saturating_add(free).min(rlimit::Resource::FSIZE.get_soft().unwrap_or(u64::MAX))
    }

    /// The largest that the reserve could be.
    pub fn room(&self) -> u64 {
        self.reachable_from(fs::metadata(self.path.join(RESERVE)).map_or(0, |file| file.len()))
    }

    /// Occupies `size` bytes of disk. False if there is no room; a file system that cannot set
    /// space aside does without.
    pub fn hold_reserve(&self, size: u64) -> bool {
        let held = private().open(self.path.join(RESERVE)).and_then(|file| {
            fs4::FileExt::allocate(&file, size)?;
            file.set_len(size)
        });
        let is_full = |cause: io::Error| {
            matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        };
        !held.inspect_err(|_| self.release_reserve()).is_err_and(is_full)
    }

    pub fn release_reserve(&self) {
        // If it cannot be removed, the writes that needed it fail and say so.
        let _ = fs::remove_file(self.path.join(RESERVE));
    }

    fn read(&self, name: &str) -> Result<Option<String>, OpenError> {
        match fs::read_to_string(self.path.join(name)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.map(Some).map_err(|cause| self.unusable(format!("{name}: {cause}"))),
        }
    }

    /// Whole or not at all, even across a power cut.
    fn write(&self, name: &str, line: &str) -> Result<(), OpenError> {
        let draft = self.path.join("store.tmp");
        let write = || {
            let mut file = private().truncate(true).open(&draft)?;
            writeln!(file, "{line}")?;
            file.sync_all()?;
            fs::rename(&draft, self.path.join(name))?;
            File::open(&self.path)?.sync_all()
        };
        write().map_err(|cause| self.unusable(format!("{name}: {cause}")))
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600);
    options
}
