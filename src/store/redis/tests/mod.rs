//! Needs `redis-server` on the PATH: `cargo test -- --include-ignored`.

mod servers;

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use redis::cmd;
use servers::Servers;

use super::{Heard, Redis, Script};
use crate::{
    policy::Class,
    store::{Error, Time, backend::*, behaviour::behaviour_suite},
};

mod single {
    super::behaviour_suite!(super::Servers::single(), #[ignore = "needs redis-server"]);
}

mod cluster {
    super::behaviour_suite!(super::Servers::cluster(), #[ignore = "needs redis-server"]);
}

mod restricted {
    super::behaviour_suite!(super::Servers::restricted(), #[ignore = "needs redis-server"]);
}

const ROOMY: u64 = 1 << 30;
const NOW: Time = Time(4_000_000_000_000);
const HOUR: Duration = Duration::from_secs(3600);

fn claim() -> KeyClaim {
    let key = KeyId { name: [1; 16], scope: [2; 16] };
    KeyClaim {
        key,
        fingerprint: [7; 16],
        ticket: FencingToken::random(),
        expires: NOW.plus(HOUR),
        rivals: Default::default(),
        max_result: u32::MAX,
    }
}

async fn state_of_key(store: &Redis) -> Option<KeyState> {
    store.claim(claim(), NOW).await.unwrap().map(|held| held.state)
}

fn job() -> JobRow {
    let head = JobHead {
        id: JobId::new(NOW),
        upstream: "a".into(),
        route: "default".into(),
        state: JobState::Queued,
        queued_at: NOW,
        at: NOW,
        keep_until: None,
        death: None,
    };
    JobRow {
        head,
        ticket: FencingToken::random(),
        progress: Bytes::new(),
        request: Some("a".into()),
    }
}

async fn take(store: &Redis) -> Vec<JobRow> {
    store.take("a", 10, FencingToken::random(), NOW).await.unwrap().jobs
}

#[tokio::test]
#[ignore = "needs redis-server"]
#[should_panic(expected = "undeclared key b")]
async fn a_script_that_touches_an_undeclared_key_fails_its_test() {
    let servers = Servers::single();
    let script = Script::new("redis.pcall('DEL', KEYS[1], 'b')");
    let _ = servers.link().run::<()>(&script, &["a"], 0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_that_race_for_one_queue_take_each_job_once() {
    let servers = Servers::single();
    let replicas = join_all((0..10).map(|_| servers.replica(ROOMY))).await;
    let jobs = Vec::from_iter((0..500).map(|_| job()));
    for job in &jobs {
        replicas[0].insert(job.clone(), None, Room::NewWork, NOW).await.unwrap();
    }
    let drain = async |store: &Redis| {
        let mut ids = Vec::new();
        loop {
            let taken = store.take("a", 10, FencingToken::random(), NOW).await.unwrap();
            ids.extend(taken.jobs.iter().map(|row| row.head.id));
            if taken.next_due.is_none() {
                return ids;
            }
        }
    };
    let mut taken = join_all(replicas.iter().map(drain)).await.concat();
    let mut wanted = Vec::from_iter(jobs.iter().map(|row| row.head.id));
    taken.sort();
    wanted.sort();
    assert_eq!(taken, wanted);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_slower_clock_does_not_hasten_the_lease_clock() {
    let servers = Servers::restricted();
    let store = servers.replica(ROOMY).await;
    let (server, field) = (&servers.nodes[0], ("test:{store}:meta", "ticked"));
    let ahead = Time::now().0 + 2500;
    server.ask::<()>(cmd("HSET").arg((field, ahead)));
    store.maintain(NOW).await.unwrap();
    assert!(server.ask::<i64>(cmd("HGET").arg(field)) >= ahead);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_outage_ends_no_lease() {
    let servers = Servers::single();
    let (owner, other) = (servers.replica(ROOMY).await, servers.replica(ROOMY).await);
    owner.claim(claim(), NOW).await.unwrap();
    owner.insert(job(), None, Room::NewWork, NOW).await.unwrap();
    assert_eq!(take(&owner).await.len(), 1);

    let an_hour_ago = ("test:{store}:meta", "ticked", -3_600_000);
    servers.nodes[0].ask::<()>(cmd("HINCRBY").arg(an_hour_ago));
    other.maintain(NOW).await.unwrap();
    assert_eq!(state_of_key(&other).await, Some(KeyState::Pending));
    assert_eq!(take(&other).await, []);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_stalled_owner_is_shut_out_of_its_jobs_but_settles_its_keys() {
    let servers = Servers::single();
    let (stalled, heir) = (servers.replica(ROOMY).await, servers.replica(ROOMY).await);
    let first = claim();
    stalled.claim(first, NOW).await.unwrap();
    stalled.insert(job(), None, Room::NewWork, NOW).await.unwrap();
    let JobRow { head, ticket, .. } = take(&stalled).await.remove(0);

    servers.pass(HOUR).await;
    heir.maintain(NOW).await.unwrap();
    assert_eq!(state_of_key(&heir).await, Some(KeyState::Unknown));

    stalled.maintain(NOW).await.unwrap();
    let mark = JobChange { head, ticket, progress: "sending".into(), request: None };
    assert_eq!(stalled.update(ticket, mark, Room::Answer).await, Ok(false));
    let kept = Settlement::Keep { result: "ok".into(), expires: first.expires, room: Room::Answer };
    stalled.settle(first.key, first.ticket, kept).await.unwrap();
    assert_eq!(state_of_key(&heir).await, Some(KeyState::Kept("ok".into())));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn commands_that_arrive_late_hold_nothing() {
    let servers = Servers::single();
    let store = servers.replica(ROOMY).await;
    let late = claim();
    store.settle(late.key, late.ticket, Settlement::Free).await.unwrap();
    assert!(store.claim(late, NOW).await.is_err());
    assert_eq!(state_of_key(&store).await, None);

    assert_eq!(take(&store).await, []);
    store.insert(job(), None, Room::NewWork, NOW).await.unwrap();
    store.takes.store(0, Relaxed);
    assert_eq!(take(&store).await, []);
    assert_eq!(take(&store).await.len(), 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_enqueue_cut_short_keeps_its_key_only_if_its_job_was_added() {
    for was_added in [true, false] {
        let servers = Servers::single();
        let (cut, other) = (servers.replica(ROOMY).await, servers.replica(ROOMY).await);
        let (job, enqueue) = (job(), cut.enqueue_of(JobId([9; 16])));
        let job = JobRow { head: JobHead { id: enqueue.job, ..job.head }, ..job };
        cut.take_key(claim(), Some((enqueue, b"receipt")), NOW).await.unwrap();
        assert_eq!(state_of_key(&other).await, Some(KeyState::Pending));

        let add = || cut.insert_job(&job, Room::NewWork, Some(enqueue.deadline));
        if was_added {
            add().await.unwrap();
        }
        servers.pass(HOUR).await;
        assert_eq!(state_of_key(&other).await, was_added.then(|| KeyState::Kept("receipt".into())));
        assert_eq!(add().await.is_ok(), was_added);
        assert_eq!(take(&other).await.len(), usize::from(was_added));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_share_one_size_and_what_expires_leaves_nothing_behind() {
    let servers = Servers::single();
    let (first, second) = (servers.replica(1 << 20).await, servers.replica(1 << 20).await);
    let named = |n: u16| {
        let name = [n.to_le_bytes(); 8].concat().try_into().unwrap();
        KeyClaim { key: KeyId { name, scope: [0; 16] }, ..claim() }
    };
    let mut claims = 0;
    while first.claim(named(claims), NOW).await != Err(Error::Full) {
        claims += 1;
        assert!(claims < 5000, "the limit is not kept");
    }
    for _ in 0..2 {
        servers.pass(HOUR).await;
        second.maintain(NOW).await.unwrap();
    }
    assert_eq!(second.claim(named(claims), NOW).await, Err(Error::Full));

    servers.pass(HOUR).await;
    assert_eq!(second.maintain(NOW.plus(HOUR)).await.unwrap().used, 0);
    let left: Vec<String> = servers.nodes[0].ask(cmd("KEYS").arg("*"));
    assert!(left.iter().all(|key| key.ends_with(":meta") || key.ends_with(":owners")), "{left:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn at_maxmemory_new_work_is_refused_and_outcomes_are_recorded() {
    let servers = Servers::single();
    let store = servers.replica(ROOMY).await;
    let first = claim();
    store.claim(first, NOW).await.unwrap();
    store.insert(job(), None, Room::NewWork, NOW).await.unwrap();
    servers.nodes[0].ask::<()>(cmd("CONFIG").arg(("SET", "maxmemory", 1)));

    assert!(!store.maintain(NOW).await.unwrap().has_room);
    assert_eq!(store.insert(job(), None, Room::NewWork, NOW).await, Err(Error::Full));
    let JobRow { head, ticket, progress, .. } = take(&store).await.remove(0);
    let head = JobHead { state: JobState::Done, ..head };
    let done = JobChange { head, ticket: FencingToken::random(), progress, request: None };
    assert_eq!(store.update(ticket, done, Room::Outcome).await, Ok(true));
    let expires = first.expires;
    store.settle(first.key, first.ticket, Settlement::Unknown { expires }).await.unwrap();
    assert_eq!(state_of_key(&store).await, Some(KeyState::Unknown));
}

/// `SEAWALL_TEST_LETTERS=100000` and `--nocapture` make this a measurement.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn many_kinds_of_letter_are_paged_in_order() {
    let count = std::env::var("SEAWALL_TEST_LETTERS").map_or(2000, |it| it.parse().unwrap());
    let servers = Servers::single();
    let store = servers.replica(ROOMY).await;
    let letter = |n: i64| {
        let rule = Some(if n == 7 { "rare".into() } else { format!("rule{}", n % 40) });
        let death = Some(Death { reason: DeathReason::Refused, class: Class::Permanent, rule });
        let job = job();
        let head = JobHead { state: JobState::Dead, at: Time(n / 300), death, ..job.head };
        JobRow { head, ..job }
    };
    let letters = Vec::from_iter((0..count).map(letter));
    stream::iter(letters.clone())
        .for_each_concurrent(64, async |letter| {
            assert_eq!(store.insert(letter, None, Room::Spare, NOW).await, Ok(None));
        })
        .await;
    let server = &servers.nodes[0];
    server.ask::<()>(cmd("CONFIG").arg("RESETSTAT"));

    let rare = Filter { rule: Some("rare".into()), ..Filter::default() };
    assert_eq!(store.dead_letters(rare, None, 50).await, Ok(vec![letters[7].head.clone()]));
    assert_eq!(store.count_dead_letters(Filter::default()).await, Ok(count as u64));
    let mut wanted = Vec::from_iter(letters.into_iter().map(|letter| letter.head));
    wanted.sort_by_key(|head| std::cmp::Reverse(head.cursor()));
    let mut after = None;
    for page in wanted.chunks(1000) {
        assert_eq!(store.dead_letters(Filter::default(), after, 1000).await.unwrap(), page);
        after = page.last().map(JobHead::cursor);
    }
    let stats: String = server.ask(cmd("INFO").arg(("commandstats", "latencystats", "memory")));
    let is_telling = |line: &&str| line.contains("evalsha") || line.starts_with("used_memory:");
    stats.lines().filter(is_telling).for_each(|line| println!("{line}"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn scripts_and_subscriptions_outlive_their_connections() {
    for servers in [Servers::single(), Servers::cluster()] {
        let (store, link) = (servers.replica(ROOMY).await, servers.link());
        let mut news = link.subscribe("news".into());
        assert_eq!(news.recv().await, Some(Heard::Subscribed));
        assert_eq!(state_of_key(&store).await, None);
        for node in &servers.nodes {
            node.ask::<()>(cmd("SCRIPT").arg("FLUSH"));
            for kind in ["normal", "pubsub"] {
                node.ask::<()>(cmd("CLIENT").arg(("KILL", "TYPE", kind)));
            }
        }
        assert_eq!(state_of_key(&store).await, Some(KeyState::Pending));
        assert_eq!(news.recv().await, Some(Heard::Subscribed));
        link.query::<()>(cmd("PUBLISH").arg(("news", "hello"))).await.unwrap();
        assert_eq!(news.recv().await, Some(Heard::Message("hello".into())));
    }
}
