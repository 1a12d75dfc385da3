//! The files in which holds on repeats, and writes that are on the wire, outlive the process.
//!
//! A file is an array of slots, each overwritten in place, so it needs no compaction. Nothing is
//! synced: the kernel keeps what was written through a crash of the process, and no call waits for
//! the disk. Several seawalls may share a folder, so each locks a file of its own. At its start it
//! takes over the files that nobody has locked.

use std::{
    fs::{DirBuilder, File, OpenOptions},
    io::{self, Read},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;

use super::{MasterKey, Time, lazy::default_folder};
use crate::{
    policy::{StoreLocation, StoreSettings},
    util::Digest,
};

const FOLDER: &str = "holds";
/// A length, and then a record, which may be sealed.
const SLOT: usize = 128;
/// Processes that can use one upstream's name and one folder at once.
const MAX_FILES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HoldRecord {
    pub write: Digest,
    pub until: Time,
    pub seen: Time,
    pub repeats: u32,
    /// It is no hold unless its process has ended.
    pub is_on_wire: bool,
}

#[derive(Clone)]
pub struct HoldFolder {
    path: PathBuf,
    /// A digest can be tested against guesses. With no key given, the store's lies beside it.
    key: Option<MasterKey>,
}

/// One upstream's records.
pub struct HoldFile {
    folder: HoldFolder,
    name: String,
    /// Made for the first record. `None` if that failed.
    file: OnceLock<Option<File>>,
    slots: Mutex<Slots>,
    is_closed: AtomicBool,
    has_warned: AtomicBool,
}

#[derive(Default)]
struct Slots {
    count: u64,
    free: Vec<u64>,
}

/// Its record is erased when it is dropped.
pub struct HoldSlot {
    file: Arc<HoldFile>,
    index: u64,
}

impl HoldFolder {
    /// With Redis, it is in the default folder.
    pub fn of(settings: &StoreSettings) -> Option<Self> {
        let path = match &settings.backend {
            StoreLocation::Sqlite { path: Some(path) } => path.clone(),
            _ => default_folder()?,
        };
        Some(Self { path: path.join(FOLDER), key: MasterKey::from_environment().ok()? })
    }

    /// Also gives the records that other processes left, which the caller must put again.
    pub fn open(&self, upstream: &str) -> (Arc<HoldFile>, Vec<HoldRecord>) {
        let (file, slots, is_closed, has_warned) = Default::default();
        let (folder, name) = (self.clone(), upstream.to_owned());
        let own = HoldFile { folder, name, file, slots, is_closed, has_warned };
        let mut records = Vec::new();
        for mut file in (0..MAX_FILES).map_while(|number| own.numbered(number, false).ok()) {
            let (is_left, mut bytes) = (file.try_lock().is_ok(), Vec::new());
            if let Err(cause) = file.read_to_end(&mut bytes) {
                own.warn(&cause);
                continue;
            }
            let found = bytes.chunks(SLOT).filter_map(|slot| self.decode(slot));
            records.extend(found.filter(|record| is_left || !record.is_on_wire));
            if is_left && file.set_len(0).is_ok() {
                own.file.get_or_init(|| Some(file));
            }
        }
        (Arc::new(own), records)
    }

    fn encode(&self, record: &HoldRecord) -> io::Result<Vec<u8>> {
        let write = |bytes: &mut Vec<u8>| {
            bytes.put_u128(record.write.0);
            bytes.put_i64(record.until.0);
            bytes.put_i64(record.seen.0);
            bytes.put_u32(record.repeats);
            bytes.put_u8(record.is_on_wire.into());
            Ok(())
        };
        let mut slot = Vec::with_capacity(SLOT);
        slot.push(0);
        match &self.key {
            Some(key) => key.seal(FOLDER.as_bytes(), write).map(|sealed| slot.extend(sealed)),
            None => write(&mut slot),
        }
        .map_err(io::Error::other)?;
        slot[0] = (slot.len() - 1) as u8;
        Ok(slot)
    }

    /// `None` for an empty slot, or one that was written under another key.
    fn decode(&self, slot: &[u8]) -> Option<HoldRecord> {
        let (&length, rest) = slot.split_first()?;
        let mut bytes = Bytes::copy_from_slice(rest.get(..length.into())?);
        if let Some(key) = &self.key {
            bytes = key.open(FOLDER.as_bytes(), bytes).ok()?;
        }
        let record = HoldRecord {
            write: Digest(bytes.try_get_u128().ok()?),
            until: Time(bytes.try_get_i64().ok()?),
            seen: Time(bytes.try_get_i64().ok()?),
            repeats: bytes.try_get_u32().ok()?,
            is_on_wire: bytes.try_get_u8().ok()? != 0,
        };
        bytes.is_empty().then_some(record)
    }
}

impl HoldFile {
    /// `None` if it cannot be written, which fails no call.
    pub fn put(self: &Arc<Self>, record: &HoldRecord) -> Option<HoldSlot> {
        self.file.get_or_init(|| self.create().inspect_err(|it| self.warn(it)).ok()).as_ref()?;
        let slot = HoldSlot { file: Arc::clone(self), index: self.slots.lock().take() };
        let written = self.folder.encode(record).and_then(|bytes| slot.write(&bytes));
        written.inspect_err(|cause| self.warn(cause)).ok().map(|()| slot)
    }

    /// Leaves the records for the next process, though their slots are dropped.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    fn create(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder.path)?;
        for number in 0..MAX_FILES {
            let file = self.numbered(number, true)?;
            // One with records was left since this process looked, and is for the next to take.
            if file.try_lock().is_ok() && file.metadata()?.len() == 0 {
                return Ok(file);
            }
        }
        Err(io::Error::other(format!("{MAX_FILES} other processes use the folder")))
    }

    fn numbered(&self, number: usize, create: bool) -> io::Result<File> {
        let path = self.folder.path.join(format!("{}.{number}", self.name));
        OpenOptions::new().read(true).write(true).create(create).mode(0o600).open(path)
    }

    fn warn(&self, cause: &io::Error) {
        if !self.has_warned.swap(true, Relaxed) {
            let message = "holds on repeats cannot be saved, so a restart ends them";
            let folder = self.folder.path.display();
            tracing::warn!(message, upstream = self.name, %folder, %cause);
        }
    }
}

impl Slots {
    fn take(&mut self) -> u64 {
        self.free.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

impl HoldSlot {
    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.file.file.get().into_iter().flatten();
        file.try_for_each(|file| file.write_all_at(bytes, self.index * SLOT as u64))
    }
}

impl Drop for HoldSlot {
    fn drop(&mut self) {
        if !self.file.is_closed.load(Relaxed) {
            // If this fails, the record runs out by itself.
            let _ = self.write(&[0]);
            self.file.slots.lock().free.push(self.index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(write: u128, is_on_wire: bool) -> HoldRecord {
        HoldRecord { write: Digest(write), until: Time(9), seen: Time(1), repeats: 2, is_on_wire }
    }

    fn folder(path: &tempfile::TempDir, key: Option<char>) -> HoldFolder {
        let key = key.map(|digit| MasterKey::parse(&digit.to_string().repeat(64), "").unwrap());
        HoldFolder { path: path.path().join(FOLDER), key }
    }

    fn leave(folder: &HoldFolder, records: &[HoldRecord]) {
        let (file, _) = folder.open("api");
        let _slots = Vec::from_iter(records.iter().map(|record| file.put(record).unwrap()));
        file.close();
    }

    #[test]
    fn the_next_process_gets_what_was_not_erased_and_gets_it_once() {
        for key in [None, Some('1')] {
            let path = tempfile::tempdir().unwrap();
            let folder = folder(&path, key);
            let (file, _) = folder.open("api");
            assert!(!folder.path.exists());
            let slots = [file.put(&record(1, false)), file.put(&record(2, true))];
            (3..1000).for_each(|write| drop(file.put(&record(write, true))));
            assert!(std::fs::metadata(folder.path.join("api.0")).unwrap().len() < 3 * SLOT as u64);
            file.close();
            drop((file, slots));
            assert_eq!(folder.open("other").1, []);
            assert_eq!(folder.open("api").1, [record(1, false), record(2, true)]);
            assert_eq!(folder.open("api").1, []);
        }
    }

    #[test]
    fn a_running_process_keeps_its_file_and_its_writes_on_the_wire() {
        let path = tempfile::tempdir().unwrap();
        let folder = folder(&path, None);
        let (running, _) = folder.open("api");
        let _slots = [running.put(&record(1, false)), running.put(&record(2, true))];
        leave(&folder, &[record(3, true)]);
        assert_eq!(folder.open("api").1, [record(1, false), record(3, true)]);
    }

    #[test]
    fn records_under_another_key_and_damaged_files_are_passed_over() {
        let path = tempfile::tempdir().unwrap();
        for (before, after) in [(None, Some('1')), (Some('1'), None), (Some('1'), Some('2'))] {
            leave(&folder(&path, before), &[record(1, false)]);
            assert_eq!(folder(&path, after).open("api").1, []);
        }
        std::fs::write(path.path().join("holds/api.0"), [200; 1000]).unwrap();
        assert_eq!(folder(&path, None).open("api").1, []);
    }
}
