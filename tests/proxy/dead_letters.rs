//! Dead letters, through the admin API and `seawall dlq`.

use crate::{
    idempotency::{assert_unknown, write},
    queue::{QUEUED, enqueue, later, reaches},
    support::*,
};

const RECORDED: &str = "{ dead_letter: true, idempotency: {}, retry: off, breaker: off }";

/// What the command printed, or its error.
async fn dlq(seawall: &Seawall, arguments: &[&str]) -> Result<String, String> {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_seawall"));
    command.arg("dlq").args(arguments).args(["--admin", &format!("http://{}", seawall.admin)]);
    let output = soon("the command", command.env_clear().output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

async fn letters(seawall: &Seawall, filter: &[&str]) -> Vec<Value> {
    let page = dlq(seawall, &[&["list", "--json"], filter].concat()).await.unwrap();
    serde_json::from_str::<Value>(&page).unwrap()["letters"].as_array().unwrap().clone()
}

async fn queue_is_empty(seawall: &Seawall, dead: u32) {
    let settled = async || {
        seawall.metric("seawall_dead_letters").await == f64::from(dead)
            && seawall.metric("seawall_queue_depth").await == 0.0
    };
    eventually("the queue to settle", settled).await;
}

#[tokio::test]
async fn failed_ordinary_calls_are_recorded_filtered_and_paged() {
    let upstream = Upstream::with(|seen| status(seen.text().parse().unwrap()));
    let rule = "rules: [{ name: no_credit, when: { status: 402 }, class: critical }]";
    let policy = Policy::api(&upstream, RECORDED).upstream("api", &upstream, rule);
    let seawall = policy.upstream("other", &upstream, RECORDED).start().await;
    for (name, code) in [("api", 200), ("api", 400), ("api", 402), ("api", 500), ("other", 400)] {
        assert_eq!(seawall.post(&format!("/{name}/x")).body(code.to_string()).await.status, code);
    }
    queue_is_empty(&seawall, 4).await;
    let filters: [(&[&str], usize); 7] = [
        (&["--upstream", "api"], 3),
        (&["--class", "permanent", "--route", "default"], 2),
        (&["--rule", "no_credit"], 1),
        (&["--reason", "outcome_unknown"], 1),
        (&["--since", "1h"], 4),
        (&["--until", "2020-01-01T00:00:00Z"], 0),
        (&["--rule", "' OR 1=1 --"], 0),
    ];
    for (filter, count) in filters {
        assert_eq!(letters(&seawall, filter).await.len(), count, "{filter:?}");
    }

    let first = seawall.admin_call("GET", "/api/dlq?limit=3").await.json();
    assert_eq!(first["total"], 4);
    let rest = letters(&seawall, &["--after", first["next"].as_str().unwrap()]).await;
    assert_eq!(rest, letters(&seawall, &[]).await[3..]);
    for query in ["upsteam=api", "class=bad", "limit=0", "after=1"] {
        assert_eq!(seawall.admin_call("GET", &format!("/api/dlq?{query}")).await.status, 400);
    }
}

#[tokio::test]
async fn a_letter_is_shown_without_credentials_and_stored_without_plain_text() {
    let upstream = Upstream::with(|seen| {
        error(401, "bad_key", &format!("{} and hush-password", seen.header("x-tenant").unwrap()))
    });
    let policy = Policy::api(&upstream, RECORDED);
    let seawall =
        policy.upstream("api", &upstream, "identity: [header.x-tenant, query.k]").start().await;
    let call = seawall.post("/api/send?k=hush-query&access_token=hush&page=2");
    let call = call.header("authorization", "Basic dXNlcjpodXNoLXBhc3N3b3Jk");
    let call = call.header("x-tenant", "hush-tenant").header("x-custom", "hush");
    call.json(json!({ "to": "ann\u{9b}2J", "client_secret": "hush" })).await;
    queue_is_empty(&seawall, 1).await;

    let id = letters(&seawall, &[]).await[0]["id"].as_str().unwrap().to_owned();
    let (words, json) =
        (dlq(&seawall, &["show", &id]).await, dlq(&seawall, &["show", &id, "--json"]).await);
    assert!(!words.as_ref().unwrap().contains('\u{9b}'));
    for shown in [words.unwrap(), json.unwrap()] {
        assert!(!shown.contains("hush") && !shown.contains("dXNlcj"), "{shown}");
        assert!(["page=2", "ann", "bad_key", "401"].iter().all(|it| shown.contains(it)), "{shown}");
    }
    for file in std::fs::read_dir(seawall.folder().join("state/seawall")).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        assert_eq!(memchr::memmem::find(&bytes, b"hush"), None);
    }
}

#[tokio::test]
async fn a_replay_is_not_answered_from_memory() {
    let upstream = Upstream::in_turn([status(400), ok("done")]);
    let rule =
        "rules: [{ name: no, when: { status: 400 }, class: permanent, remember: { for: 1h } }]";
    let seawall = Policy::api(&upstream, QUEUED).upstream("api", &upstream, rule).start().await;
    let location = enqueue(seawall.post("/api/orders")).await;
    let dead = reaches(seawall.get(&location), "dead").await;
    assert_eq!(seawall.post("/api/orders").await.header("seawall-source"), Some("memory"));

    dlq(&seawall, &["replay", dead["id"].as_str().unwrap()]).await.unwrap();
    reaches(seawall.get(&location), "done").await;
}

#[tokio::test]
async fn a_replay_is_paced_and_can_carry_a_new_credential() {
    let upstream = Upstream::with(|seen| match seen.header("authorization") {
        Some("Bearer new") => ok("done"),
        _ => status(401),
    });
    let seawall = Seawall::before(&upstream, QUEUED).await;
    let mut locations = Vec::new();
    for _ in 0..4 {
        locations.push(enqueue(seawall.post("/api/orders").bearer("old")).await);
    }
    queue_is_empty(&seawall, 4).await;

    let rotated = ["replay", "--rate", "10", "-H", "Authorization: Bearer new"];
    let replay = async |more: &[&str]| dlq(&seawall, &[&rotated, more].concat()).await;
    assert!(replay(&[]).await.unwrap_err().contains("give ids, a filter or --all"));
    assert!(replay(&["--all"]).await.unwrap_err().contains("filter by upstream"));
    let dry_run = replay(&["--upstream", "api", "--dry-run"]).await;
    assert_eq!(
        (dry_run.unwrap().as_str(), upstream.count()),
        ("Would replay 4 dead letters.\n", 4)
    );

    let began = Instant::now();
    assert_eq!(replay(&["--upstream", "api"]).await.unwrap(), "Queued 4 dead letters.\n");
    for location in locations {
        assert_eq!(reaches(seawall.get(&location).bearer("old"), "done").await["attempts"], 2);
    }
    assert_eq!(upstream.count(), 8);
    assert!(upstream.last().at - began >= ms(295));
}

#[tokio::test]
async fn an_unknown_outcome_is_replayed_only_on_a_further_flag() {
    let upstream = Upstream::in_turn([reset(), ok("done")]);
    let seawall = Seawall::before(&upstream, QUEUED).await;
    let location = enqueue(write(&seawall, "k")).await;
    let dead = reaches(seawall.get(&location), "dead").await;
    assert_unknown(&later(write(&seawall, "k")).await);
    let id = dead["id"].as_str().unwrap();
    assert!(dlq(&seawall, &["replay", id]).await.unwrap().contains("--include-unknown"));
    assert_eq!(seawall.get(&location).await.json()["state"], "dead");

    dlq(&seawall, &["replay", id, "--include-unknown"]).await.unwrap();
    reaches(seawall.get(&location), "done").await;
    assert!(dlq(&seawall, &["replay", id]).await.unwrap_err().contains("not a dead letter"));
    assert_eq!((write(&seawall, "k").await.text(), upstream.count()), ("done", 2));
}

#[tokio::test]
async fn replaying_what_the_app_has_since_repeated_sends_nothing() {
    let upstream = Upstream::in_turn([status(401), status(401), ok("done")]);
    let policy = Policy::api(&upstream, QUEUED).upstream("api", &upstream, "dead_letter: true");
    let seawall = policy.start().await;
    assert_eq!(write(&seawall, "k").await.status, 401);
    let location = enqueue(write(&seawall, "k")).await;
    reaches(seawall.get(&location), "dead").await;
    queue_is_empty(&seawall, 2).await;
    assert_eq!(write(&seawall, "k").await.text(), "done", "a dead letter has freed its key");

    assert_eq!(dlq(&seawall, &["replay", "--all"]).await.unwrap(), "Queued 2 dead letters.\n");
    queue_is_empty(&seawall, 0).await;
    assert_eq!(seawall.get(&location).await.json()["response"]["body"], "done");
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn a_bulk_order_meets_each_letter_once() {
    let upstream = Upstream::always(status(400));
    let seawall = Seawall::before(&upstream, RECORDED).await;
    for _ in 0..11 {
        together(vec![seawall.post("/api/orders"); 50]).await;
    }
    queue_is_empty(&seawall, 550).await;
    let replayed = dlq(&seawall, &["replay", "--all", "--rate", "100000"]).await;
    assert_eq!(replayed.unwrap(), "Queued 550 dead letters.\n");
    upstream.has_seen(1100).await;
    let count = async || seawall.admin_call("GET", "/api/dlq").await.json()["total"] == 550;
    eventually("them all to die again", count).await;

    for (flags, said) in [(&["--dry-run"][..], "Would delete"), (&[], "Deleted")] {
        let deleted = dlq(&seawall, &[&["delete", "--class", "permanent"], flags].concat()).await;
        assert_eq!(deleted.unwrap(), format!("{said} 550 dead letters.\n"));
    }
    assert_eq!(dlq(&seawall, &["list"]).await.unwrap(), "No dead letters.\n");
    assert_eq!(upstream.count(), 1100);
}
