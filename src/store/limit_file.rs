//! The file in which lasting rate limits outlive the process, where there is no Redis to hold them.
//!
//! It lies beside the database and takes no lock, so that a limit never keeps another seawall from
//! the default folder. Each writer therefore merges its own buckets into those that are there.

use std::{
    collections::HashMap,
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::PathBuf,
};

use bytes::{Buf, BufMut, Bytes};

use super::{MasterKey, Time, lazy::default_folder};
use crate::{
    policy::{StoreLocation, StoreSettings},
    util::Digest,
};

const NAME: &str = "limits.bin";
/// A scope and a time.
const RECORD: usize = 24;

/// When each bucket will be full again.
pub type Buckets = HashMap<Digest, Time>;

pub struct LimitFile {
    folder: PathBuf,
    /// A scope can be tested against guesses. With no key given, the store's lies in this folder
    /// too, and sealing would hide nothing.
    key: Option<MasterKey>,
}

impl LimitFile {
    pub fn of(settings: &StoreSettings) -> Option<Self> {
        let StoreLocation::Sqlite { path } = &settings.backend else { return None };
        let folder = path.clone().or_else(default_folder)?;
        Some(Self { folder, key: MasterKey::from_environment().ok()? })
    }

    pub fn exists(&self) -> bool {
        self.folder.join(NAME).exists()
    }

    pub fn read(&self) -> io::Result<Buckets> {
        let mut bytes = Bytes::from(fs::read(self.folder.join(NAME))?);
        if let Some(key) = &self.key {
            bytes = key.open(NAME.as_bytes(), bytes).map_err(io::Error::other)?;
        }
        if !bytes.len().is_multiple_of(RECORD) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let bucket = |mut record: &[u8]| (Digest(record.get_u128()), Time(record.get_i64()));
        Ok(bytes.chunks_exact(RECORD).map(bucket).collect())
    }

    /// Keeps the `most` that will take longest to fill.
    pub fn merge(&self, own: Buckets, most: usize, now: Time) -> io::Result<()> {
        let mut buckets = self.read().unwrap_or_default();
        buckets.extend(own);
        let mut buckets = Vec::from_iter(buckets.into_iter().filter(|(_, full_at)| *full_at > now));
        buckets.sort_unstable_by_key(|&(_, full_at)| std::cmp::Reverse(full_at));
        let mut bytes = Vec::new();
        for (scope, full_at) in buckets.into_iter().take(most) {
            bytes.put_u128(scope.0);
            bytes.put_i64(full_at.0);
        }
        if let Some(key) = &self.key {
            let sealed = key.seal(NAME.as_bytes(), |text| {
                text.extend(&bytes);
                Ok(())
            });
            bytes = sealed.map_err(io::Error::other)?.into();
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let draft = self.folder.join("limits.tmp");
        let mut options = fs::OpenOptions::new();
        let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&bytes)?;
        fs::rename(&draft, self.folder.join(NAME))
    }
}
