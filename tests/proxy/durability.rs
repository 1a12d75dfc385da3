//! The store under crashes, full disks and other processes.

use std::collections::HashMap;

use futures_util::future::join_all;

use crate::{
    idempotency::{KEYED, write},
    queue::{QUEUED, enqueue, later, reaches},
    support::*,
};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// An app that repeats each call, under its key, until it has an answer.
struct App {
    name: usize,
    answers: Vec<(String, Answer)>,
}

impl App {
    fn next_key(&self) -> String {
        format!("{}-{}", self.name, self.answers.len())
    }

    async fn call_until_cut_off(&mut self, seawall: &Seawall, mut wire: Wire) {
        loop {
            let key = self.next_key();
            let call = seawall.post("/api/orders").body(key.clone());
            let call = match self.name % 3 {
                0 => call.header("idempotency-key", &key),
                1 => later(call.header("idempotency-key", &key)),
                // With no key it must not repeat, so each try is a call of its own.
                _ => later(call.body(format!("{key} {}", fastrand::u64(..)))),
            };
            let body = String::from_utf8(call.body.clone().unwrap().into()).unwrap();
            let Ok(answer) = call.on(&mut wire).await else { return };
            self.answers.push((body, answer));
            sleep(ms(2)).await;
        }
    }
}

/// `SEAWALL_KILLS=200` is the long form, and `SEAWALL_SEED` picks other moments.
#[tokio::test]
async fn kills_under_load_lose_nothing_and_repeat_nothing() {
    let (kills, seed) = (setting("SEAWALL_KILLS", 5), setting("SEAWALL_SEED", 1));
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut delays = rng.fork();
    let upstream =
        Upstream::with(move |seen| wait(ms(delays.u64(0..4))).then(ok(seen.body.clone())));
    let mut seawall = Seawall::before(&upstream, QUEUED).await;
    let mut apps: Vec<_> = (0..9).map(|name| App { name, answers: Vec::new() }).collect();

    for _ in 0..kills {
        let wires = join_all(apps.iter().map(|_| Wire::connect(seawall.address))).await;
        let load =
            apps.iter_mut().zip(wires).map(|(app, wire)| app.call_until_cut_off(&seawall, wire));
        let kill = async {
            upstream.has_seen(upstream.count() + rng.usize(1..60)).await;
            seawall.signal("KILL").await;
        };
        tokio::join!(join_all(load), kill);
        seawall.restart().await;
    }

    let mut ends = Vec::new();
    let mut wire = Wire::connect(seawall.address).await;
    for (body, answer) in apps.into_iter().flat_map(|app| app.answers) {
        let delivered = match answer.status {
            200 => answer.text() == body,
            202 => {
                let status = seawall.get(answer.header("location").unwrap());
                let mut job = Value::Null;
                eventually("the job to end", async || {
                    job = status.clone().on(&mut wire).await.unwrap().json();
                    job["state"] == "done" || job["state"] == "dead"
                })
                .await;
                assert!(
                    job["response"]["body"] == *body || job["reason"] == "outcome_unknown",
                    "{job}"
                );
                job["state"] == "done"
            }
            _ => false,
        };
        assert!(delivered || answer.status == 202 || answer.is_outcome_unknown(), "{answer:?}");
        ends.push((body, delivered));
    }

    let mut arrivals = HashMap::<String, u32>::new();
    for seen in upstream.seen() {
        *arrivals.entry(seen.text().into()).or_default() += 1;
    }
    assert_eq!(arrivals.iter().find(|(_, count)| **count > 1), None, "seed {seed}");
    let lost = ends.iter().find(|(body, delivered)| *delivered && !arrivals.contains_key(body));
    assert_eq!(lost, None, "seed {seed}");
    let delivered = ends.iter().filter(|(_, delivered)| *delivered).count();
    assert!(delivered > 0);
    println!("{kills} kills: {} calls, {delivered} delivered, the rest unknown", ends.len());
}

/// Enqueues behind a held call until the store refuses, and returns what it accepted.
async fn fill(seawall: &Seawall) -> Vec<String> {
    let mut accepted = Vec::new();
    loop {
        let answer = later(seawall.post("/api/orders").body(noise(32 * KIB))).await;
        if answer.status != 202 {
            answer.assert_error(503, "store_unavailable");
            assert!(!accepted.is_empty());
            return accepted;
        }
        accepted.push(answer.header("location").unwrap().to_owned());
        assert!(accepted.len() < 500, "the store takes more than it has room for");
    }
}

fn one_at_a_time(upstream: &Upstream) -> Policy {
    let policy = Policy::api(upstream, QUEUED).upstream("api", upstream, "concurrency: { max: 1 }");
    policy.upstream("other", upstream, KEYED)
}

#[tokio::test]
async fn a_full_store_refuses_new_work_and_finishes_the_old() {
    let upstream = Upstream::in_turn([hold(), ok("done")]);
    let seawall = one_at_a_time(&upstream).set("store: { max_size: 2MiB }").start().await;
    let under_way = write(&seawall, "k").spawn();
    let held = upstream.held().await;
    let accepted = fill(&seawall).await;
    assert_eq!(seawall.metric("seawall_store_up").await, 0.0);
    assert_eq!(seawall.post("/other/orders").await.text(), "done");

    held.send(ok("kept"));
    assert_eq!(under_way.await.text(), "kept");
    assert_eq!(write(&seawall, "k").await.text(), "kept");
    for location in &accepted {
        reaches(seawall.get(location), "done").await;
    }
    assert_eq!(upstream.count(), accepted.len() + 2);
    enqueue(seawall.post("/api/orders")).await;
    assert_eq!(seawall.metric("seawall_store_up").await, 1.0);
}

/// A limit on file size makes real writes fail, and needs no privilege.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_loses_nothing_that_was_acknowledged() {
    let upstream = Upstream::in_turn([hold(), ok("done")]);
    let seawall = one_at_a_time(&upstream).start().await;
    let under_way = write(&seawall, "k").spawn();
    let held = upstream.held().await;
    let (usual, most) = rlimit::Resource::FSIZE.get().unwrap();
    let limit_files = |size| {
        let limits = Some((size, most));
        rlimit::prlimit(seawall.pid() as i32, rlimit::Resource::FSIZE, limits, None).unwrap();
    };
    let mut accepted = Vec::new();
    for _ in 0..20 {
        accepted.push(enqueue(seawall.post("/api/orders")).await);
    }
    limit_files(0);
    for refused in [write(&seawall, "new"), later(seawall.post("/api/orders"))] {
        refused.await.assert_error(503, "store_unavailable");
    }
    assert_eq!(seawall.post("/other/orders").await.text(), "done");
    held.send(ok("kept"));
    assert_eq!(under_way.await.text(), "kept");
    seawall.logged(|line| line["message"] == "the store will be tried again").await;
    assert_eq!(upstream.count(), 2, "a send that cannot be recorded must wait");

    limit_files(usual);
    assert_eq!(write(&seawall, "k").await.text(), "kept");
    for location in &accepted {
        reaches(seawall.get(location), "done").await;
    }
    assert_eq!(upstream.count(), accepted.len() + 2);
    eventually("room for new work", async || write(&seawall, "new").await.status == 200).await;
}

#[tokio::test]
async fn a_store_that_cannot_be_opened_stops_only_keyed_writes() {
    let upstream = Upstream::always(ok("done"));
    let seawall = Policy::api(&upstream, KEYED).file("state", "not a folder").start().await;
    write(&seawall, "k").await.assert_error(503, "store_unavailable");
    seawall
        .logged(|line| line["error"].as_str().is_some_and(|it| it.contains("state/seawall")))
        .await;
    assert!(seawall.metrics().await.contains("seawall_store_up 0"));
    assert_eq!((seawall.post("/api/orders").await.text(), upstream.count()), ("done", 1));

    std::fs::remove_file(seawall.folder().join("state")).unwrap();
    eventually("the store to open", async || write(&seawall, "k").await.status == 200).await;
}

#[tokio::test]
async fn a_second_process_or_a_wrong_key_is_refused_at_start() {
    let upstream = Upstream::always(ok("done"));
    let policy = Policy::api(&upstream, KEYED).set("store: { path: ./kept }");
    let mut seawall = policy.env("SEAWALL_STORE_KEY", &"1".repeat(64)).start().await;
    write(&seawall, "k").await;
    let folder = seawall.folder().to_owned();
    let refusal = async |key: String| {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_seawall"));
        command.args(["run", POLICY_FILE]).current_dir(&folder).env("SEAWALL_STORE_KEY", key);
        let output = soon("a refusal", command.kill_on_drop(true).output()).await.unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal("1".repeat(64)).await.contains("another seawall is using the store"));
    seawall.kill().await;
    assert!(refusal("2".repeat(64)).await.contains("encrypted under another key"));
    assert!(refusal("short".into()).await.contains("64 hex digits"));
    seawall.restart().await;
    assert_eq!(write(&seawall, "k").await.source(), Some("replay"));
}
