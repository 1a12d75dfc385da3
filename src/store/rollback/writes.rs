//! The latest image of each record that this replica has written to one part, in bounded memory.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::store::{
    FencingToken, Hash, JobId, JobState, KeyId, Time,
    backend::{JobRow, KeyState},
};

/// What an entry takes beside its sealed bytes, roughly.
const OVERHEAD: usize = 512;

/// A record as one write left it.
#[derive(Clone, Debug)]
pub struct Image {
    /// The number of that write.
    pub version: u64,
    pub record: Record,
}

#[derive(Clone, Debug)]
pub enum Record {
    /// If it is being sent, then by this owner.
    Job { row: JobRow, is_suspect: bool },
    /// `None` if the claim was given up.
    Key { key: KeyId, ticket: FencingToken, held: Option<KeyImage> },
}

#[derive(Clone, Debug)]
pub struct KeyImage {
    pub fingerprint: Hash,
    pub expires: Time,
    /// If pending, then with this owner.
    pub state: KeyState,
    pub enqueue: Option<Enqueue>,
}

/// A key taken for a job stands only if that job was added.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Enqueue {
    pub job: JobId,
    /// On the lease clock.
    pub deadline: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum RecordId {
    Job(JobId),
    Claim(KeyId, i64),
}

pub struct WriteLog {
    /// Bytes for entries, and as many again for their bodies.
    limit: usize,
    /// By serial, so oldest first, with the number of the write that last stored each.
    entries: BTreeMap<u64, (u64, Image)>,
    serials: HashMap<RecordId, u64>,
    next_serial: u64,
    /// Entries before this serial have given up their bodies.
    bare_below: u64,
    entry_bytes: usize,
    body_bytes: usize,
    /// The last write that was dropped.
    pub forgotten: u64,
}

impl WriteLog {
    pub fn new(limit: usize) -> Self {
        let (entries, serials, next_serial, bare_below, entry_bytes, body_bytes, forgotten) =
            Default::default();
        Self {
            limit,
            entries,
            serials,
            next_serial,
            bare_below,
            entry_bytes,
            body_bytes,
            forgotten,
        }
    }

    pub fn add(&mut self, mut number: u64, mut image: Image) {
        image.record.own_bytes();
        if let Some((earlier_number, mut earlier)) = self.remove(image.record.id()) {
            // Replies can overtake each other.
            if earlier.version > image.version {
                std::mem::swap(&mut earlier, &mut image);
            }
            number = number.max(earlier_number);
            if let (Record::Job { row, .. }, Record::Job { row: earlier, .. }) =
                (&mut image.record, earlier.record)
            {
                let request = row.request.take().or(earlier.request);
                row.request = request.filter(|_| row.head.state != JobState::Done);
            }
        }
        self.entry_bytes += image.record.entry_size();
        self.body_bytes += image.record.body_size();
        self.serials.insert(image.record.id(), self.next_serial);
        self.entries.insert(self.next_serial, (number, image));
        self.next_serial += 1;
        self.trim();
    }

    /// The images last stored by a write between the two numbers, oldest first.
    pub fn between(&self, after: u64, before: u64) -> impl Iterator<Item = &Image> {
        let wanted = self.entries.values().filter(move |(it, _)| (after + 1..before).contains(it));
        wanted.map(|(_, image)| image)
    }

    pub fn has_job(&self, id: JobId) -> bool {
        self.serials.contains_key(&RecordId::Job(id))
    }

    pub fn renumber(&mut self, image: &Image, number: u64) {
        let serial = self.serials.get(&image.record.id());
        if let Some(entry) = serial.and_then(|serial| self.entries.get_mut(serial)) {
            entry.0 = number;
        }
    }

    pub fn confirm_enqueue(&mut self, key: KeyId, ticket: FencingToken) {
        let serial = self.serials.get(&RecordId::Claim(key, ticket.0));
        let image = serial.and_then(|serial| self.entries.get_mut(serial)).map(|(_, image)| image);
        if let Some(Image { record: Record::Key { held: Some(held), .. }, .. }) = image {
            held.enqueue = None;
        }
    }

    fn remove(&mut self, id: RecordId) -> Option<(u64, Image)> {
        let (number, image) = self.entries.remove(&self.serials.remove(&id)?)?;
        self.entry_bytes -= image.record.entry_size();
        self.body_bytes -= image.record.body_size();
        Some((number, image))
    }

    /// Bodies go by themselves, so that a few large ones do not push out what was sent.
    fn trim(&mut self) {
        while self.body_bytes > self.limit
            && let Some((serial, (_, image))) = self.entries.range_mut(self.bare_below..).next()
        {
            self.body_bytes -= image.record.body_size();
            image.record.drop_body();
            self.bare_below = serial + 1;
        }
        while self.entry_bytes > self.limit
            && let Some(oldest) = self.entries.values().next().map(|(_, it)| it.record.id())
            && let Some((number, _)) = self.remove(oldest)
        {
            self.forgotten = self.forgotten.max(number);
        }
    }
}

impl Record {
    pub fn size(&self) -> usize {
        self.entry_size() + self.body_size()
    }

    fn id(&self) -> RecordId {
        match self {
            Self::Job { row, .. } => RecordId::Job(row.head.id),
            Self::Key { key, ticket, .. } => RecordId::Claim(*key, ticket.0),
        }
    }

    fn entry_size(&self) -> usize {
        OVERHEAD + if let Self::Job { row, .. } = self { row.progress.len() } else { 0 }
    }

    fn body_size(&self) -> usize {
        match self {
            Self::Job { row, .. } => row.request.as_ref().map_or(0, Bytes::len),
            Self::Key { held: Some(KeyImage { state: KeyState::Kept(result), .. }), .. } => {
                result.len()
            }
            Self::Key { .. } => 0,
        }
    }

    fn drop_body(&mut self) {
        match self {
            Self::Job { row, .. } => row.request = None,
            Self::Key { held: Some(KeyImage { state: kept @ KeyState::Kept(_), .. }), .. } => {
                *kept = KeyState::Unknown;
            }
            Self::Key { .. } => {}
        }
    }

    /// Sealed bytes come with spare capacity, which the limit would not count.
    fn own_bytes(&mut self) {
        let copy = |bytes: &mut Bytes| *bytes = Bytes::copy_from_slice(bytes);
        match self {
            Self::Job { row, .. } => {
                row.request.iter_mut().chain([&mut row.progress]).for_each(copy)
            }
            Self::Key { held: Some(KeyImage { state: KeyState::Kept(result), .. }), .. } => {
                copy(result);
            }
            Self::Key { .. } => {}
        }
    }
}
