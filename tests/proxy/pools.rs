//! A pool shares its calls among its members.

use std::{collections::BTreeSet, time::Duration};

use ::seawall::demo::{FakeLimiter, ProviderLimit, Shape};

use crate::support::*;

const CHAT: &str = "/api/v1/chat/completions";

/// `api`, over the members `m0`, `m1` and so on. All are the one mock: see [`member`].
pub fn pool_policy(upstream: &Upstream, members: usize, own: &str, theirs: &str) -> Policy {
    let names = Vec::from_iter((0..members).map(|number| format!("m{number}")));
    let pool = Policy::new().set(&format!("upstreams: {{ api: {{ pool: {names:?} }} }}"));
    let pool = pool.set(&format!("upstreams: {{ api: {{ {own} }} }}"));
    names.iter().enumerate().fold(pool, |policy, (number, name)| {
        let key = format!("headers: {{ authorization: '{number}' }}");
        policy.upstream(name, upstream, &key).upstream(name, upstream, &format!("{{ {theirs} }}"))
    })
}

fn pool_of(upstream: &Upstream, members: usize, own: &str, theirs: &str) -> InProcess {
    InProcess::start(&pool_policy(upstream, members, own, theirs), upstream)
}

/// The number of the member that sent a request.
pub fn member(request: &Seen) -> usize {
    request.header("authorization").unwrap().parse().unwrap()
}

pub fn members(upstream: &Upstream) -> Vec<usize> {
    upstream.seen().iter().map(member).collect()
}

fn sends_to(upstream: &Upstream, number: usize) -> usize {
    members(upstream).into_iter().filter(|it| *it == number).count()
}

fn chat(seawall: &impl Front, text: impl ToString) -> Call {
    seawall.post(CHAT).json(json!({ "model": "m", "messages": [{ "content": text.to_string() }] }))
}

async fn patiently(call: Call) -> Answer {
    let mut wire = call.connect().await;
    call.write(&mut wire).await.unwrap();
    wire.late_answer().await
}

#[tokio::test(start_paused = true)]
async fn calls_go_by_weight_with_each_members_own_credential() {
    fastrand::seed(0);
    let upstream = Upstream::always(wait(ms(200)).then(ok("")));
    let seawall = pool_of(&upstream, 2, "pool: [{ upstream: m0, weight: 3 }, m1]", "");
    let calls = (0..400).map(|_| seawall.get("/api/x?key=secret").header("x-api-key", "secret"));
    let answers = together(calls).await;

    assert!((270..330).contains(&sends_to(&upstream, 0)), "{}", sends_to(&upstream, 0));
    let from_first = answers.iter().filter(|it| it.header("seawall-upstream") == Some("m0"));
    assert_eq!((from_first.count(), upstream.count()), (sends_to(&upstream, 0), 400));
    assert!(answers.iter().all(|it| (it.status, it.source(), it.attempts()) == (200, None, 1)));
    assert!(upstream.seen().iter().all(|it| it.target == "/x" && it.header("x-api-key").is_none()));
    assert_eq!(seawall.metric("seawall_requests_total"), 400.0);
}

/// Plays a backlog of 12 s against limits that seawall is not told. The last member dies if `dies`.
async fn share_of_the_summed_rate(rates: &[f64], dies: bool) -> f64 {
    const BURST: f64 = 10.0;
    const DEATH: f64 = 5.0;
    let limit = |&rate| ProviderLimit { rate, shape: Shape::Burst(BURST), change: None };
    let mut limiters = Vec::from_iter(rates.iter().map(limit).map(FakeLimiter::new));
    let (started, last) = (Instant::now(), rates.len() - 1);
    let upstream = Upstream::with(move |request| {
        let (now, limiter) = (started.elapsed().as_secs_f64(), &mut limiters[member(request)]);
        if dies && member(request) == last && now > DEATH {
            return status(503);
        }
        limiter.advance(now);
        let is_admitted = limiter.admit(1.0);
        let reply = if is_admitted { status(200) } else { status(429).header("retry-after", 1) };
        let reply = reply
            .header("x-ratelimit-limit-requests", BURST)
            .header("x-ratelimit-remaining-requests", limiter.remaining() as u64)
            .header(
                "x-ratelimit-reset-requests",
                format!("{}ms", (limiter.until_full() * 1e3).ceil()),
            );
        wait(ms(if is_admitted { 100 } else { 8 })).then(reply)
    });
    let seawall = pool_of(&upstream, rates.len(), "", "provider: openai");
    let sum: f64 = rates.iter().sum();
    let count = (12.0 * sum) as u32;
    let calls = (0..count).map(async |number| {
        sleep(Duration::from_secs(3) * number / count).await;
        patiently(chat(&seawall, number)).await.status
    });
    let statuses = futures_util::future::join_all(calls).await;
    assert_eq!(statuses.iter().filter(|it| **it != 200).count(), 0, "calls lost of {rates:?}");
    let seconds = started.elapsed().as_secs_f64();
    let lost = if dies { rates[last] * (seconds - DEATH) } else { 0.0 };
    f64::from(count) / (sum * seconds - lost + BURST * rates.len() as f64)
}

#[tokio::test(start_paused = true)]
async fn unequal_members_give_their_summed_rate_though_one_dies() {
    fastrand::seed(0);
    for (rates, dies) in [
        (&[30.0, 60.0][..], false),
        (&[40.0, 20.0], true),
        (&[5.0, 40.0, 10.0, 25.0], true),
        (&[2.0, 3.0, 4.0, 6.0, 8.0, 10.0, 15.0, 20.0, 30.0, 12.0], true),
    ] {
        let share = share_of_the_summed_rate(rates, dies).await;
        assert!(share >= 0.9, "{share:.2} of {rates:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_takes_the_first_room_at_any_member() {
    let upstream = Upstream::with(|it| wait(ms([5000, 100][member(it)])).then(ok("")));
    let seawall = pool_of(&upstream, 2, "", "concurrency: { max: 1 }");
    together((0..20).map(|_| seawall.get("/api/x"))).await;
    assert_eq!([0, 1].map(|number| sends_to(&upstream, number)), [1, 19]);
    assert_eq!(seawall.waiting(), 0);
}

#[tokio::test(start_paused = true)]
async fn written_limits_add_up_and_the_pools_own_holds_over_all() {
    for (own, seconds) in [("", 9), ("rate_limit: { requests: 5/s, burst: 1 }", 19)] {
        let (upstream, started) = (Upstream::always(ok("")), Instant::now());
        let seawall = pool_of(&upstream, 5, own, "rate_limit: { requests: 2/s, burst: 1 }");
        let answers = together((0..100).map(|_| seawall.get("/api/x"))).await;
        assert!(answers.iter().all(|it| it.status == 200));
        assert_eq!(started.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_no_member_has_room_for_in_time_is_refused() {
    let upstream = Upstream::always(ok(""));
    let seawall = pool_of(&upstream, 2, "", "rate_limit: { requests: 1/h }");
    together((0..2).map(|_| seawall.get("/api/x"))).await;
    let refused = seawall.get("/api/x").await;
    refused.assert_error(429, "rate_limited");
    assert_eq!((refused.attempts(), upstream.count()), (0, 2));
}

#[tokio::test(start_paused = true)]
async fn calls_keep_away_from_a_member_that_is_slow_or_failing() {
    fastrand::seed(0);
    let no_credit = error(429, "insufficient_quota", "Empty");
    for poor in [wait(ms(3000)).then(ok("")), status(503), no_credit, status(401), reset()] {
        let script =
            move |it: &Seen| [poor.clone(), wait(ms(100)).then(ok(""))][member(it)].clone();
        let upstream = Upstream::with(script);
        let seawall = pool_of(&upstream, 2, "", "provider: openai");
        for number in 0..200 {
            assert_eq!(chat(&seawall, number).await.status, 200);
        }
        assert!((1..30).contains(&sends_to(&upstream, 0)), "{}", sends_to(&upstream, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_prefers_another_member_within_the_pools_attempts() {
    for (count, own, sends, places) in
        [(5, "", 3, 3), (2, "", 3, 2), (2, "retry: { attempts: 5 }", 5, 2)]
    {
        let upstream = Upstream::always(status(503).body("down"));
        let answer = pool_of(&upstream, count, own, "").get("/api/x").await;
        let stopped = answer.header("seawall-stopped");
        assert_eq!((answer.text(), answer.attempts(), stopped), ("down", sends, Some("attempts")));
        assert_eq!(BTreeSet::from_iter(members(&upstream)).len(), places);
        assert_eq!((upstream.count() as u32, upstream.gaps()[0]), (sends, Duration::ZERO));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_final_unless_another_member_may_have_the_model() {
    let upstream = Upstream::always(status(400));
    assert_eq!(chat(&pool_of(&upstream, 3, "", "provider: openai"), 0).await.attempts(), 1);
    let upstream = Upstream::always(status(404));
    assert_eq!(pool_of(&upstream, 3, "", "").get("/api/x").await.attempts(), 1);

    let upstream = Upstream::with(|it| status([404, 404, 200][member(it)]));
    let seawall = pool_of(&upstream, 3, "", "provider: openai");
    for number in 0..20 {
        assert_eq!(chat(&seawall, number).await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_moves_on_only_if_it_cannot_have_happened() {
    for lost in [close(), status(500)] {
        let upstream = Upstream::in_turn([status(429), lost, ok("")]);
        let answer = pool_of(&upstream, 3, "", "").post("/api/orders").await;
        assert_eq!((answer.is_outcome_unknown(), upstream.count()), (true, 2));
    }
    let upstream = Upstream::in_turn([close(), close(), ok("")]);
    let seawall = pool_of(&upstream, 3, "", "idempotency: { handled_by: upstream }");
    assert_eq!(seawall.post("/api/orders").await.status, 200);
    let sends = upstream.seen();
    let places = sends.iter().map(|it| (member(it), it.header("idempotency-key").unwrap()));
    assert_eq!((BTreeSet::from_iter(places).len(), sends.len()), (1, 3));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_goes_to_another_member_and_never_with_a_write() {
    let own = "hedge: { after: 100ms }, effect: none";
    let upstream = Upstream::in_turn([hold(), ok("second")]);
    let answer = pool_of(&upstream, 2, own, "").post("/api/x").await;
    assert_eq!((answer.text(), answer.attempts(), answer.source()), ("second", 2, None));
    assert_eq!(BTreeSet::from_iter(members(&upstream)).len(), 2);
    upstream.held().await.abandoned().await;

    let upstream = Upstream::always(wait(ms(900)).then(ok("")));
    let seawall = pool_of(&upstream, 2, own, "write_if: json.send");
    assert_eq!(seawall.post("/api/x").json(json!({ "send": true })).await.attempts(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_pools_timeout_replaces_its_members_and_its_fallback_comes_last() {
    let upstream = Upstream::always(hold());
    let own =
        "timeout: { attempt: 1s }, retry: { attempts: 2 }, fallback: { respond: { status: 200 } }";
    let started = Instant::now();
    let answer = pool_of(&upstream, 2, own, "").get("/api/x").await;
    assert_eq!((answer.source(), started.elapsed().as_secs()), (Some("default"), 2));
}

#[tokio::test(start_paused = true)]
async fn calls_that_share_a_long_prefix_stay_together_while_there_is_room() {
    let upstream = Upstream::always(wait(ms(100)).then(ok("")));
    let seawall = pool_of(&upstream, 4, "", "provider: openai, concurrency: { max: 2 }");
    let ask = |topic: usize, question| chat(&seawall, format!("{topic} ").repeat(3000) + question);
    for topic in 0..20 {
        for question in ["why", "how", "when"] {
            ask(topic, question).await;
        }
    }
    let places = members(&upstream);
    assert!(places.chunks(3).all(|topic| topic.iter().all(|it| *it == topic[0])), "{places:?}");
    assert!(BTreeSet::from_iter(&places).len() > 1);

    let started = Instant::now();
    together((0..8).map(|_| ask(0, "all at once"))).await;
    assert_eq!(started.elapsed(), ms(100));
}

#[tokio::test]
async fn each_member_gets_the_call_in_its_own_terms() {
    let (openai, azure) = (Upstream::always(ok("{}")), Upstream::always(ok("{}")));
    let pool = "upstreams: { api: { pool: [
        { upstream: east, models: { small: small, large: large } },
        { upstream: west, path: '/openai/{path}', models: { large: my-large } } ] } }";
    let policy = Policy::new()
        .set(pool)
        .upstream("east", &openai, "{ provider: openai, headers: { authorization: Bearer east } }")
        .upstream("west", &azure, "{ provider: azure-openai, headers: { api-key: west } }");
    let seawall = policy.start().await;
    let ask = |model| seawall.post(CHAT).bearer("unused").json(json!({ "model": model }));

    together((0..10).map(|_| ask("small"))).await;
    assert_eq!((openai.count(), azure.count()), (10, 0));
    eventually("a call to the second member", async || {
        ask("large").await.status == 200 && azure.count() > 0
    })
    .await;
    let request = azure.last();
    assert_eq!(
        (&*request.target, request.text()),
        ("/openai/v1/chat/completions", r#"{"model":"my-large"}"#)
    );
    assert_eq!((request.header("authorization"), request.header("api-key")), (None, Some("west")));
    assert_eq!(openai.last().header("authorization"), Some("Bearer east"));
    ask("unlisted").await.assert_error(400, "bad_request");
}

#[tokio::test]
async fn what_cannot_fail_over_still_reaches_a_member() {
    let upstream = Upstream::with(|request| match request.header("upgrade") {
        Some(_) => {
            raw("HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n").then(echo())
        }
        None => ok(request.body.len().to_string()),
    });
    let seawall = pool_policy(&upstream, 2, "", "").set("limits: { replay: 1KiB }").start().await;
    assert_eq!(seawall.post("/api/x").body(noise(100_000)).await.text(), "100000");

    let answer = seawall.get("/api/x?page_token=2").await;
    assert_eq!(
        (answer.header("seawall-upstream"), &*upstream.last().target),
        (Some("m0"), "/x?page_token=2")
    );

    let call = seawall.get("/api/x").header("connection", "upgrade").header("upgrade", "websocket");
    assert_eq!(call.open().await.head.status, 101);
}

#[tokio::test]
async fn a_queued_write_of_unknown_outcome_stays_with_its_member() {
    let upstream = Upstream::in_turn([close(), close(), ok("")]);
    let own = "queue: { base_delay: 10ms }, retry: off";
    let policy = pool_policy(&upstream, 4, own, "idempotency: { handled_by: upstream }");
    let folder = tempfile::tempdir().unwrap();
    let seawall = policy.store_in(folder.path()).start().await;
    assert_eq!(seawall.post("/api/orders").header("prefer", "respond-async").await.status, 202);
    upstream.has_seen(3).await;
    let sends = upstream.seen();
    let places = sends.iter().map(|it| (member(it), it.header("idempotency-key").unwrap()));
    assert_eq!(BTreeSet::from_iter(places).len(), 1);
}
