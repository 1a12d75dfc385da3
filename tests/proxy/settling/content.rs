//! What proves a match by content, and what does not.

use std::time::Duration;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_text_is_settled_however_its_reply_was_lost() {
    let carrier = Carrier::new();
    let seawall =
        InProcess::before(&carrier.upstream, "{ provider: twilio, timeout: { write: 5s } }");
    for (number, fate) in (1..).zip(["lost", "failed", "stalled"]) {
        let answer = text(&seawall, fate, fate).await;
        assert_settled(&answer, &format!("SM{number}"));
        assert_eq!(answer.attempts(), 1);
    }
    assert_eq!((carrier.sends(), carrier.looks().len()), (3, 3));
    let look = &carrier.looks()[0];
    assert_eq!(
        look.target,
        "/2010-04-01/Accounts/AC1/Messages.json?To=%2B15005550001&PageSize=100"
    );
    assert_eq!(
        (look.header("authorization"), look.header("content-type")),
        (Some("Bearer mine"), None)
    );
}

#[tokio::test(start_paused = true)]
async fn a_lagging_list_is_waited_for() {
    let carrier = Carrier::new();
    let seawall = InProcess::before(&carrier.upstream, TEXTS);
    carrier.set_listing(false);
    let caller = text(&seawall, "Hi", "lost").spawn();
    sleep(ms(8000)).await;
    carrier.set_listing(true);
    assert_settled(&caller.await, "SM1");

    // Its caller has its answer, so the same words again are a new text.
    assert_eq!(text(&seawall, "Hi", "answered").await.json()["sid"], "SM2");
}

#[tokio::test(start_paused = true)]
async fn one_repeat_gets_the_record_that_was_found_after_its_caller_gave_up() {
    let carrier = Carrier::new();
    let seawall = InProcess::before(&carrier.upstream, TEXTS);
    carrier.set_listing(false);
    let call = text(&seawall, "Hi", "lost");
    assert_unknown(&call.clone().await);
    assert_unknown(&call.clone().await);
    carrier.set_listing(true);

    let stranger = seawall.post(&call.target).bearer("other");
    assert_unknown(&Call { headers: stranger.form(&[]).headers, ..call.clone() }.await);
    assert_settled(&call.await, "SM1");
    assert_eq!(carrier.sends(), 1);
    assert_eq!(text(&seawall, "Hi", "answered").await.json()["sid"], "SM2");
}

#[tokio::test(start_paused = true)]
async fn the_repeat_of_a_caller_that_left_gets_the_record() {
    for fate in ["stalled", "failed"] {
        let carrier = Carrier::new();
        let seawall = InProcess::before(&carrier.upstream, TEXTS);
        let caller = text(&seawall, "Hi", fate).spawn();
        sleep(ms(100)).await;
        caller.hang_up().await;
        sleep(ms(1)).await;
        assert_settled(&text(&seawall, "Hi", fate).await, "SM1");
        assert_eq!(carrier.sends(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_identical_earlier_text_proves_nothing() {
    let carrier = Carrier::new();
    let seawall = InProcess::before(&carrier.upstream, "{ provider: twilio, hold_repeats: off }");
    // In the same second, so that only its id tells it apart.
    text(&seawall, "Ours", "answered").await;
    assert_unknown(&text(&seawall, "Ours", "dropped").await);

    let before = carrier.state.lock().now() - ms(3000);
    carrier.state.lock().add("+15005550006", TO, "Another app's", before);
    assert_unknown(&text(&seawall, "Another app's", "dropped").await);

    text(&seawall, "Twice", "answered").await;
    assert_settled(&text(&seawall, "Twice", "lost").await, "SM4");
    assert_unknown(&text(&seawall, "Twice", "dropped").await);
}

#[tokio::test(start_paused = true)]
async fn nor_does_an_identical_later_one() {
    let carrier = Carrier::new();
    let settings = "{ provider: twilio, hold_repeats: 10m }";
    let seawall = InProcess::before(&carrier.upstream, settings);
    let call = text(&seawall, "Hi", "dropped");
    let caller = call.clone().spawn();
    sleep(ms(1)).await;
    assert_eq!(text(&seawall, "Hi", "answered").await.status, 201);
    assert_unknown(&caller.await);

    sleep(Duration::from_secs(90)).await;
    let now = carrier.state.lock().now();
    carrier.state.lock().add("+15005550006", TO, "Hi", now);
    assert_unknown(&call.await);
}

#[tokio::test(start_paused = true)]
async fn two_identical_texts_that_are_lost_together_stay_unknown() {
    for (other, fate) in [("Hi", "lost"), ("Hi", "dropped"), ("Hi!", "dropped")] {
        let carrier = Carrier::new();
        let seawall = InProcess::before(&carrier.upstream, TEXTS);
        let both = [text(&seawall, "Hi", "lost"), text(&seawall, other, fate)];
        together(both).await.iter().for_each(assert_unknown);
        assert_eq!(carrier.sends(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_text_that_is_still_under_way_keeps_its_record() {
    let carrier = Carrier::new();
    let seawall = InProcess::before(&carrier.upstream, TEXTS);
    let slow = text(&seawall, "Hi", "stalled").spawn();
    let held = carrier.upstream.held().await;
    let dropped = text(&seawall, "Hi", "dropped").spawn();
    sleep(ms(2000)).await;
    held.send(status(201).json(json!({ "sid": "SM1" })));
    assert_eq!(slow.await.source(), None);
    assert_unknown(&dropped.await);
}

#[tokio::test(start_paused = true)]
async fn many_texts_that_are_lost_together_each_get_their_own_record() {
    let carrier = Carrier::new();
    let seawall = InProcess::before(&carrier.upstream, "{ provider: twilio, breaker: off }");
    let bodies = Vec::from_iter((0..200).map(|number| format!("Code {number}. Do not share it.")));
    let answers = together(bodies.iter().map(|body| text(&seawall, body, "lost"))).await;
    assert_eq!(Vec::from_iter(answers.iter().map(|it| it.json()["body"].clone())), bodies);
    let looks = carrier.looks();
    assert!(looks.len() == 200 && looks[199].at - looks[0].at >= ms(3800));
}

#[tokio::test(start_paused = true)]
async fn a_trial_prefix_is_allowed_for_and_a_redacted_body_proves_nothing() {
    let carrier = Carrier::new();
    let seawall = InProcess::before(&carrier.upstream, TEXTS);
    carrier.state.lock().shown = |body| format!("Sent from your Twilio trial account - {body}");
    assert_settled(&text(&seawall, "Trial", "lost").await, "SM1");

    carrier.state.lock().shown = |_| String::new();
    assert_unknown(&text(&seawall, "Redacted", "lost").await);
    let looks = carrier.looks().len();
    assert_unknown(&text(&seawall, "", "lost").await);
    assert_eq!(carrier.looks().len(), looks, "a text with no body has nothing to match");
}

#[tokio::test(start_paused = true)]
async fn a_text_is_looked_for_where_it_went() {
    let carrier = Carrier::new();
    let member = Policy::new().upstream("one", &carrier.upstream, TEXTS);
    let policy = member.set("upstreams: { api: { pool: [one], hold_repeats: 90s } }");
    let seawall = InProcess::start(&policy, &carrier.upstream);
    let answer = text(&seawall, "Hi", "lost").await;
    assert_settled(&answer, "SM1");
    assert_eq!(answer.header("seawall-upstream"), Some("one"));
}
