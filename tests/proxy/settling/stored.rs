//! Keyed and queued writes, and a crash while they are looked for.

use super::*;
use crate::queue::{enqueue, reaches};

const STORED: &str = "{ provider: twilio, settle: { wait: 100ms }, queue: {}, breaker: off }";

fn keyed(seawall: &Seawall, key: &str, fate: &str) -> Call {
    text(seawall, key, fate).header("idempotency-key", key)
}

fn job(seawall: &Seawall, location: &str) -> Call {
    seawall.get(location).bearer("mine")
}

#[track_caller]
fn assert_done_as(job: &Value, sid: &str) {
    let body: Value = job["response"]["body"].as_str().unwrap().parse().unwrap();
    assert_eq!((&body["sid"], &job["attempts"]), (&json!(sid), &json!(1)));
    assert_eq!(job["response"]["headers"]["seawall-source"], "settled");
}

#[tokio::test]
async fn a_key_keeps_the_record_that_is_found_later() {
    let carrier = Carrier::new();
    let mut seawall = Seawall::before(&carrier.upstream, STORED).await;
    carrier.set_listing(false);
    assert_unknown(&keyed(&seawall, "first", "lost").await);
    carrier.set_listing(true);
    seawall.logged(|line| line["message"] == "write settled").await;
    assert_settled(&keyed(&seawall, "first", "lost").await, "SM1");

    // The store writes in order, so the record is on disk once a later key is.
    keyed(&seawall, "second", "answered").await;
    seawall.restart().await;
    assert_settled(&keyed(&seawall, "first", "lost").await, "SM1");
    assert_eq!(carrier.sends(), 2);
}

#[tokio::test]
async fn a_write_that_is_found_later_leaves_the_list_and_the_dead_letters() {
    for has_letters in [false, true] {
        let carrier = Carrier::new();
        let policy = Policy::api(&carrier.upstream, STORED);
        let seawall =
            policy.set(&format!("defaults: {{ dead_letter: {has_letters} }}")).start().await;
        carrier.set_listing(false);
        assert_unknown(&text(&seawall, "Plain", "lost").await);
        assert_unknown(&keyed(&seawall, "keyed", "lost").await);
        assert_unknown(&text(&seawall, "Never sent", "dropped").await);
        let caller = text(&seawall, "Left", "stalled").spawn();
        carrier.upstream.held().await;
        caller.hang_up().await;
        let count = async |list| seawall.admin_call("GET", list).await.json()["total"].clone();
        eventually("four unknown outcomes", async || count("/api/unknown").await == 4).await;

        carrier.set_listing(true);
        eventually("one unknown outcome", async || count("/api/unknown").await == 1).await;
        assert_eq!(count("/api/dlq").await, u64::from(has_letters));
        eventually("the gauge to fall", async || {
            seawall.metric("seawall_unknown_outcomes").await == 1.0
        })
        .await;
    }
}

#[tokio::test]
async fn a_queued_text_ends_as_done_and_holds_up_no_other_meanwhile() {
    let carrier = Carrier::new();
    let seawall = Seawall::before(&carrier.upstream, STORED).await;
    carrier.set_listing(false);
    let mut lost = Vec::new();
    for number in 0..70 {
        lost.push(enqueue(text(&seawall, &format!("Text {number}"), "lost")).await);
    }
    let last = enqueue(text(&seawall, "Last", "answered")).await;
    reaches(job(&seawall, &last), "done").await;
    assert_eq!(job(&seawall, &lost[0]).await.json()["state"], "queued");

    carrier.set_listing(true);
    let sid = carrier.state.lock().texts.iter().find(|it| it["body"] == "Text 69").unwrap()["sid"]
        .clone();
    assert_done_as(&reaches(job(&seawall, &lost[69]), "done").await, sid.as_str().unwrap());
    assert_eq!(carrier.sends(), 71);
}

#[tokio::test]
async fn a_queued_text_that_is_never_found_is_a_dead_letter() {
    let carrier = Carrier::new();
    let settings = "{ provider: twilio, settle: { within: 500ms }, queue: {} }";
    let seawall = Seawall::before(&carrier.upstream, settings).await;
    let location = enqueue(text(&seawall, "Hi", "dropped")).await;
    assert_eq!(reaches(job(&seawall, &location), "dead").await["reason"], "outcome_unknown");
    assert_eq!(carrier.sends(), 1);
}

#[tokio::test]
async fn after_a_crash_while_looking_nothing_is_resent_and_a_queued_text_is_still_found() {
    let carrier = Carrier::new();
    let mut seawall = Seawall::before(&carrier.upstream, STORED).await;
    carrier.set_listing(false);
    assert_unknown(&keyed(&seawall, "keyed", "lost").await);
    let queued = |body, fate| enqueue(text(&seawall, body, fate).header("x-correlation-id", body));
    let (sent, dropped) = (queued("sent", "lost").await, queued("dropped", "dropped").await);
    // By its third look, a job has stored that it had no twin.
    let looks =
        |id| carrier.looks().iter().filter(|it| it.header("x-correlation-id") == Some(id)).count();
    eventually("three looks", async || looks("sent") >= 3).await;
    // Only the process that is about to die knows whose this is.
    text(&seawall, "dropped", "answered").await;

    seawall.kill().await;
    carrier.set_listing(true);
    let looks_before = looks("dropped");
    seawall.restart().await;
    let sid =
        carrier.state.lock().texts.iter().find(|it| it["body"] == "sent").unwrap()["sid"].clone();
    assert_done_as(&reaches(job(&seawall, &sent), "done").await, sid.as_str().unwrap());
    eventually("two more looks", async || looks("dropped") >= looks_before + 2).await;
    assert_eq!(job(&seawall, &dropped).await.json()["state"], "queued");
    assert_unknown(&keyed(&seawall, "keyed", "lost").await);
    assert_eq!(carrier.sends(), 4);
}

#[tokio::test]
async fn a_marked_job_is_found_after_a_crash_in_the_middle_of_its_send() {
    let upstream = Upstream::always(hold());
    let settings = "{ provider: postmark, settle: { marker: on }, queue: {} }";
    let mut seawall = Seawall::before(&upstream, settings).await;
    let location = enqueue(seawall.post("/api/email").json(json!({ "To": "a@b.test" }))).await;
    let metadata = upstream.held().await.request.json()["Metadata"].clone();

    upstream.now([
        status(200).json(json!({ "Messages": [{ "MessageID": "m1", "Metadata": metadata }] }))
    ]);
    seawall.restart().await;
    let done = reaches(seawall.get(&location), "done").await;
    assert!(done["response"]["body"].as_str().unwrap().contains(r#""MessageID":"m1""#));
    assert_eq!(Vec::from_iter(upstream.seen().into_iter().map(|it| it.method)), ["POST", "GET"]);
}
