//! Looks are few, keep to the limits, and raise no alarm.

use std::time::Duration;

use super::*;

const LONG_AFTER: Duration = Duration::from_secs(3600);

#[tokio::test(start_paused = true)]
async fn a_write_that_is_never_found_gets_a_dozen_looks_and_is_never_resent() {
    let carrier = Carrier::new();
    let (seawall, began) = (InProcess::before(&carrier.upstream, TEXTS), Instant::now());
    assert_unknown(&text(&seawall, "Hi", "dropped").await);
    assert_eq!(began.elapsed().as_secs(), 10);
    sleep(LONG_AFTER).await;
    let looks = carrier.looks();
    assert_eq!((carrier.sends(), looks.len()), (1, 12));
    assert_eq!((looks[11].at - began).as_secs(), 600);
}

#[tokio::test(start_paused = true)]
async fn a_caller_waits_no_longer_than_it_asked_to() {
    let carrier = Carrier::new();
    let (seawall, began) = (InProcess::before(&carrier.upstream, TEXTS), Instant::now());
    assert_unknown(&text(&seawall, "Hi", "dropped").header("seawall-timeout", "2s").await);
    assert!(began.elapsed() < ms(2000));
}

#[tokio::test(start_paused = true)]
async fn settling_can_be_switched_off_at_any_layer() {
    let carrier = Carrier::new();
    let off = Policy::api(&carrier.upstream, "{ provider: twilio, settle: off }");
    for policy in [off, Policy::api(&carrier.upstream, TEXTS).set("defaults: { settle: off }")] {
        assert_unknown(&text(&InProcess::start(&policy, &carrier.upstream), "Hi", "lost").await);
    }
    sleep(LONG_AFTER).await;
    assert_eq!(carrier.looks().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn failing_looks_open_no_breaker_and_count_as_no_attempts() {
    let carrier = Carrier::new();
    let seawall =
        InProcess::before(&carrier.upstream, "{ provider: twilio, breaker: { failures: 2 } }");
    carrier.state.lock().refusal = Some(twilio_error(500, 20500));
    assert_unknown(&text(&seawall, "Hi", "lost").await);
    assert!(carrier.looks().len() > 2);
    assert_eq!((seawall.breaker(), seawall.metric("seawall_attempts_total")), ("closed", 1.0));
}

#[tokio::test(start_paused = true)]
async fn looks_keep_to_a_rate_limit_and_to_a_wait_that_the_provider_asks_for() {
    let carrier = Carrier::new();
    let settings = "{ provider: twilio, rate_limit: { requests: 1/3s } }";
    let seawall = InProcess::before(&carrier.upstream, settings);
    carrier.state.lock().refusal = Some(twilio_error(429, 20429).header("retry-after", 20));
    assert_unknown(&text(&seawall, "Hi", "lost").await);
    sleep(ms(15_000)).await;
    let gaps = carrier.upstream.gaps();
    assert!(gaps[0] >= ms(3000) && gaps[1] >= ms(20_000), "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn looks_that_hang_keep_no_other_text_from_being_settled() {
    let carrier = Carrier::new();
    let seawall = InProcess::before(&carrier.upstream, "{ provider: twilio, breaker: off }");
    carrier.state.lock().refusal = Some(hold());
    let _hanging =
        Vec::from_iter((0..8).map(|n| text(&seawall, &format!("Text {n}"), "lost").spawn()));
    sleep(ms(500)).await;
    carrier.state.lock().refusal = None;
    assert_settled(&text(&seawall, "Other", "lost").await, "SM9");
}

#[tokio::test]
async fn a_credential_that_may_not_read_gets_one_look_and_pages_nobody() {
    let carrier = Carrier::new();
    let seawall = Seawall::before(&carrier.upstream, "{ provider: twilio, breaker: off }").await;
    carrier.state.lock().refusal = Some(twilio_error(401, 20003));
    let lost = (0..4).map(|number| text(&seawall, &format!("Private {number}"), "lost"));
    together(lost).await.iter().for_each(assert_unknown);

    assert_eq!(text(&seawall, "Next", "answered").await.status, 201);
    assert_eq!(carrier.looks().len(), 4);
    assert_eq!(seawall.metric(r#"seawall_attempts_total{class="critical"}"#).await, 0.0);
    let line = seawall.logged(|line| line["message"] == "write not settled").await;
    assert_eq!(line["result"], "refused");
    let told = seawall.log_text() + &seawall.metrics().await;
    assert!(!told.contains("Private") && !told.contains("5005550001") && !told.contains("20003"));
}

#[tokio::test]
async fn the_report_counts_a_settled_write_once() {
    let carrier = Carrier::new();
    let seawall = Seawall::before(&carrier.upstream, TEXTS).await;
    assert_settled(&text(&seawall, "Hi", "lost").await, "SM1");
    assert_unknown(&text(&seawall, "Bye", "dropped").header("seawall-timeout", "1s").await);
    let did = seawall.report().await["did"].take();
    assert_eq!((&did["rescued"]["settling"], &did["not_resent"]), (&json!(1), &json!(1)));
}
