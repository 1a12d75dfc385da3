//! The list of unknown outcomes, and what a verdict does.

use crate::{
    idempotency::{KEYED, assert_unknown, write},
    queue::{QUEUED, enqueue, later, reaches},
    support::*,
};

const GAUGE: &str = r#"seawall_unknown_outcomes{upstream="api"}"#;

/// Waits for the gauge, and gives the list.
async fn listed(seawall: &Seawall, count: u32) -> Vec<Value> {
    seawall.metric_reaches(GAUGE, count).await;
    let page = seawall.admin_call("GET", "/api/unknown?limit=1000").await.json();
    assert_eq!(page["total"], count, "{page}");
    page["outcomes"].as_array().unwrap().clone()
}

async fn resolve(seawall: &Seawall, arguments: &str) -> String {
    seawall.command(&format!("unknown resolve {arguments}")).await.unwrap()
}

async fn stages(seawall: &Seawall, id: &str) -> Vec<Value> {
    let found = seawall.admin_call("GET", &format!("/api/calls?id={id}")).await.json();
    let stage = |call: &Value| {
        call[if call["record"].is_null() { "recent" } else { "record" }]["stage"].clone()
    };
    found["calls"].as_array().unwrap().iter().map(stage).collect()
}

#[tokio::test]
async fn a_lost_text_is_listed_with_no_store_and_a_verdict_keeps_or_lifts_its_hold() {
    let upstream = Upstream::in_turn([reset(), reset(), ok("{}")]);
    let seawall = Seawall::before(&upstream, TWILIO).await;
    let text = |to: &str| seawall.text_message("+15550001", to).bearer("hush-hush-hush");
    for (id, to) in [("went", "+15550002"), ("lost", "+15550003")] {
        assert!(text(to).header("x-correlation-id", id).await.is_outcome_unknown());
        assert_eq!(text(to).await.attempts(), 0, "a repeat is held, and is not listed");
    }
    let entries = listed(&seawall, 2).await;
    assert!(entries.iter().all(|it| it["kept_in"] == "memory" && it["cause"] == "no_answer"));
    let line = seawall.logged(|line| line["message"] == "outcome unknown").await;
    assert_eq!(line["correlation_id"], "went");
    assert!(seawall.command("status").await.unwrap().contains("2 writes may or may not"));

    let shown = seawall.command("unknown show lost").await.unwrap();
    assert!(shown.contains("+15550003") && !shown.contains("hush"), "{shown}");
    resolve(&seawall, "went --happened").await;
    resolve(&seawall, "lost --did-not-happen").await;
    assert_eq!(text("+15550002").await.attempts(), 0);
    assert_eq!(text("+15550003").await.status, 200);

    listed(&seawall, 0).await;
    assert_eq!(stages(&seawall, "went").await, ["happened"]);
    assert!(seawall.command("unknown resolve went --happened").await.is_err());
    assert!(!seawall.folder().join("state/seawall/store.db").exists());
    assert!(!(seawall.log_text() + &seawall.metrics().await).contains("1555000"));
}

#[tokio::test]
async fn a_keyed_write_outlasts_a_restart_and_a_verdict_settles_its_key() {
    let upstream = Upstream::in_turn([reset(), status(500), reset(), ok("sent")]);
    let mut seawall = Seawall::before(&upstream, KEYED).await;
    for key in ["went", "lost", "whatever"] {
        assert!(write(&seawall, key).await.is_outcome_unknown());
        assert_unknown(&write(&seawall, key).await);
    }
    seawall.stop().await;
    seawall.restart().await;

    assert!(seawall.command("unknown list").await.unwrap().contains("status_500"));
    assert!(listed(&seawall, 3).await.iter().all(|it| it["kept_in"] == "store"));
    assert_eq!(seawall.command("dlq list").await.unwrap(), "No dead letters.\n");
    assert_eq!(seawall.metric("seawall_dead_letters").await, 0.0);
    let id = listed(&seawall, 3).await[0]["id"].as_str().unwrap().to_owned();
    assert!(seawall.command(&format!("dlq replay {id} --include-unknown")).await.is_err());

    resolve(&seawall, "went --happened").await;
    resolve(&seawall, "lost --did-not-happen").await;
    resolve(&seawall, "--all --dismiss").await;
    let confirmed = write(&seawall, "went").await;
    confirmed.assert_error(422, "idempotency_conflict");
    assert!(confirmed.text().contains("confirmed") && !confirmed.is_outcome_unknown());
    assert_eq!(write(&seawall, "lost").await.text(), "sent");
    assert_unknown(&write(&seawall, "whatever").await);
    listed(&seawall, 0).await;
    assert_eq!(upstream.count(), 4);
}

#[tokio::test]
async fn a_verdict_delivers_a_dead_letter_or_lets_it_be_replayed() {
    let upstream = Upstream::in_turn([reset(), reset(), reset(), ok("sent")]);
    let policy = Policy::api(&upstream, QUEUED).upstream("api", &upstream, "dead_letter: true");
    let seawall = policy.start().await;
    let mut jobs = Vec::new();
    for key in ["went", "lost"] {
        jobs.push(seawall.get(&enqueue(write(&seawall, key)).await));
        reaches(jobs.last().unwrap().clone(), "dead").await;
    }
    assert_unknown(&seawall.post("/api/live").header("x-correlation-id", "live").await);
    assert!(listed(&seawall, 3).await.iter().all(|it| it["kept_in"] == "dead_letter"));

    resolve(&seawall, "went live --happened").await;
    assert_eq!(jobs[0].clone().await.json()["resolution"]["stage"], "happened");
    later(write(&seawall, "went")).await.assert_error(422, "idempotency_conflict");
    assert!(resolve(&seawall, "lost --did-not-happen").await.contains("dlq replay"));
    listed(&seawall, 0).await;
    assert_eq!(upstream.count(), 3, "a verdict sends nothing");

    assert!(seawall.command("dlq replay --all").await.unwrap().contains("Queued 1 dead letter."));
    assert_eq!(reaches(jobs[1].clone(), "done").await["response"]["body"], "sent");
    assert_eq!(stages(&seawall, "lost").await, ["delivered"]);
    assert_eq!(upstream.count(), 4);
}

#[tokio::test]
async fn a_caller_that_leaves_a_write_on_the_wire_is_listed_and_one_that_leaves_a_read_is_not() {
    let upstream = Upstream::always(hold());
    let policy = Policy::api(&upstream, "").upstream("kept", &upstream, "dead_letter: true");
    let policy = policy.set("upstreams: { pool: { pool: [api, kept] } }");
    let seawall = policy.start().await;
    for call in [
        seawall.get("/api/x"),
        seawall.post("/api/x"),
        seawall.post("/kept/x"),
        seawall.post("/pool/x"),
    ] {
        let pending = call.spawn();
        let held = upstream.held().await;
        pending.hang_up().await;
        held.abandoned().await;
    }
    seawall.metric_reaches("seawall_unknown_outcomes", 3).await;
    assert_eq!(
        seawall.admin_call("GET", "/api/unknown?upstream=api").await.json()["outcomes"][0]["cause"],
        "caller_left"
    );
}

#[tokio::test]
async fn a_keyed_write_that_a_crash_cut_off_is_listed_once_by_its_repeats() {
    let upstream = Upstream::in_turn([hold(), ok("sent")]);
    let mut seawall = Seawall::before(&upstream, KEYED).await;
    let mut wire = Wire::connect(seawall.address).await;
    write(&seawall, "k").write(&mut wire).await.unwrap();
    let _held = upstream.held().await;
    seawall.restart().await;

    together((0..8).map(|_| write(&seawall, "k"))).await.iter().for_each(assert_unknown);
    assert_eq!(listed(&seawall, 1).await[0]["cause"], "interrupted");
    resolve(&seawall, "k --happened").await;
    write(&seawall, "k").await.assert_error(422, "idempotency_conflict");
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_harmless_repeat_takes_the_place_of_its_write() {
    let upstream = Upstream::always(reset());
    let seawall =
        Seawall::before(&upstream, "{ provider: stripe, retry: off, breaker: off }").await;
    let charge = |key| seawall.charge().header("idempotency-key", key);
    for key in ["a", "a", "a", "b"] {
        assert!(charge(key).await.is_outcome_unknown());
    }
    listed(&seawall, 2).await;
    upstream.now([ok("{}")]);
    charge("a").await;
    assert_eq!(listed(&seawall, 1).await[0]["key"], "b");
}

#[tokio::test]
async fn forget_finds_a_key_by_the_id_of_the_job_that_made_it() {
    let upstream = Upstream::in_turn([reset(), reset(), ok("sent")]);
    let seawall = Seawall::before(&upstream, KEYED).await;
    for key in ["texts%2Forder-1042-shipped", "texts%2F17"] {
        assert_unknown(&write(&seawall, key).await);
    }
    let too_short = seawall.command("forget api --key 17").await.unwrap_err();
    assert!(too_short.contains("texts%2F17"), "{too_short}");
    assert!(seawall.command("unknown show 17").await.is_ok());
    assert!(seawall.command("unknown resolve 17 --did-not-happen").await.is_err());
    assert_unknown(&write(&seawall, "texts%2F17").await);

    for (given, key) in
        [("order-1042-shipped", "texts%2Forder-1042-shipped"), ("texts/17", "texts%2F17")]
    {
        seawall.command(&format!("forget api --key {given}")).await.unwrap();
        assert_eq!(write(&seawall, key).await.text(), "sent");
    }
    listed(&seawall, 0).await;
}

#[tokio::test]
async fn a_late_verdict_leaves_alone_a_key_that_another_call_has_since_used() {
    let upstream = Upstream::always(reset());
    let brief = "{ idempotency: { handled_by: seawall, ttl: 1s }, breaker: off }";
    let seawall = Seawall::before(&upstream, brief).await;
    assert_unknown(&write(&seawall, "k").header("x-correlation-id", "first").await);
    seawall.reload(&Policy::api(&upstream, KEYED)).await;
    eventually("the key to expire", async || write(&seawall, "k").await.attempts() == 1).await;

    assert!(seawall.command("unknown resolve k --happened").await.unwrap_err().contains("several"));
    resolve(&seawall, "first --did-not-happen").await;
    assert_eq!(write(&seawall, "k").await.attempts(), 0);
}

#[tokio::test]
async fn a_flood_is_bounded_paged_and_pushes_out_no_other_upstreams_write() {
    let upstream = Upstream::always(status(500).body("e".repeat(9 * KIB)));
    let policy = Policy::api(&upstream, "breaker: off").upstream("quiet", &upstream, "");
    let seawall = policy.start().await;
    seawall.post("/quiet/x").json(json!({ "password": "hush-hush", "to": "ann" })).await;
    let mut wire = Wire::connect(seawall.address).await;
    for _ in 0..1000 {
        seawall.post("/api/x").body("b".repeat(9 * KIB)).on(&mut wire).await.unwrap();
    }
    let kept = seawall.metric(GAUGE).await;
    assert!((800.0..1000.0).contains(&kept), "{kept}");
    seawall.logged(|line| line["message"] == "unknown outcome dropped for want of room").await;

    let done = resolve(&seawall, "--all --upstream api --dismiss").await;
    assert_eq!(done, format!("Dismissed: {kept} writes.\n"));
    let id = seawall.admin_call("GET", "/api/unknown").await.json()["outcomes"][0]["id"].clone();
    let shown = seawall.admin_call("GET", &format!("/api/unknown/{}", id.as_str().unwrap())).await;
    assert_eq!(shown.json()["request"]["body"], r#"{"password":"***","to":"ann"}"#);
    for query in ["limit=0", "after=1", "upsteam=api"] {
        assert_eq!(seawall.admin_call("GET", &format!("/api/unknown?{query}")).await.status, 400);
    }
}
