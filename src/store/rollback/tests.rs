//! The cases that the simulation may excuse or seldom meets.

use std::time::Duration;

use bytes::Bytes;

use super::{
    verdict::{Verdict, on_jobs},
    writes::WriteLog,
    *,
};
use crate::store::{FencingToken, KeyId, backend::KeyState};

const FORK: Fork = Fork { kept: 100, epoch: 1000 };
const EVERYTHING: Verdict = Verdict::Doubt { below: FORK.epoch };

fn verdict(cause: Cause, roster: &[&str], ours: Attestation, seconds: u64) -> Verdict {
    let roster = roster.iter().map(ToString::to_string).collect();
    let (attestations, age) = ([("a".into(), ours)].into(), Duration::from_secs(seconds));
    on_jobs(&Repair { fork: FORK, cause, roster, attestations, age }, false)
}

fn witness() -> Attestation {
    Attestation { lost_below: Some(FORK.epoch), beats: Some((50, 200)), ..Attestation::default() }
}

#[test]
fn a_replica_that_saw_everything_vouches_for_everything() {
    assert_eq!(verdict(Cause::Rollback, &["a"], witness(), 1), Verdict::Wait);
    assert_eq!(verdict(Cause::Rollback, &["a"], witness(), 3), Verdict::Whole);
}

#[test]
fn a_silent_replica_is_waited_for_and_then_casts_doubt() {
    let newer = || Attestation { newcomers: vec!["b".into()], ..witness() };
    assert_eq!(verdict(Cause::Rollback, &["a", "b"], witness(), 14), Verdict::Wait);
    assert_eq!(verdict(Cause::Rollback, &["a", "b"], witness(), 15), EVERYTHING);
    assert_eq!(verdict(Cause::Rollback, &["a"], newer(), 14), Verdict::Wait);
    assert_eq!(verdict(Cause::Rollback, &["a"], newer(), 15), EVERYTHING);
}

#[test]
fn doubt_ends_where_the_gap_in_the_journals_does() {
    let outlived = Attestation { gone: [("b".into(), 150)].into(), ..witness() };
    assert_eq!(verdict(Cause::Rollback, &["a", "b"], outlived, 3), Verdict::Doubt { below: 150 });
    let overflowed = Attestation { forgotten: Some(120), ..witness() };
    assert_eq!(verdict(Cause::Rollback, &["a"], overflowed, 3), Verdict::Doubt { below: 121 });
}

#[test]
fn with_no_witness_only_a_log_that_all_had_left_is_trusted() {
    let newcomer = Attestation::default;
    assert_eq!(verdict(Cause::Rollback, &[], newcomer(), 3), EVERYTHING);
    assert_eq!(verdict(Cause::RestartFromLog, &["b"], newcomer(), 15), EVERYTHING);
    assert_eq!(verdict(Cause::RestartFromLog, &[], newcomer(), 3), Verdict::Whole);
}

#[test]
fn a_journal_gives_up_bodies_before_it_forgets_a_write() {
    let image = |number: u64, size| {
        let state = KeyState::Kept(Bytes::from(vec![0; size]));
        let held = Some(KeyImage { fingerprint: [0; 16], expires: Time(0), state, enqueue: None });
        let (key, ticket) = (KeyId { name: [0; 16], scope: [0; 16] }, FencingToken(number as i64));
        Image { version: number, record: Record::Key { key, ticket, held } }
    };
    let sizes = |log: &WriteLog| Vec::from_iter(log.between(0, 9).map(|it| it.record.size() - 512));
    let mut log = WriteLog::new(3 * 512);
    (1..=3).for_each(|number| log.add(number, image(number, 700)));
    assert_eq!((sizes(&log), log.forgotten), (vec![0, 700, 700], 0));
    log.add(4, image(4, 1));
    assert_eq!((sizes(&log), log.forgotten), (vec![700, 700, 1], 1));
}
