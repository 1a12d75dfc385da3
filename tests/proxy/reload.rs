//! Editing the policy of a running proxy.

use std::{cell::Cell, fs, os::unix::fs::symlink, path::Path};

use crate::support::*;

const RELOAD_OK: &str = "seawall_policy_reload_ok";

fn versioned(upstream: &Upstream, version: u32) -> Policy {
    Policy::api(upstream, &format!("headers: {{ x-version: '{version}' }}"))
}

fn echo_version() -> Upstream {
    Upstream::with(|seen| ok(seen.header("x-version").unwrap().to_owned()))
}

async fn serves_version(seawall: &Seawall, version: u32) {
    let is_served = async || seawall.get("/api/x").await.text() == version.to_string();
    eventually(&format!("version {version}"), is_served).await;
}

#[tokio::test]
async fn streams_buckets_breakers_pauses_and_memory_survive_an_unrelated_edit() {
    let upstream = Upstream::with(|seen| match seen.target[1..].parse() {
        Ok(429) => throttle(29_000),
        Ok(code) => status(code),
        Err(_) => events().then(chunk("data: 1\n\n")).then(hold()),
    });
    let rule =
        "rules: { name: bad, when: { status: 422 }, class: permanent, remember: { for: 1h } }";
    let policy = Policy::api(&upstream, rule)
        .upstream("limited", &upstream, "rate_limit: { requests: 1/h }")
        .upstream("broken", &upstream, "breaker: { failures: 1, open_for: 1h }")
        .upstream("paused", &upstream, &format!("{{ timeout: {{ total: 5s }}, {PAUSES} }}"))
        .set("defaults: { retry: off }");
    let seawall = policy.start().await;
    let stream = seawall.get("/api/stream").open().await;
    together(["/limited/200", "/broken/503", "/paused/429", "/api/422"].map(|t| seawall.get(t)))
        .await;

    seawall
        .reload(&policy.upstream("new", &upstream, "").set("defaults: { headers: { a: b } }"))
        .await;
    assert_eq!(seawall.get("/new/200").await.status, 200);
    seawall.get("/limited/200").await.assert_error(429, "rate_limited");
    seawall.get("/broken/200").await.assert_error(503, "circuit_open");
    seawall.get("/paused/200").await.assert_error(429, "rate_limited");
    assert_eq!(seawall.get("/api/422").await.source(), Some("memory"));
    upstream.held().await.send(chunk("data: 2\n\n").then(end()));
    assert_eq!(stream.rest().await.unwrap(), "data: 1\n\ndata: 2\n\n");
}

#[tokio::test]
async fn a_removed_upstream_finishes_its_calls_and_takes_no_more() {
    let upstream = Upstream::always(hold());
    let seawall = Policy::api(&upstream, "").upstream("old", &upstream, "").start().await;
    let (call, held) = (seawall.get("/old/x").spawn(), upstream.held().await);
    seawall.reload(&Policy::api(&upstream, "")).await;

    seawall.get("/old/x").await.assert_error(404, "unknown_upstream");
    held.send(ok("done"));
    assert_eq!(call.await.text(), "done");
    assert!(
        !seawall
            .metrics()
            .await
            .lines()
            .any(|l| l.starts_with("seawall_breaker_state") && l.contains("old"))
    );
}

#[tokio::test]
async fn a_new_url_starts_with_a_clean_slate() {
    let (broken, moved) = (Upstream::always(status(503)), Upstream::always(ok("moved")));
    let settings = "{ retry: off, breaker: { failures: 1, open_for: 1h } }";
    let seawall = Seawall::before(&broken, settings).await;
    seawall.get("/api/x").await;
    seawall.reload(&Policy::api(&moved, settings)).await;
    assert_eq!(seawall.get("/api/x").await.text(), "moved");
}

#[tokio::test]
async fn a_bad_edit_is_reported_and_the_old_policy_serves_on() {
    let upstream = echo_version();
    let seawall = versioned(&upstream, 0).start().await;
    let typo = versioned(&upstream, 99).upstream("api", &upstream, "retrry: off").yaml();
    for (version, bad) in (0..).zip([&typo, "upstreams: [", ""]) {
        seawall.write_policy(bad);
        seawall.signal("HUP").await;
        seawall.metric_reaches(RELOAD_OK, 0).await;
        assert_eq!(seawall.get("/api/x").await.text(), version.to_string());

        seawall.reload(&versioned(&upstream, version + 1)).await;
        seawall.metric_reaches(RELOAD_OK, 1).await;
    }
    seawall.logged(|line| line.to_string().contains("retrry")).await;
}

#[tokio::test]
async fn an_edited_file_is_noticed_with_no_signal() {
    let upstream = echo_version();
    let seawall = versioned(&upstream, 1).start().await;
    fs::write(seawall.folder().join(POLICY_FILE), versioned(&upstream, 2).yaml()).unwrap();
    serves_version(&seawall, 2).await;
}

/// Does what the kubelet does to a mounted ConfigMap.
fn publish(mount: &Path, upstream: &Upstream, version: u32) {
    let revision = format!("..revision_{version}");
    fs::create_dir_all(mount.join(&revision)).unwrap();
    fs::write(mount.join(&revision).join(POLICY_FILE), versioned(upstream, version).yaml())
        .unwrap();
    symlink(revision, mount.join("..data_tmp")).unwrap();
    fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
}

#[tokio::test]
async fn each_swap_of_a_config_map_is_applied() {
    let (upstream, folder) = (echo_version(), tempfile::tempdir().unwrap());
    let mount = folder.path().join("mount");
    publish(&mount, &upstream, 1);
    symlink(Path::new("..data").join(POLICY_FILE), mount.join(POLICY_FILE)).unwrap();
    let seawall = Seawall::start_in(folder, "mount", &Policy::new()).await;
    for version in [2, 3] {
        publish(&mount, &upstream, version);
        serves_version(&seawall, version).await;
    }
}

#[tokio::test]
async fn a_renewed_certificate_file_is_picked_up() {
    let (old, new) = (Authority::new(), Authority::new());
    let upstream = Upstream::always(ok("")).tls(new.issue("127.0.0.1").server());
    let settings = "{ tls: { ca_file: ca.pem }, retry: off, breaker: off }";
    let seawall = Policy::api(&upstream, settings).file("ca.pem", &old.pem).start().await;
    assert_eq!(seawall.get("/api/x").await.status, 502);
    fs::write(seawall.folder().join("ca.pem"), &new.pem).unwrap();
    eventually("the new authority", async || seawall.get("/api/x").await.status == 200).await;
}

#[tokio::test]
async fn a_hundred_reloads_under_load_fail_no_call() {
    let upstream = echo_version();
    let seawall = versioned(&upstream, 0).start().await;
    let done = Cell::new(false);
    let caller = async |_| {
        let mut wire = Wire::connect(seawall.address).await;
        while !done.get() {
            let answer = seawall.post("/api/x").body("order").on(&mut wire).await.unwrap();
            assert_eq!((answer.status, answer.attempts()), (200, 1));
        }
    };
    let editor = async {
        for version in 1..=100 {
            seawall.write_policy(&versioned(&upstream, version).yaml());
            seawall.signal("HUP").await;
            serves_version(&seawall, version).await;
        }
        done.set(true);
    };
    tokio::join!(futures_util::future::join_all((0..4).map(caller)), editor);

    seawall.metric_reaches("seawall_requests_total", upstream.count() as u32).await;
    assert!(upstream.connections() < 50, "the pool did not survive");
}

#[tokio::test]
async fn a_changed_limit_takes_effect_and_counts_the_calls_in_flight() {
    let upstream = Upstream::always(hold());
    let slots = |max| Policy::api(&upstream, &format!("concurrency: {{ max: {max} }}"));
    let seawall = slots(1).start().await;
    let _first = (seawall.get("/api/first").spawn(), upstream.held().await);
    let _second = seawall.line_up(seawall.get("/api/second")).await;

    seawall.reload(&slots(2)).await;
    let _third = seawall.get("/api/third").spawn();
    upstream.has_seen(2).await;
    seawall.metric_reaches("seawall_waiting", 1).await;
    assert_eq!(upstream.targets(), ["/first", "/second"]);
}
