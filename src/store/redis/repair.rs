//! Redis's side of [`rollback`](crate::store::rollback).

use std::{collections::BTreeMap, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{
    Redis, Script, jobs, keys,
    parts::{KeyName, script},
    text,
};
use crate::store::{
    Error, JobId,
    rollback::{
        Attestation, Cause, Doubt, Fork, Image, JOBS, Journal, PartState, Position, Record, Repair,
        Repairable,
    },
};

/// See `close` in `lua/epoch.lua`.
#[derive(Deserialize)]
struct StoredRepair {
    #[serde(with = "text")]
    kept: u64,
    cause: u8,
    roster: BTreeMap<String, bool>,
    /// Microseconds, on Redis's clock.
    #[serde(with = "text")]
    since: u64,
}

#[derive(Deserialize)]
struct StoredFork(#[serde(with = "text")] u64, #[serde(with = "text")] u64);

/// One record's share of a call to `restore.lua`.
pub struct ImageArgs {
    pub keys: Vec<KeyName>,
    pub json: Json,
    pub blobs: Vec<Bytes>,
}

impl Redis {
    async fn step(
        &self,
        (part, epoch): (usize, u64),
        script: &Script,
        keys: &[KeyName],
        mut args: Json,
        blobs: &[&[u8]],
    ) -> Result<Position, Error> {
        (args["during"], args["owner"]) = (epoch.into(), self.owner().into());
        Ok(self.parts.get(part).run_while_closed::<()>(script, keys, args, blobs).await?.0)
    }
}

#[async_trait]
impl Repairable for Redis {
    fn journal(&self) -> &Journal {
        &self.journal
    }

    fn syncs_every_write(&self) -> bool {
        self.health.lock().syncs_every_write()
    }

    async fn inspect(&self, part: usize, close: bool) -> Result<PartState, Error> {
        type Reply = (String, Option<String>, u64, Vec<(String, String)>);
        let (script, args) =
            (script!("repair", "inspect"), json!({ "during": "any", "close": close }));
        let (position, (forks, repair, now, given)) =
            self.parts.get(part).run_while_closed::<Reply>(script, &[], args, &[]).await?;
        let read_repair = |json: String| {
            let StoredRepair { kept, cause, roster, since } = parse(&json)?;
            let given = given.into_iter().map(|(owner, json)| Ok((owner, parse(&json)?)));
            Ok::<_, Error>(Repair {
                fork: Fork { kept, epoch: position.epoch },
                cause: Cause::from_repr(cause).ok_or(Error::Damaged)?,
                roster: roster.into_keys().collect(),
                attestations: given.collect::<Result<_, Error>>()?,
                // A clock that is set back must not keep the part closed.
                age: Duration::from_micros(now.abs_diff(since)),
            })
        };
        let forks = parse::<Vec<StoredFork>>(&forks)?.into_iter();
        let forks = forks.map(|StoredFork(kept, epoch)| Fork { kept, epoch }).collect();
        Ok(PartState { position, forks, repair: repair.map(read_repair).transpose()? })
    }

    async fn summon(&self) -> Result<(), Error> {
        let (script, args) = (script!("repair", "summon"), json!({ "during": "any" }));
        self.parts.jobs.run_while_closed::<()>(script, &[], args, &[]).await?;
        Ok(())
    }

    async fn restore(&self, part: usize, epoch: u64, images: &[Image]) -> Result<u64, Error> {
        let (owner, mut keys, mut jsons, mut blobs) = (self.owner(), vec![], vec![], vec![]);
        for Image { version, record } in images {
            let image = match record {
                Record::Job { row, is_suspect } => jobs::image(*version, row, *is_suspect, owner),
                Record::Key { key, ticket, held } => {
                    keys::image(*version, *key, *ticket, held.as_ref(), owner)
                }
            };
            keys.extend(image.keys);
            jsons.push(image.json);
            blobs.extend(image.blobs);
        }
        let blobs = Vec::from_iter(blobs.iter().map(|blob| &blob[..]));
        let script =
            if part == JOBS { script!("jobs", "restore") } else { script!("keys", "restore") };
        Ok(self
            .step((part, epoch), script, &keys, json!({ "images": jsons }), &blobs)
            .await?
            .writes)
    }

    async fn attest(
        &self,
        part: usize,
        epoch: u64,
        attestation: &Attestation,
        in_hand: &[JobId],
    ) -> Result<(), Error> {
        if part == JOBS {
            let (keys, args) =
                ([KeyName::new("held", self.owner())], json!({ "in_hand": in_hand }));
            self.step((part, epoch), script!("jobs", "release"), &keys, args, &[]).await?;
        }
        let given = json!(attestation).to_string();
        let script = script!("repair", "attest");
        self.step((part, epoch), script, &[], json!({}), &[given.as_bytes()]).await.map(drop)
    }

    async fn reopen(&self, part: usize, epoch: u64, doubt: Option<Doubt>) -> Result<(), Error> {
        let (below, due) = doubt.map(|it| (it.below, it.due.0)).unzip();
        let args = json!({ "below": below, "due": due });
        self.step((part, epoch), script!("repair", "reopen"), &[], args, &[]).await.map(drop)
    }
}

fn parse<'j, T: Deserialize<'j>>(json: &'j str) -> Result<T, Error> {
    serde_json::from_str(json).map_err(|_| Error::Damaged)
}
