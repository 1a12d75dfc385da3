//! When a closed part reopens, and what is then in doubt. No clock and no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Cause, Repair};

/// Longer than a beat, for replicas so new that neither the data nor any other knows of them.
const MIN_WAIT: Duration = Duration::from_millis(2500);
/// A lease: a replica that has been silent for longer is taken for dead.
const MAX_WAIT: Duration = Duration::from_secs(15);

/// A replica's word that it has restored what it could. Its numbers are those of writes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attestation {
    /// It saw writes that the part no longer had, all of them before this.
    pub lost_below: Option<u64>,
    /// The last of its lost writes that its journal had no room for.
    pub forgotten: Option<u64>,
    /// Its first beat and its last.
    pub beats: Option<(u64, u64)>,
    /// Replicas at its last beat that the kept data does not know.
    pub newcomers: Vec<String>,
    /// Replicas that may have made lost writes, and by when each had gone.
    pub gone: BTreeMap<String, u64>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Wait,
    /// Every lost write has been restored.
    Whole,
    /// Writes before this may be missing.
    Doubt {
        below: u64,
    },
}

pub fn on_jobs(repair: &Repair, is_synced: bool) -> Verdict {
    let Repair { fork, attestations, .. } = repair;
    let all = || attestations.values();
    let may_have_lost = may_have_lost(repair, is_synced);
    let roster = if may_have_lost { &repair.roster[..] } else { &[] };
    let end = match may_have_lost {
        true => fork.epoch,
        false => all().filter_map(|it| it.lost_below).max().unwrap_or(0),
    };

    // The latest beat knows best who was still there.
    let latest = all().filter_map(|it| Some((it.beats?.1, it))).max_by_key(|(beat, _)| *beat);
    let gone_by = |owner: &String| {
        let (beat, latest) = latest?;
        let has_gone = latest.gone.contains_key(owner)
            || !repair.roster.contains(owner) && !latest.newcomers.contains(owner);
        has_gone.then(|| all().filter_map(|it| it.gone.get(owner)).max().map_or(beat, |it| *it))
    };
    let seen = all().flat_map(|it| it.newcomers.iter().chain(it.gone.keys()));
    let mut absent = BTreeSet::from_iter(seen.chain(roster));
    absent.retain(|owner| !attestations.contains_key(*owner));
    let absent = Vec::from_iter(absent.into_iter().map(gone_by));

    // Before the first of these replicas came, others may have come and gone unseen. A log is too
    // little behind for that, if it shows that every replica had left.
    let had_all_left = repair.cause == Cause::RestartFromLog && roster.is_empty();
    let first_beat = all().filter_map(|it| Some(it.beats?.0)).min().unwrap_or(end);
    let unwatched =
        (may_have_lost && !had_all_left && first_beat > fork.kept + 1).then_some(first_beat);

    let forgotten = all().filter_map(|it| Some(it.forgotten? + 1));
    let gaps = absent.iter().map(|gone| gone.unwrap_or(end)).chain(unwatched).chain(forgotten);
    conclude(repair, absent.contains(&None), gaps.max().map(|below| below.min(end)))
}

/// `roster` is of the replicas that have leases now.
pub fn on_keys(repair: &Repair, is_synced: bool, roster: &[String]) -> Verdict {
    let Repair { attestations, .. } = repair;
    let is_awaited = (may_have_lost(repair, is_synced) || repair.cause == Cause::Latecomer)
        && roster.iter().any(|owner| !attestations.contains_key(owner));
    let has_gap = is_awaited || attestations.values().any(|it| it.forgotten.is_some());
    conclude(repair, is_awaited, has_gap.then_some(repair.fork.epoch))
}

/// Since the write that the part kept last.
fn may_have_lost(repair: &Repair, is_synced: bool) -> bool {
    let saw_loss = |it: &Attestation| it.lost_below > Some(repair.fork.kept);
    repair.attestations.values().any(saw_loss)
        || match repair.cause {
            Cause::Latecomer => false,
            Cause::RestartFromLog => !is_synced,
            Cause::Rollback => true,
        }
}

fn conclude(repair: &Repair, is_anyone_awaited: bool, gap: Option<u64>) -> Verdict {
    if repair.age < if is_anyone_awaited { MAX_WAIT } else { MIN_WAIT } {
        return Verdict::Wait;
    }
    gap.filter(|below| *below > 0).map_or(Verdict::Whole, |below| Verdict::Doubt { below })
}
