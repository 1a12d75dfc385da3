//! The files of a policy, as a load read them.
//!
//! Comparing them with the disk misses no edit, even one made during the load. A load that is given
//! a filled cache reads that in place of the disk, so an old policy can be built with new secrets.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::files;

type Texts = BTreeMap<PathBuf, Result<Arc<str>, Unreadable>>;

#[derive(Clone, Default, PartialEq)]
pub struct FileCache {
    listings: BTreeMap<PathBuf, Result<Vec<PathBuf>, Unreadable>>,
    documents: Texts,
    /// Certificates, keys, and what `${file:PATH}` names.
    secrets: Texts,
    /// The secrets that each upstream, or other part of the policy, uses.
    secrets_by_user: BTreeMap<String, BTreeSet<PathBuf>>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{why}")]
pub struct Unreadable {
    pub is_missing: bool,
    why: String,
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Self {
        Self { is_missing: error.kind() == io::ErrorKind::NotFound, why: error.to_string() }
    }
}

impl FileCache {
    pub fn list(&mut self, path: &Path) -> Result<Vec<PathBuf>, Unreadable> {
        self.listings.entry(path.into()).or_insert_with(|| Ok(files::list(path)?)).clone()
    }

    pub fn document(&mut self, path: &Path) -> Result<Arc<str>, Unreadable> {
        let read = || Ok(files::read_text(path)?.into());
        self.documents.entry(path.into()).or_insert_with(read).clone()
    }

    pub fn secret_for(&mut self, user: String, path: &Path) -> Result<Arc<str>, Unreadable> {
        self.secrets_by_user.entry(user).or_default().insert(path.into());
        self.secret(path)
    }

    fn secret(&mut self, path: &Path) -> Result<Arc<str>, Unreadable> {
        let read = || {
            // Opening a pipe could block for ever, and reading it again would find it empty.
            if !fs::metadata(path)?.is_file() {
                return Err(io::Error::other("it is not a regular file").into());
            }
            Ok(files::read_text(path)?.into())
        };
        self.secrets.entry(path.into()).or_insert_with(read).clone()
    }

    /// The same files, as they are now.
    pub fn reread(&self) -> Self {
        let mut now = Self { secrets_by_user: self.secrets_by_user.clone(), ..Self::default() };
        self.listings.keys().for_each(|path| _ = now.list(path));
        self.documents.keys().for_each(|path| _ = now.document(path));
        self.secrets.keys().for_each(|path| _ = now.secret(path));
        now
    }

    /// The sets of secrets that may change together: all of them, then those of each user. So half
    /// of a pair is never replaced, and one upstream's bad file holds back no other's.
    pub fn secret_sets(&self) -> Vec<BTreeSet<PathBuf>> {
        let all = self.secrets.keys().cloned().collect();
        [all].into_iter().chain(self.secrets_by_user.values().cloned()).collect()
    }

    /// A copy with these secrets as `newer` has them, unless that changes nothing.
    pub fn with_secrets(&self, paths: &BTreeSet<PathBuf>, newer: &mut Self) -> Option<Self> {
        let texts = paths.iter().map(|path| (path.clone(), newer.secret(path)));
        let changed: Texts =
            texts.filter(|(path, it)| self.secrets.get(path) != Some(it)).collect();
        let mut copy = (!changed.is_empty()).then(|| self.clone())?;
        copy.secrets.extend(changed);
        Some(copy)
    }
}
