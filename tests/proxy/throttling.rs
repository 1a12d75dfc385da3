//! A throttle pauses the calls that a rule or the evidence speaks for, and no others.

use crate::support::*;

/// Makes calls until their throttles have shown that nothing gets through.
async fn until_refused(call: impl Fn() -> Call) {
    for _ in 0..20 {
        if hurried(call()).await.source().is_some() {
            return;
        }
    }
    panic!("every call was sent");
}

fn chat(seawall: &InProcess, model: &str) -> Call {
    seawall.post("/api/v1/chat/completions").json(json!({ "model": model }))
}

/// Too little time to wait out a pause of 25 s, and plenty for anything else.
fn hurried(call: Call) -> Call {
    call.header("seawall-timeout", "10s")
}

#[tokio::test]
async fn nothing_is_sent_during_a_pause_and_then_calls_leave_gradually() {
    let upstream = Upstream::in_turn([throttle(1000), wait(ms(50)).then(ok(""))]);
    let seawall = Seawall::before(&upstream, &format!("{{ retry: off, {PAUSES} }}")).await;
    assert_eq!(seawall.get("/api/first").await.status, 429);
    let answers = together(vec![seawall.get("/api/x"); 50]).await;

    assert!(answers.iter().all(|answer| answer.status == 200));
    assert!(upstream.gaps()[0] >= ms(1000));
    assert!(upstream.last().at - upstream.seen()[0].at >= ms(1100), "all left at once");
    assert_eq!(upstream.count(), 51);
}

#[tokio::test]
async fn paused_calls_leave_in_the_order_that_they_came() {
    let upstream = Upstream::in_turn([hold(), ok("")]);
    let seawall =
        Seawall::before(&upstream, &format!("{{ concurrency: {{ max: 1 }}, {PAUSES} }}")).await;
    let mut calls = vec![seawall.get("/api/0").spawn()];
    let first = upstream.held().await;
    for n in 1..8 {
        calls.push(seawall.line_up(seawall.get(&format!("/api/{n}"))).await);
    }

    first.send(throttle(300));
    for call in calls {
        assert_eq!(call.await.status, 200);
    }
    assert!(upstream.gaps()[0] >= ms(300));
    assert_eq!(upstream.targets(), ["/0", "/0", "/1", "/2", "/3", "/4", "/5", "/6", "/7"]);
}

#[tokio::test]
async fn the_longest_wait_asked_for_holds() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, &format!("{{ retry: off, {PAUSES} }}")).await;
    let first = (seawall.get("/api/x").spawn(), upstream.held().await);
    let second = (seawall.get("/api/x").spawn(), upstream.held().await);
    for ((call, held), wait) in [(first, 25_000), (second, 1)] {
        held.send(throttle(wait));
        call.await;
    }
    hurried(seawall.get("/api/x")).await.assert_error(429, "rate_limited");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_make_its_deadline_is_told_when_to_return() {
    let upstream = Upstream::always(throttle(25_000));
    let seawall = InProcess::before(&upstream, OPENAI);
    until_refused(|| chat(&seawall, "m")).await;
    let sent = upstream.count();

    for call in [hurried(chat(&seawall, "m")), chat(&seawall, "m").header("x-stainless-timeout", 5)]
    {
        let answer = call.await;
        answer.assert_error(429, "rate_limited");
        assert_eq!((answer.class(), answer.attempts()), ("throttled", 0));
        assert!((25..=27).contains(&answer.retry_after()));
    }
    assert_eq!(upstream.count(), sent);
    assert_eq!(seawall.metric(r#"seawall_shielded_total{reason="rate_limited"}"#), 3.0);
}

#[tokio::test]
async fn an_sdks_own_timeout_limits_waiting_but_cuts_no_call() {
    let upstream = Upstream::always(wait(ms(1200)).then(ok("{}")));
    let seawall = Seawall::before(&upstream, ANTHROPIC).await;
    let call = |timeout| seawall.anthropic_message().header("x-stainless-timeout", timeout);
    let answers = together(["1", "0", "NOT_GIVEN"].map(call)).await;
    assert!(answers.iter().all(|answer| answer.status == 200), "{answers:?}");
}

#[tokio::test(start_paused = true)]
async fn another_key_or_model_notices_nothing_of_a_throttle() {
    let upstream = Upstream::always(throttle(25_000));
    let seawall = InProcess::before(&upstream, OPENAI);
    let chat = |key, model| hurried(chat(&seawall, model).bearer(key));
    until_refused(|| chat("a", "big")).await;
    upstream.now([ok("{}")]);

    assert_eq!(chat("b", "big").await.status, 200);
    assert_eq!(chat("a", "small").await.status, 200);
    chat("a", "big").await.assert_error(429, "rate_limited");
}

#[tokio::test]
async fn another_key_notices_nothing_of_an_invalid_one() {
    let upstream = Upstream::with(|seen| match seen.header("authorization") {
        Some("Bearer good") => ok("{}"),
        _ => error(401, "invalid_api_key", "Incorrect API key provided"),
    });
    let seawall = Seawall::before(&upstream, OPENAI).await;
    for _ in 0..30 {
        assert_eq!(seawall.chat("m").bearer("bad").await.class(), "critical");
    }
    assert_eq!(seawall.chat("m").bearer("good").await.status, 200);
}

#[tokio::test]
async fn one_senders_full_queue_pauses_that_sender_only() {
    let full = twilio_error(429, 21611).header("retry-after", 28);
    let upstream = Upstream::in_turn([full, status(201)]);
    let seawall = Seawall::before(&upstream, TWILIO).await;
    hurried(seawall.text_message("+1", "+8")).await;

    assert_eq!(hurried(seawall.text_message("+1", "+9")).await.status, 429);
    assert_eq!(hurried(seawall.text_message("+2", "+9")).await.status, 201);
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn with_throttling_off_a_throttle_delays_only_its_own_call() {
    let upstream = Upstream::always(throttle(25_000));
    let seawall = Seawall::before(&upstream, "throttle: off").await;
    for _ in 0..30 {
        assert_eq!(hurried(seawall.get("/api/x")).await.source(), None);
    }
}

#[tokio::test]
async fn a_healthy_upstream_is_not_held_back() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, OPENAI).await;
    let _calls = tokio::spawn(together(vec![seawall.chat("m"); 100]));
    upstream.has_seen(100).await;
    assert_eq!(seawall.metric("seawall_waiting").await, 0.0);
}
