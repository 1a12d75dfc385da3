//! A fault of the account holds its queued calls until it is mended or they expire.

use std::collections::HashSet;

use crate::{
    queue::{enqueue, later, reaches},
    support::*,
};

const QUEUED_TEXTS: &str = "{ provider: twilio, queue: { rounds: 1, base_delay: 100ms } }";

fn text(seawall: &Seawall, token: &str, to: usize) -> Call {
    seawall.text_message("+1", &format!("+{to}")).bearer(token)
}

fn bad_credentials() -> Reply {
    twilio_error(401, 20003)
}

#[tokio::test]
async fn a_short_fault_kills_none_of_a_long_queue_and_costs_few_sends() {
    const TEXTS: usize = 2000;
    let (mut served, mut began) = (0, None);
    let upstream = Upstream::with(move |seen| {
        if served == 100 && seen.at < *began.get_or_insert(seen.at) + ms(500) {
            return bad_credentials();
        }
        served += 1;
        status(201)
    });
    let seawall = Seawall::before(&upstream, QUEUED_TEXTS).await;
    seawall.command("breaker open api").await.unwrap();
    for first in (0..TEXTS).step_by(200) {
        let answers = together((first..first + 200).map(|to| later(text(&seawall, "t", to)))).await;
        assert!(answers.iter().all(|answer| answer.status == 202));
    }
    seawall.command("breaker auto api").await.unwrap();
    upstream.has_seen(TEXTS).await;
    seawall.metric_reaches("seawall_queue_depth", 0).await;

    assert_eq!(seawall.metric("seawall_dead_letters").await, 0.0);
    let recipients: HashSet<_> = upstream.seen().into_iter().map(|seen| seen.body).collect();
    assert_eq!(recipients.len(), TEXTS);
    assert!((TEXTS + 1..TEXTS + 150).contains(&upstream.count()), "{}", upstream.count());
}

#[tokio::test]
async fn a_refused_account_waits_unsent_while_another_goes_on() {
    let upstream = Upstream::with(|seen| match seen.header("authorization") {
        Some("Bearer good") => status(201),
        _ => bad_credentials(),
    });
    let seawall = Seawall::before(&upstream, QUEUED_TEXTS).await;
    let mut locations = Vec::new();
    for to in 0..100 {
        locations.push(enqueue(text(&seawall, "bad", to)).await);
        if to == 2 {
            // Once all three have been sent again, the hold stands however slow the machine is.
            upstream.has_seen(6).await;
        }
    }
    let good = enqueue(text(&seawall, "good", 0)).await;
    reaches(seawall.get(&good).bearer("good"), "done").await;
    assert!(upstream.count() < 70, "{}", upstream.count());

    upstream.now([status(201)]);
    for location in locations {
        reaches(seawall.get(&location).bearer("bad"), "done").await;
    }
}

#[tokio::test]
async fn calls_that_expire_during_a_fault_name_it() {
    let upstream = Upstream::always(bad_credentials());
    let settings = "{ provider: twilio, queue: { rounds: 1, expires_after: 3s } }";
    let seawall = Seawall::before(&upstream, settings).await;
    for answer in together((0..10).map(|to| later(text(&seawall, "t", to)))).await {
        let status = seawall.get(answer.header("location").unwrap()).bearer("t");
        let dead = reaches(status, "dead").await;
        let why = json!([dead["reason"], dead["class"], dead["rule"]]);
        assert_eq!(why, json!(["expired", "critical", "bad_credentials"]));
    }
}

#[tokio::test]
async fn a_queued_call_is_sent_although_live_ones_are_refused_from_memory() {
    let upstream = Upstream::always(bad_credentials());
    let seawall = Seawall::before(&upstream, QUEUED_TEXTS).await;
    together((0..3).map(|to| text(&seawall, "t", to))).await;
    eventually("a memory", async || text(&seawall, "t", 0).await.source() == Some("memory")).await;
    upstream.now([status(201)]);
    let location = enqueue(text(&seawall, "t", 9)).await;
    let done = reaches(seawall.get(&location).bearer("t"), "done").await;
    assert_eq!(done["history"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn a_call_that_is_always_refused_holds_up_no_other() {
    let upstream =
        Upstream::with(|seen| if seen.text() == "never" { bad_credentials() } else { status(201) });
    let seawall = Seawall::before(&upstream, QUEUED_TEXTS).await;
    enqueue(text(&seawall, "t", 0).body("never")).await;
    upstream.has_seen(4).await;
    for to in 0..5 {
        let location = enqueue(text(&seawall, "t", to)).await;
        let done = reaches(seawall.get(&location).bearer("t"), "done").await;
        assert_eq!(done["history"].as_array().unwrap().len(), 1);
    }
}

#[tokio::test]
async fn an_account_that_waits_for_its_limit_holds_up_no_others_call() {
    let upstream = Upstream::always(status(201));
    let limit = "upstreams: { api: { rate_limit: { requests: 1/s, per: [credential] }, \
                 throttle: { max_wait: 10min }, timeout: { total: 10min } } }";
    let seawall = Policy::api(&upstream, QUEUED_TEXTS).set(limit).start().await;
    together((0..300).map(|to| later(text(&seawall, "busy", to)))).await;
    let quiet = enqueue(text(&seawall, "quiet", 0)).await;

    reaches(seawall.get(&quiet).bearer("quiet"), "done").await;
    assert!(upstream.count() < 200, "{}", upstream.count());
}
