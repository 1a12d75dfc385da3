//! Queued calls.

use std::{collections::BTreeMap, fmt::Display, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Redis, letters,
    parts::{KeyName, script},
    repair::ImageArgs,
    text,
};
use crate::store::{
    Backlog, Error, FencingToken, JobHead, JobId, JobState, Time,
    backend::{JobChange, JobRow, Room, TAKE_BYTES, TakenJobs},
};

/// What the scripts know of a job. They change its state and ticket here, and never in its head.
#[derive(Serialize)]
struct Entry<'a> {
    #[serde(flatten)]
    version: Version,
    upstream: &'a str,
    queued_at: i64,
    at: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    keep_until: Option<i64>,
    #[serde(flatten)]
    filing: Option<letters::Filing>,
}

#[derive(Serialize, Deserialize)]
struct Version {
    state: u8,
    #[serde(with = "text")]
    ticket: i64,
    /// The write that made it. The scripts set it, except in a repair.
    #[serde(default, with = "text")]
    version: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    suspect: bool,
}

impl<'a> Entry<'a> {
    fn new(head: &'a JobHead, ticket: FencingToken) -> Self {
        Self {
            version: Version {
                state: head.state as u8,
                ticket: ticket.0,
                version: 0,
                suspect: false,
            },
            upstream: &head.upstream,
            queued_at: head.queued_at.0,
            at: head.at.0,
            keep_until: head.keep_until.map(|time| time.0),
            filing: (head.state == JobState::Dead).then(|| letters::Filing::of(head)),
        }
    }
}

/// The job's key, and those of the indexes that it enters with this head or has left to get there.
fn keys_of(head: &JobHead, owner: &str) -> Vec<KeyName> {
    let mut keys = Vec::from(queue_keys(&head.upstream, owner));
    keys.push(job_key(head.id));
    keys.extend((head.state == JobState::Dead).then(|| letters::Filing::of(head).index()));
    keys
}

fn queue_keys(upstream: &str, owner: &str) -> [KeyName; 4] {
    [("due", upstream), ("undelivered", upstream), ("held", owner), ("takes", owner)]
        .map(|(kind, name)| KeyName::new(kind, name))
}

pub fn job_key(id: impl Display) -> KeyName {
    KeyName::new("job", id)
}

/// A job's entry, head, progress and request.
type Fields = (Bytes, Bytes, Bytes, Option<Bytes>);
/// An upstream, its depth and its oldest job.
type Queue = (String, u64, Option<i64>);

impl Redis {
    pub(super) async fn insert_job(
        &self,
        job: &JobRow,
        room: Room,
        deadline: Option<i64>,
    ) -> Result<(), Error> {
        let args = json!({
            "id": job.head.id, "entry": Entry::new(&job.head, job.ticket), "deadline": deadline,
            "allowance": self.parts.allowance(&self.parts.jobs, room),
        });
        let head = json!(job.head).to_string();
        let blobs = blobs(&head, &job.progress, job.request.as_ref());
        let keys = keys_of(&job.head, self.owner());
        let (at, outcome): (_, String) =
            self.parts.jobs.write(script!("jobs", "insert"), &keys, args, &blobs).await?;
        if outcome == "late" {
            return Err(Error::Failed("the call reached Redis too late".into()));
        }
        self.journal.note_insert(at, job, outcome == "repeat")
    }

    pub(super) async fn update_job(
        &self,
        from: FencingToken,
        change: &JobChange,
        room: Room,
    ) -> Result<bool, Error> {
        let args = json!({
            "id": change.head.id, "entry": Entry::new(&change.head, change.ticket),
            "from": from.0.to_string(), "allowance": self.parts.allowance(&self.parts.jobs, room),
        });
        let head = json!(change.head).to_string();
        let blobs = blobs(&head, &change.progress, change.request.as_ref());
        let keys = keys_of(&change.head, self.owner());
        let (at, is_written) =
            self.parts.jobs.write(script!("jobs", "update"), &keys, args, &blobs).await?;
        self.journal.note_update(at, from, change, is_written).map(|()| is_written)
    }

    pub(super) async fn take_jobs(
        &self,
        upstream: &str,
        limit: usize,
        ticket: FencingToken,
        now: Time,
    ) -> Result<TakenJobs, Error> {
        let args = json!({
            "upstream": upstream, "limit": limit, "bytes": TAKE_BYTES, "now": now.0,
            "owner": self.owner(), "ticket": ticket.0.to_string(),
            "serial": self.takes.fetch_add(1, Relaxed) + 1,
        });
        let keys = queue_keys(upstream, self.owner());
        let (at, (rows, next_due)): (_, (Vec<Fields>, Option<i64>)) =
            self.parts.jobs.write(script!("jobs", "take"), &keys, args, &[]).await?;
        let mut taken = TakenJobs { next_due: next_due.map(Time), ..TakenJobs::default() };
        for fields in rows {
            let (row, Version { version, suspect, .. }) = read_row(fields)?;
            self.journal.note_take(at, version, &row, suspect)?;
            taken.suspects.extend(suspect.then_some(row.head.id));
            taken.jobs.push(row);
        }
        Ok(taken)
    }

    pub(super) async fn get_job(
        &self,
        id: JobId,
        with_request: bool,
    ) -> Result<Option<JobRow>, Error> {
        let args = json!({ "id": id, "with_request": with_request });
        let row: Option<Fields> =
            self.parts.jobs.run(script!("jobs", "get"), &[job_key(id)], args, &[]).await?;
        Ok(row.map(read_row).transpose()?.map(|(row, _)| row))
    }

    pub(super) async fn count_backlog(&self) -> Result<Vec<Backlog>, Error> {
        let (queues, dead): (Vec<Queue>, BTreeMap<String, u64>) =
            self.parts.jobs.run(script!("jobs", "backlog"), &[], json!({}), &[]).await?;
        let mut upstreams = BTreeMap::<String, Backlog>::new();
        for (upstream, depth, oldest) in queues {
            let entry = upstreams.entry(upstream).or_default();
            (entry.depth, entry.oldest) = (depth, oldest.map(Time));
        }
        for (upstream, count) in dead {
            upstreams.entry(upstream).or_default().dead = count;
        }
        Ok(upstreams.into_iter().map(|(upstream, rest)| Backlog { upstream, ..rest }).collect())
    }
}

/// A job's arguments for `restore.lua`.
pub fn image(version: u64, row: &JobRow, suspect: bool, owner: &str) -> ImageArgs {
    let mut entry = Entry::new(&row.head, row.ticket);
    entry.version = Version { version, suspect, ..entry.version };
    let (head, request) = (json!(row.head).to_string(), row.request.clone().unwrap_or_default());
    ImageArgs {
        keys: keys_of(&row.head, owner),
        json: json!({ "id": row.head.id, "entry": entry }),
        blobs: vec![head.into(), row.progress.clone(), request],
    }
}

fn blobs<'a>(head: &'a str, progress: &'a [u8], request: Option<&'a Bytes>) -> Vec<&'a [u8]> {
    [head.as_bytes(), progress].into_iter().chain(request.map(|it| &it[..])).collect()
}

fn read_row((entry, head, progress, request): Fields) -> Result<(JobRow, Version), Error> {
    let version: Version = serde_json::from_slice(&entry).map_err(|_| Error::Damaged)?;
    let state = JobState::from_repr(version.state).ok_or(Error::Damaged)?;
    let head = JobHead { state, ..read_head(&head)? };
    Ok((JobRow { head, ticket: FencingToken(version.ticket), progress, request }, version))
}

pub fn read_head(json: &[u8]) -> Result<JobHead, Error> {
    serde_json::from_slice(json).map_err(|_| Error::Damaged)
}
