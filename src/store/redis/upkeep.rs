//! The beat that keeps a replica's lease, and finds out whether the store can be trusted.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::try_join_all;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::{
    LinkError, Redis,
    parts::{KEY_PARTS, script},
    survey::Survey,
    text,
};
use crate::store::{
    Error, OpenError, Stamp, Time, Upkeep,
    rollback::{self, BEAT},
};

const BEAT_WHILE_BEHIND: Duration = Duration::from_millis(20);
const SURVEY_EVERY: Duration = Duration::from_secs(30);
/// Records that one script deletes.
const SWEEP: usize = 200;
/// A store with less room than this takes next to nothing.
const SMALL_CALL: u64 = 4096;

/// What the beats so far have shown.
#[derive(Default)]
pub struct Health {
    /// The store bore our stamp when last seen. Until then, nothing in it is touched.
    is_ours: bool,
    /// Why the last beat failed.
    trouble: Option<Error>,
    survey: Option<Survey>,
    surveyed: Option<Instant>,
    pub lease_clock: i64,
    has_keys_to_sweep: bool,
}

impl Health {
    pub fn admits_access(&self) -> Result<(), Error> {
        let unchecked = || Error::Failed("Redis has not been reached yet".into());
        if self.is_ours { Ok(()) } else { Err(self.trouble.clone().unwrap_or_else(unchecked)) }
    }

    /// Without a fresh lease, this replica's claims would soon read as unknown.
    pub fn admits_new_work(&self) -> Result<(), Error> {
        self.trouble.clone().map_or_else(|| self.admits_access(), Err)
    }

    pub fn syncs_every_write(&self) -> bool {
        self.survey.as_ref().is_some_and(Survey::syncs_every_write)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum UpkeepError {
    /// May pass by itself.
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Unfit(#[from] OpenError),
}

#[derive(Deserialize)]
struct Report {
    is_open: bool,
    #[serde(with = "text")]
    summons: u64,
    /// If it has changed since this replica's last beat.
    roster: Option<Vec<String>>,
    clock: i64,
    at_maxmemory: bool,
    requeued: u64,
    has_more: bool,
    /// It is this replica's turn.
    sweeps_keys: bool,
    keys_used: Option<[u64; KEY_PARTS]>,
}

impl Redis {
    pub(super) async fn keep_up(&self, now: Time) -> Result<Upkeep, UpkeepError> {
        let upkeep = self.check_and_beat(now).await;
        let mut health = self.health.lock();
        health.trouble = upkeep.as_ref().err().map(|it| Error::Failed(it.to_string()));
        if matches!(upkeep, Err(UpkeepError::Link(_))) || self.journal.check_open().is_err() {
            // What answers next may be another server.
            health.surveyed = None;
        }
        upkeep
    }

    async fn check_and_beat(&self, now: Time) -> Result<Upkeep, UpkeepError> {
        let objection = self.survey().await?.objection();
        let Some(objection) = objection else { return self.beat_and_sweep(now).await };
        // A server that turns unfit takes no new work, but what it holds is still delivered.
        if self.health.lock().is_ours {
            self.beat_and_sweep(now).await?;
        }
        Err(OpenError::unusable(self.link.address(), objection).into())
    }

    async fn beat_and_sweep(&self, now: Time) -> Result<Upkeep, UpkeepError> {
        let report = self.beat(now).await?;
        self.take_note(&report);
        rollback::repair(self, now).await;
        let has_more = self.sweep_keys_if_due(&report, now).await || report.has_more;
        Ok(Upkeep {
            again_in: if has_more { BEAT_WHILE_BEHIND } else { BEAT },
            used: self.parts.used(),
            has_room: !report.at_maxmemory && self.parts.has_room_for(SMALL_CALL),
            lost_data_at: self.journal.lost_data_at(),
        })
    }

    async fn survey(&self) -> Result<Survey, LinkError> {
        let (known, at) = {
            let health = self.health.lock();
            (health.survey.clone(), health.surveyed)
        };
        let is_fresh = at.is_some_and(|at| at.elapsed() < SURVEY_EVERY);
        let survey = match &known {
            Some(known) if is_fresh && known.objection().is_none() => return Ok(known.clone()),
            // One node of a Cluster that is down must not cost the lease.
            Some(known) => Survey::of(&self.link).await.unwrap_or_else(|_| known.clone()),
            None => Survey::of(&self.link).await?,
        };
        if known.as_ref() != Some(&survey) && survey.objection().is_none() {
            survey.report(&self.link.address());
        }
        let mut health = self.health.lock();
        (health.survey, health.surveyed) = (Some(survey.clone()), Some(Instant::now()));
        Ok(survey)
    }

    async fn beat(&self, now: Time) -> Result<Report, UpkeepError> {
        let stamp = json!(self.key.stamp()).to_string();
        let args = json!({
            "stamp": stamp, "owner": self.owner(), "now": now.0, "limit": SWEEP, "during": "any",
            "last_beat": self.journal.last_beat(),
        });
        let (at, (stamp, report)): (_, (String, Option<String>)) =
            self.parts.jobs.run_while_closed(script!("jobs", "beat"), &[], args, &[]).await?;
        self.health.lock().is_ours = report.is_some();
        let Some(report) = report else {
            if let Ok(stamp) = serde_json::from_str::<Stamp>(&stamp) {
                stamp.admits(Some(&self.key), &self.link.address())?;
            }
            return Err(OpenError::unusable(self.link.address(), "its stamp cannot be read").into());
        };
        let mut report: Report =
            serde_json::from_str(&report).map_err(|_| LinkError::misshapen())?;
        self.journal.note_beat(at, report.is_open, report.summons, report.roster.take());
        Ok(report)
    }

    pub(super) async fn end_lease(&self) -> Result<(), Error> {
        if !self.journal.may_leave() {
            return Ok(());
        }
        let args = json!({ "owner": self.owner() });
        self.parts.jobs.run(script!("jobs", "leave"), &[], args, &[]).await
    }

    fn take_note(&self, report: &Report) {
        let mut health = self.health.lock();
        health.lease_clock = report.clock;
        for (part, used) in self.parts.keys.iter().zip(report.keys_used.unwrap_or_default()) {
            part.used.store(used, Relaxed);
        }
        if report.requeued > 0 {
            tracing::warn!(calls = report.requeued, "took over the queued calls of a dead replica");
        }
    }

    /// True if more keys have expired. A sweep that fails is left to the next turn.
    async fn sweep_keys_if_due(&self, report: &Report, now: Time) -> bool {
        if !std::mem::take(&mut self.health.lock().has_keys_to_sweep) && !report.sweeps_keys {
            return false;
        }
        let sweep = async {
            let swept =
                try_join_all((0..KEY_PARTS).map(|part| self.sweep_keys(part, SWEEP, now))).await?;
            // Sizes are noted only once every part has been swept.
            let args =
                json!({ "used": self.parts.keys.each_ref().map(|it| it.used.load(Relaxed)) });
            self.parts.jobs.run::<()>(script!("jobs", "note_keys_used"), &[], args, &[]).await?;
            Ok::<_, Error>(swept.contains(&true))
        };
        let has_more = tokio::select! {
            biased;
            // The sweep would wait for a repair, which waits for this.
            () = self.journal.until_closed() => false,
            swept = sweep => swept == Ok(true),
        };
        self.health.lock().has_keys_to_sweep = has_more;
        has_more
    }
}
