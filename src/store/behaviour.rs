//! What every backend must do. Implement [`Site`] and call [`behaviour_suite`].

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;

use super::{
    Error, Time,
    backend::*,
    rivals::{Reach, Rivals, fingerprint},
};
use crate::policy::Class;

/// A place for one store, empty at first.
pub trait Site {
    /// Opens the store as a new owner, whose lease is good at `now`.
    async fn open(&self, max_size: u64, now: Time) -> Box<dyn Backend>;
}

/// Makes a test of each behaviour, on a new site from the expression. Attributes go on each test.
macro_rules! behaviour_suite {
    ($site:expr $(, #[$attribute:meta])*) => {
        $crate::store::behaviour::behaviour_suite!(@each [$(#[$attribute])*] $site;
            a_key_is_pending_then_kept_then_free
            one_of_many_racing_claims_wins
            only_its_own_ticket_settles_a_key
            a_dead_owners_claim_is_unknown_until_it_expires
            another_owner_can_settle_an_open_claim
            unconfirmed_writes_are_listed_only_when_asked_for
            forgetting_frees_only_unknown_keys
            a_claim_yields_to_its_rivals_in_other_scopes
            one_of_many_racing_rivals_wins
            a_keyed_job_is_added_once
            due_jobs_are_taken_once_in_order
            large_jobs_are_taken_a_few_at_a_time
            an_update_needs_the_current_ticket
            a_dead_owners_jobs_are_taken_over
            dead_letters_are_filtered_paged_and_deleted
            only_ended_jobs_are_swept
            a_full_store_still_records_outcomes
        );
    };
    (@each $attributes:tt $site:expr; $($name:ident)*) => {
        $($crate::store::behaviour::behaviour_suite!(@one $attributes $site; $name);)*
    };
    (@one [$($attribute:tt)*] $site:expr; $name:ident) => {
        #[tokio::test]
        $($attribute)*
        async fn $name() {
            $crate::store::behaviour::$name(&$site).await;
        }
    };
}
pub(crate) use behaviour_suite;

const ROOMY: u64 = 1 << 30;
/// Longer than any backend's lease.
const LEASE_OVER: u64 = 300;
const TTL: u64 = 3600;

/// In the future, for a backend whose server also expires records by its own clock.
fn at(seconds: u64) -> Time {
    Time(4_000_000_000_000).plus(Duration::from_secs(seconds))
}

fn claim(name: u8, scope: u8) -> KeyClaim {
    let key = KeyId { name: [name; 16], scope: [scope; 16] };
    KeyClaim {
        key,
        fingerprint: [7; 16],
        ticket: FencingToken::random(),
        expires: at(TTL),
        rivals: Rivals::default(),
        max_result: u32::MAX,
    }
}

fn held(state: KeyState) -> Result<Option<Held>, Error> {
    held_in(1, state)
}

fn held_in(scope: u8, state: KeyState) -> Result<Option<Held>, Error> {
    Ok(Some(Held { scope: [scope; 16], fingerprint: [7; 16], state }))
}

fn keep(result: &'static str) -> Settlement {
    Settlement::Keep { result: result.into(), expires: at(TTL), room: Room::Answer }
}

fn queued(upstream: &str, due: u64) -> JobRow {
    let head = JobHead {
        id: JobId::new(at(0)),
        upstream: upstream.into(),
        route: "default".into(),
        state: JobState::Queued,
        queued_at: at(0),
        at: at(due),
        keep_until: None,
        death: None,
    };
    let (progress, request) = (Bytes::from_static(b"\0\xFFprogress"), Some("request".into()));
    JobRow { head, ticket: FencingToken::random(), progress, request }
}

fn ended(job: &JobRow, state: JobState) -> JobChange {
    let death = Death { reason: DeathReason::Refused, class: Class::Permanent, rule: None };
    let death = (state == JobState::Dead).then_some(death);
    let head = JobHead { state, keep_until: Some(at(TTL)), death, ..job.head.clone() };
    JobChange { head, ticket: FencingToken::random(), progress: "ended".into(), request: None }
}

async fn add(store: &dyn Backend, job: &JobRow) {
    assert_eq!(store.insert(job.clone(), None, Room::NewWork, at(0)).await, Ok(None));
}

async fn take(store: &dyn Backend, upstream: &str, now: u64) -> Vec<JobRow> {
    store.take(upstream, 100, FencingToken::random(), at(now)).await.unwrap().jobs
}

fn ids(jobs: &[JobRow]) -> Vec<JobId> {
    jobs.iter().map(|job| job.head.id).collect()
}

async fn succeed(site: &impl Site, dead: Box<dyn Backend>) -> Box<dyn Backend> {
    drop(dead);
    let heir = site.open(ROOMY, at(LEASE_OVER)).await;
    heir.maintain(at(LEASE_OVER)).await.unwrap();
    heir
}

pub async fn a_key_is_pending_then_kept_then_free(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let first = KeyClaim { expires: at(1), ..claim(1, 1) };
    assert_eq!(store.claim(first, at(0)).await, Ok(None));
    assert_eq!(store.claim(first, at(0)).await, Ok(None), "a claim is repeatable");
    assert_eq!(store.claim(claim(1, 2), at(0)).await, Ok(None), "scopes are apart");
    store.maintain(at(2)).await.unwrap();
    assert_eq!(store.claim(claim(1, 1), at(2)).await, held(KeyState::Pending), "past its expiry");

    for _ in 0..2 {
        store.settle(first.key, first.ticket, keep("result")).await.unwrap();
    }
    let store = succeed(site, store).await;
    assert_eq!(store.claim(claim(1, 1), at(TTL - 1)).await, held(KeyState::Kept("result".into())));
    let cramped = KeyClaim { max_result: 5, ..claim(1, 1) };
    assert_eq!(store.claim(cramped, at(TTL - 1)).await, held(KeyState::Withheld(6)));
    assert_eq!(store.claim(claim(1, 1), at(TTL)).await, Ok(None));
}

pub async fn one_of_many_racing_claims_wins(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let claims = join_all((0..50).map(|_| store.claim(claim(1, 1), at(0)))).await;
    assert_eq!(claims.iter().filter(|it| **it == Ok(None)).count(), 1);
    assert_eq!(claims.iter().filter(|it| **it == held(KeyState::Pending)).count(), 49);
}

/// A claim of name 1 by the caller `scope`.
fn rival(scope: u8, request: u8, reach: Reach) -> KeyClaim {
    let fingerprint = fingerprint([request; 16], [scope; 16]);
    KeyClaim { fingerprint, rivals: Rivals { former_scope: None, reach }, ..claim(1, scope) }
}

pub async fn a_claim_yields_to_its_rivals_in_other_scopes(site: &impl Site) {
    async fn holder(store: &dyn Backend, claim: KeyClaim, now: u64) -> Option<(u8, KeyState)> {
        let held = store.claim(claim, at(now)).await.unwrap();
        store.settle(claim.key, claim.ticket, Settlement::Free).await.unwrap();
        held.map(|held| (held.scope[0], held.state))
    }
    let store = site.open(ROOMY, at(0)).await;
    let (pending, kept) = (rival(1, 1, Reach::All), rival(2, 2, Reach::All));
    for first in [pending, kept, pending] {
        assert_eq!(store.claim(first, at(0)).await, Ok(None), "other requests are no rivals");
    }
    store.settle(kept.key, kept.ticket, keep("result")).await.unwrap();
    let result = Some((2, KeyState::Kept("result".into())));
    assert_eq!(holder(&*store, rival(9, 1, Reach::All), 0).await, Some((1, KeyState::Pending)));
    assert_eq!(holder(&*store, rival(9, 2, Reach::All), 0).await, result);
    for request in [1, 2] {
        assert_eq!(holder(&*store, rival(9, request, Reach::Unknown), 0).await, None);
    }
    let rivals = Rivals { former_scope: Some([2; 16]), reach: Reach::None };
    assert_eq!(holder(&*store, KeyClaim { rivals, ..claim(1, 9) }, 0).await, result);
    let keyed = Some((rival(9, 2, Reach::All), "receipt".into()));
    assert!(store.insert(queued("a", 0), keyed, Room::NewWork, at(0)).await.unwrap().is_some());
    assert_eq!(take(&*store, "a", 0).await, []);

    let store = succeed(site, store).await;
    let unknown = Some((1, KeyState::Unknown));
    assert_eq!(holder(&*store, rival(9, 1, Reach::Unknown), LEASE_OVER).await, unknown);
    assert_eq!(holder(&*store, rival(9, 1, Reach::None), LEASE_OVER).await, None);
    assert_eq!(holder(&*store, rival(9, 2, Reach::All), TTL).await, None, "it has expired");

    // A fingerprint without parts may be of any request.
    store.claim(claim(1, 3), at(LEASE_OVER)).await.unwrap();
    let pending = Some((3, KeyState::Pending));
    assert_eq!(holder(&*store, rival(9, 4, Reach::All), LEASE_OVER).await, pending);
}

pub async fn one_of_many_racing_rivals_wins(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let claims = (0..50).map(|scope| store.claim(rival(scope, 1, Reach::All), at(0)));
    assert_eq!(join_all(claims).await.iter().filter(|it| **it == Ok(None)).count(), 1);
}

pub async fn only_its_own_ticket_settles_a_key(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let (first, second) = (claim(1, 1), claim(1, 1));
    store.claim(first, at(0)).await.unwrap();
    store.settle(first.key, first.ticket, Settlement::Free).await.unwrap();
    assert_eq!(store.claim(second, at(0)).await, Ok(None));

    for late in [Settlement::Free, Settlement::Unknown { expires: at(TTL) }, keep("late")] {
        store.settle(first.key, first.ticket, late).await.unwrap();
        assert_eq!(store.claim(claim(1, 1), at(0)).await, held(KeyState::Pending));
    }
}

pub async fn a_dead_owners_claim_is_unknown_until_it_expires(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    store.claim(claim(1, 1), at(0)).await.unwrap();
    let store = succeed(site, store).await;
    assert_eq!(store.claim(claim(1, 1), at(LEASE_OVER)).await, held(KeyState::Unknown));
    assert_eq!(store.claim(claim(1, 1), at(TTL)).await, Ok(None));
}

pub async fn another_owner_can_settle_an_open_claim(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let first @ KeyClaim { key, ticket, .. } = claim(1, 1);
    let open = |state| Ok(Some(OpenClaim { ticket, state }));
    assert_eq!(store.open_claim(key, at(0)).await, Ok(None));
    store.claim(first, at(0)).await.unwrap();
    assert_eq!(store.open_claim(key, at(TTL)).await, open(ClaimState::Pending));

    let (store, now) = (succeed(site, store).await, at(LEASE_OVER));
    assert_eq!(store.open_claim(key, now).await, open(ClaimState::Orphaned));
    store.settle(key, ticket, Settlement::Unknown { expires: at(TTL) }).await.unwrap();
    assert_eq!(store.open_claim(key, now).await, open(ClaimState::Unknown));
    assert_eq!(store.open_claim(key, at(TTL)).await, Ok(None));
    store.settle(key, ticket, keep("found")).await.unwrap();
    assert_eq!(store.open_claim(key, now).await, Ok(None));
    assert_eq!(store.claim(claim(1, 1), now).await, held(KeyState::Kept("found".into())));
}

pub async fn unconfirmed_writes_are_listed_only_when_asked_for(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let mut job = queued("a", 0);
    job.head = ended(&job, JobState::Dead).head;
    job.head.death.iter_mut().for_each(|death| death.reason = DeathReason::Unconfirmed);
    add(&*store, &job).await;
    assert_eq!(store.count_dead_letters(Filter::default()).await, Ok(0));
    assert_eq!(store.dead_letters(Filter::default(), None, 9).await, Ok(Vec::new()));
    let asked = Filter { reason: Some(DeathReason::Unconfirmed), ..Filter::default() };
    assert_eq!(store.dead_letters(asked, None, 9).await, Ok(vec![job.head]));
}

pub async fn forgetting_frees_only_unknown_keys(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    store.claim(claim(1, 0), at(0)).await.unwrap();
    let store = succeed(site, store).await;
    let now = at(LEASE_OVER);
    let unknown = || Some(Settlement::Unknown { expires: at(TTL) });
    let keys = [(1, 1, unknown()), (1, 2, unknown()), (1, 3, Some(keep("kept"))), (1, 4, None)];
    for (name, scope, how) in keys.into_iter().chain([(2, 1, unknown())]) {
        let claim = claim(name, scope);
        store.claim(claim, now).await.unwrap();
        if let Some(how) = how {
            store.settle(claim.key, claim.ticket, how).await.unwrap();
        }
    }

    assert_eq!(store.forget([1; 16], Some([1; 16])).await, Ok(1));
    assert_eq!(store.claim(claim(1, 2), now).await, held_in(2, KeyState::Unknown));
    assert_eq!(store.forget([1; 16], None).await, Ok(2));
    for scope in 0..3 {
        assert_eq!(store.claim(claim(1, scope), now).await, Ok(None));
    }
    assert_eq!(store.claim(claim(1, 3), now).await, held_in(3, KeyState::Kept("kept".into())));
    assert_eq!(store.claim(claim(1, 4), now).await, held_in(4, KeyState::Pending));
    assert_eq!(store.claim(claim(2, 1), now).await, held(KeyState::Unknown));
}

pub async fn a_keyed_job_is_added_once(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let (job, first) = (queued("a", 0), claim(1, 1));
    let insert = |job, claim| store.insert(job, Some((claim, "id".into())), Room::NewWork, at(0));
    assert_eq!(insert(job.clone(), first).await, Ok(None));
    assert_eq!(insert(job.clone(), first).await, Ok(None), "an insert is repeatable");
    assert_eq!(insert(queued("a", 0), claim(1, 1)).await, held(KeyState::Kept("id".into())));
    assert_eq!(store.job(job.head.id, true).await, Ok(Some(job.clone())));
    assert_eq!(ids(&take(&*store, "a", 0).await), [job.head.id]);

    let settle = |how| store.settle(first.key, first.ticket, how);
    settle(Settlement::Unknown { expires: at(TTL) }).await.unwrap();
    assert_eq!(store.claim(claim(1, 1), at(0)).await, held(KeyState::Unknown));
    settle(Settlement::Free).await.unwrap();
    assert_eq!(store.claim(claim(1, 1), at(0)).await, Ok(None));
}

pub async fn due_jobs_are_taken_once_in_order(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let jobs = [queued("a", 2), queued("a", 0), queued("a", 1), queued("a", 9), queued("b", 0)];
    for job in &jobs {
        add(&*store, job).await;
    }
    let ticket = FencingToken::random();
    for _ in 0..2 {
        let taken = store.take("a", 2, ticket, at(2)).await.unwrap();
        assert_eq!(ids(&taken.jobs), [jobs[1].head.id, jobs[2].head.id]);
        assert_eq!(taken.next_due, Some(at(2)));
        let head = JobHead { state: JobState::Sending, ..jobs[1].head.clone() };
        assert_eq!(taken.jobs[0], JobRow { head, ticket, ..jobs[1].clone() });
    }
    add(&*store, &jobs[1]).await;
    assert_eq!(ids(&take(&*store, "a", 2).await), [jobs[0].head.id], "nothing comes twice");

    let depths: Vec<_> = store.backlog().await.unwrap().into_iter().map(|it| it.depth).collect();
    assert_eq!(depths, [4, 1]);
    assert_eq!(store.take("b", 9, FencingToken::random(), at(2)).await.unwrap().next_due, None);
}

pub async fn large_jobs_are_taken_a_few_at_a_time(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    for (due, size) in [(0, TAKE_BYTES - 1), (1, 1), (2, 1)] {
        add(&*store, &JobRow { request: Some(vec![0; size].into()), ..queued("a", due) }).await;
    }
    assert_eq!(take(&*store, "a", 2).await.len(), 2);
    assert_eq!(take(&*store, "a", 2).await.len(), 1);
}

pub async fn an_update_needs_the_current_ticket(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let job = queued("a", 0);
    add(&*store, &job).await;
    let sending = take(&*store, "a", 0).await.remove(0);
    let done = ended(&job, JobState::Done);
    assert_eq!(store.update(job.ticket, done.clone(), Room::Answer).await, Ok(false));

    let head = JobHead { at: at(1), ..job.head.clone() };
    let again = JobChange { head, request: Some("new".into()), ..ended(&job, JobState::Dead) };
    for _ in 0..2 {
        assert_eq!(store.update(sending.ticket, again.clone(), Room::Answer).await, Ok(true));
    }
    assert_eq!(take(&*store, "a", 0).await, []);
    let sending = take(&*store, "a", 1).await.remove(0);
    assert_eq!(sending.request.unwrap(), "new");
    assert_eq!(store.job(job.head.id, false).await.unwrap().unwrap().request, None);

    assert_eq!(store.update(sending.ticket, done.clone(), Room::Answer).await, Ok(true));
    let kept = store.job(job.head.id, true).await.unwrap().unwrap();
    assert_eq!((kept.head, kept.progress, kept.request), (done.head, done.progress, None));
    assert_eq!(store.backlog().await, Ok(vec![]));
}

pub async fn a_dead_owners_jobs_are_taken_over(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let (sent, waiting) = (queued("a", 0), queued("a", 5));
    add(&*store, &sent).await;
    add(&*store, &waiting).await;
    let JobRow { head, ticket, .. } = take(&*store, "a", 0).await.remove(0);
    let marked = JobChange { head, ticket, progress: "marked".into(), request: None };
    assert_eq!(store.update(ticket, marked.clone(), Room::Answer).await, Ok(true));
    assert_eq!(take(&*store, "a", 0).await, []);

    let store = succeed(site, store).await;
    assert_eq!(store.update(ticket, marked, Room::Answer).await, Ok(false), "it is fenced off");
    let taken = take(&*store, "a", LEASE_OVER).await;
    assert_eq!(ids(&taken), [sent.head.id, waiting.head.id]);
    assert_eq!(taken[0].progress, "marked");

    store.update(taken[0].ticket, ended(&sent, JobState::Dead), Room::Answer).await.unwrap();
    let letter = store.job(sent.head.id, true).await.unwrap().unwrap();
    assert_eq!(letter.request, sent.request);
}

pub async fn dead_letters_are_filtered_paged_and_deleted(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let alive = queued("a", 0);
    add(&*store, &alive).await;
    let mut letters = Vec::new();
    for n in 0..30 {
        let mut job = queued(["a", "b"][n % 2], n as u64 / 4);
        job.head = ended(&job, JobState::Dead).head;
        job.head.route = ["x", "y", "z"][n % 3].into();
        if n % 5 == 0 {
            let rule = Some("down".into());
            job.head.death =
                Some(Death { reason: DeathReason::Expired, class: Class::Transient, rule });
        }
        add(&*store, &job).await;
        letters.push(job.head);
    }
    letters.sort_by_key(|head| std::cmp::Reverse(head.cursor()));

    let any = Filter::default;
    let rare = |head: &JobHead| head.death.as_ref().unwrap().rule.is_some();
    type Wanted = fn(&JobHead) -> bool;
    let cases: [(Filter, Wanted); 6] = [
        (any(), |_| true),
        (Filter { upstream: Some("a".into()), route: Some("y".into()), ..any() }, |head| {
            head.upstream == "a" && head.route == "y"
        }),
        (Filter { since: Some(at(2)), until: Some(at(5)), ..any() }, |head| {
            (at(2)..at(5)).contains(&head.at)
        }),
        (Filter { class: Some(Class::Transient), ..any() }, rare),
        (Filter { rule: Some("down".into()), ..any() }, rare),
        (Filter { reason: Some(DeathReason::Expired), ..any() }, rare),
    ];
    for (filter, wanted) in cases {
        let wanted: Vec<_> = letters.iter().filter(|head| wanted(head)).cloned().collect();
        assert_eq!(store.count_dead_letters(filter.clone()).await, Ok(wanted.len() as u64));
        let mut after = None;
        for page in wanted.chunks(3).chain([[].as_slice()]) {
            assert_eq!(store.dead_letters(filter.clone(), after, 3).await.unwrap(), page);
            after = page.last().map(JobHead::cursor);
        }
    }

    let of_b = letters.iter().filter(|head| head.upstream == "b").map(|head| head.id);
    assert_eq!(store.delete_dead_letters(of_b.chain([alive.head.id]).collect()).await, Ok(15));
    let left = Backlog { upstream: "a".into(), depth: 1, oldest: Some(at(0)), dead: 15 };
    assert_eq!(store.backlog().await, Ok(vec![left]));
}

pub async fn only_ended_jobs_are_swept(site: &impl Site) {
    let store = site.open(ROOMY, at(0)).await;
    let jobs = [queued("a", 0), queued("a", 0), queued("a", 0)];
    for job in &jobs {
        add(&*store, job).await;
    }
    for (job, state) in jobs.iter().zip([JobState::Done, JobState::Dead]) {
        store.update(job.ticket, ended(job, state), Room::Answer).await.unwrap();
    }
    for (now, kept) in [(TTL - 1, [true; 3]), (TTL, [false, false, true])] {
        store.maintain(at(now)).await.unwrap();
        for (job, kept) in jobs.iter().zip(kept) {
            assert_eq!(store.job(job.head.id, false).await.unwrap().is_some(), kept);
        }
    }
}

pub async fn a_full_store_still_records_outcomes(site: &impl Site) {
    let store = site.open(4 << 20, at(0)).await;
    let pending = claim(1, 1);
    store.claim(pending, at(0)).await.unwrap();
    let mut accepted = Vec::new();
    for (room, size) in [(Room::Spare, 1 << 16), (Room::NewWork, 1 << 16), (Room::NewWork, 1)] {
        let before = accepted.len();
        let refusal = loop {
            let job = JobRow { request: Some(vec![0; size].into()), ..queued("a", 0) };
            match store.insert(job.clone(), None, room, at(0)).await {
                Ok(_) => accepted.push(job),
                Err(error) => break error,
            }
            assert!(accepted.len() < 5000, "the limit is not kept");
        };
        assert_eq!(refusal, Error::Full);
        assert!(size == 1 || accepted.len() > before, "{room:?} has no room of its own");
    }
    assert!(!store.maintain(at(0)).await.unwrap().has_room);

    let huge = |room| Settlement::Keep { result: vec![0; 1 << 20].into(), expires: at(TTL), room };
    let settle = |how| store.settle(pending.key, pending.ticket, how);
    assert_eq!(settle(huge(Room::Answer)).await, Err(Error::Full));
    assert_eq!(settle(keep("kept")).await, Ok(()));
    assert_eq!(store.claim(claim(1, 1), at(0)).await, held(KeyState::Kept("kept".into())));
    for job in &accepted {
        let done = ended(job, JobState::Done);
        assert_eq!(store.update(job.ticket, done, Room::Outcome).await, Ok(true));
    }
    assert_eq!(store.claim(claim(2, 1), at(0)).await, Ok(None), "delivery made room");
}
