//! Faults that are narrow, brief or random, and the calls that must notice nothing of them.
//! `tests/judge` varies these at random.

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use seawall::demo::{FakeLimiter, ProviderLimit, Shape};

use crate::support::*;

const NOT_HELD: Duration = Duration::from_millis(100);

/// Starts calls this far apart, and gives each one's status and time.
async fn every(gap: Duration, calls: impl IntoIterator<Item = Call>) -> Vec<(u16, Duration)> {
    let timed = calls.into_iter().zip(0..).map(async |(call, number)| {
        sleep(gap * number).await;
        let began = Instant::now();
        // Less than the test's own patience, so that the two cannot race.
        (call.header("seawall-timeout", "19s").await.status, began.elapsed())
    });
    join_all(timed).await
}

#[track_caller]
fn assert_served_at_once(results: &[(u16, Duration)]) {
    let hurt =
        Vec::from_iter(results.iter().filter(|(status, took)| *status != 200 || *took > NOT_HELD));
    assert!(hurt.is_empty(), "{hurt:?}");
}

fn failing_if(is_hit: impl Fn(&Seen) -> bool + Send + 'static, failure: Reply) -> Upstream {
    Upstream::with(move |seen| if is_hit(seen) { failure.clone() } else { ok("{}") })
}

#[tokio::test(start_paused = true)]
async fn throttles_at_random_delay_only_their_own_calls() {
    for (share, refusal, gap) in
        [(0.05, throttle(1000), 10), (0.01, status(429), 3), (0.05, status(429), 3)]
    {
        // Only first sends are hit, so that no call is unlucky three times.
        let (mut rng, mut seen_before) = (fastrand::Rng::with_seed(1), HashSet::new());
        let upstream = Upstream::with(move |seen| {
            match seen_before.insert(seen.target.clone()) && rng.f64() < share {
                true => refusal.clone(),
                false => ok(""),
            }
        });
        let seawall = InProcess::before(&upstream, "");
        let results = every(ms(gap), (0..400).map(|n| seawall.get(&format!("/api/x/{n}")))).await;

        assert!(results.iter().all(|(status, _)| *status == 200));
        let delayed = results.iter().filter(|(_, took)| *took > ms(10)).count();
        assert!((1..=upstream.count() - 400).contains(&delayed), "{delayed}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_credentials_or_endpoints_errors_stop_only_its_own_calls() {
    for (path, key) in [("/api/users/1", "bad"), ("/api/bad/1", "good")] {
        let is_bad = |seen: &Seen| {
            seen.target.starts_with("/bad") || seen.header("authorization") == Some("Bearer bad")
        };
        let upstream = failing_if(is_bad, status(500));
        let seawall = InProcess::before(&upstream, "");
        let (_, well) = tokio::join!(
            every(ms(100), vec![seawall.get(path).bearer(key); 150]),
            every(ms(500), vec![seawall.get("/api/users/1").bearer("good"); 30]),
        );
        assert_served_at_once(&well);
        assert!(upstream.count() < 30 + 75, "{} sends", upstream.count());
        assert_eq!(seawall.breaker(), "open");
    }
}

#[tokio::test(start_paused = true)]
async fn one_end_users_throttle_holds_up_no_other_call() {
    let upstream = failing_if(|seen| seen.target == "/users/7/otp", throttle(5000));
    let seawall = InProcess::before(&upstream, "");
    let others = ["/api/items", "/api/users/8/otp"].map(|path| seawall.get(path));
    let (_, well) = tokio::join!(
        every(ms(1000), vec![seawall.get("/api/users/7/otp"); 30]),
        every(ms(500), others.into_iter().cycle().take(60)),
    );
    assert_served_at_once(&well);
}

#[tokio::test(start_paused = true)]
async fn a_spent_limit_that_is_not_enforced_holds_up_nothing() {
    let upstream = Upstream::always(
        ok("").header("x-ratelimit-remaining", 0).header("x-ratelimit-reset", 3600),
    );
    let seawall = InProcess::before(&upstream, "");
    assert_served_at_once(&every(ms(50), vec![seawall.get("/api/x"); 100]).await);
}

#[tokio::test(start_paused = true)]
async fn throttled_searches_hold_up_no_payment() {
    for reason in ["endpoint-rate", "endpoint-concurrency"] {
        let refusal =
            error(429, "rate_limit", "Slow down.").header("stripe-rate-limited-reason", reason);
        let upstream = failing_if(|seen| seen.target.contains("search"), refusal);
        let seawall = InProcess::before(&upstream, "provider: stripe");
        let (_, payments) = tokio::join!(
            every(ms(20), vec![seawall.get("/api/v1/charges/search"); 150]),
            every(ms(20), vec![seawall.post("/api/v1/payment_intents"); 150]),
        );
        assert_served_at_once(&payments);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_limit_of_fast_mode_holds_up_no_standard_call() {
    let spent = throttle(30_000).header("anthropic-ratelimit-requests-remaining", 0);
    let upstream = failing_if(|seen| seen.json()["speed"] == "fast", spent);
    let seawall = InProcess::before(&upstream, ANTHROPIC);
    let message = |body| seawall.post("/api/v1/messages").json(body);
    let (_, standard) = tokio::join!(
        every(ms(100), (0..30).map(|n| message(json!({ "model": "m", "speed": "fast", "n": n })))),
        every(ms(100), (0..30).map(|n| message(json!({ "model": "m", "n": n })))),
    );
    assert_served_at_once(&standard);
}

#[tokio::test(start_paused = true)]
async fn one_of_githubs_limits_pauses_its_own_calls_at_once_and_no_others() {
    let (core, search) = ("/api/repos/a/b", "/api/search/code");
    for (resource, spent, paused, other) in [
        ("core", core, "/api/user", search),
        ("search", search, search, core),
        ("dependency_sbom", "/api/repos/a/b/sbom", "/api/repos/a/b/sbom", core),
    ] {
        let refusal =
            status(403).header("x-ratelimit-remaining", 0).header("x-ratelimit-reset", 600);
        let upstream =
            Upstream::in_turn([refusal.header("x-ratelimit-resource", resource), ok("{}")]);
        let seawall = InProcess::before(&upstream, "provider: github");
        assert_eq!(seawall.get(spent).await.status, 403);

        let results = every(ms(1), [paused, other].map(|path| seawall.get(path))).await;
        assert_eq!((results[0], upstream.count()), ((429, Duration::ZERO), 2), "{resource}");
        assert_served_at_once(&results[1..]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_no_call_can_make_is_not_begun() {
    for (seconds, fallback, status) in
        [(120, "fallback: [{ upstream: spare }]", 200), (3600, "", 429)]
    {
        let upstream =
            failing_if(|seen| !seen.target.starts_with("/spare"), throttle(seconds * 1000));
        let spare = format!("upstreams: {{ spare: {{ url: '{}/spare' }} }}", upstream.url());
        let seawall = InProcess::start(&Policy::api(&upstream, fallback).set(&spare), &upstream);
        let results = every(ms(50), vec![seawall.get("/api/x"); 100]).await;
        assert!(results.iter().all(|it| it.0 == status && it.1 < NOT_HELD), "{results:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_refused_for_a_moment_is_not_remembered_past_it() {
    let valid_from = Instant::now() + ms(500);
    let upstream = failing_if(move |seen| seen.at < valid_from, status(401));
    let seawall = InProcess::before(&upstream, "provider: github");
    let three_calls = || every(ms(1), vec![seawall.get("/api/user"); 3]);
    assert!(three_calls().await.iter().all(|(status, _)| *status == 401));
    assert_eq!(seawall.get("/api/user").await.source(), Some("memory"));
    sleep(ms(1000)).await;
    assert_served_at_once(&three_calls().await);
}

#[tokio::test]
async fn a_critical_error_is_reported_until_a_call_like_it_succeeds() {
    let is_first = AtomicBool::new(true);
    let upstream = failing_if(move |_| is_first.swap(false, Relaxed), status(401));
    let seawall = Seawall::before(&upstream, "provider: github").await;
    for (token, status, reported) in [("new", 401, 1.0), ("old", 200, 1.0), ("new", 200, 0.0)] {
        assert_eq!(seawall.get("/api/user").header("authorization", token).await.status, status);
        assert_eq!(seawall.metric("seawall_critical_errors").await, reported);
    }
}

#[tokio::test(start_paused = true)]
async fn thin_traffic_is_served_as_soon_as_an_outage_ends() {
    for (failure, settings) in
        [(status(503), ""), (status(429), ""), (status(401), "provider: github")]
    {
        let upstream = Upstream::always(failure);
        let seawall = InProcess::before(&upstream, settings);
        every(ms(5000), vec![seawall.get("/api/x"); 24]).await;
        upstream.now([ok("")]);
        sleep(ms(1100)).await;
        assert_served_at_once(&every(ms(5000), vec![seawall.get("/api/x"); 3]).await);
    }
}

#[tokio::test(start_paused = true)]
async fn long_polls_that_time_out_together_stop_no_other_call() {
    let upstream = failing_if(|seen| seen.target.starts_with("/poll"), hold());
    let seawall = InProcess::before(&upstream, "timeout: { attempt: 1s }");
    let polls = every(ms(0), (0..25).map(|n| seawall.get(&format!("/api/poll/{n}")))).await;
    assert!(polls.iter().all(|(status, _)| *status == 504));
    assert_served_at_once(&every(ms(10), vec![seawall.get("/api/items"); 10]).await);
}

#[tokio::test(start_paused = true)]
async fn calls_that_were_not_sent_spend_nothing_of_a_limit() {
    let upstream = Upstream::always(wait(ms(50)).then(ok("")));
    let settings = "{ rate_limit: { requests: 5/h }, concurrency: { max: 1, max_waiting: 0 } }";
    let seawall = InProcess::before(&upstream, settings);
    let statuses = async |gap| {
        Vec::from_iter(
            every(ms(gap), vec![seawall.get("/api/x"); 5]).await.into_iter().map(|it| it.0),
        )
    };
    assert_eq!(statuses(1).await, [200, 503, 503, 503, 503]);
    assert_eq!(statuses(100).await, [200, 200, 200, 200, 429]);
}

#[tokio::test(start_paused = true)]
async fn a_blip_that_retries_would_outlast_loses_no_call() {
    for blip in [ms(60), ms(200)] {
        let from = Instant::now() + ms(500);
        let upstream =
            failing_if(move |_| (from..from + blip).contains(&Instant::now()), status(503));
        let seawall = InProcess::before(&upstream, "");
        let results = every(ms(2), (0..600).map(|n| seawall.get(&format!("/api/x/{n}")))).await;
        assert_eq!(results.iter().filter(|(status, _)| *status != 200).count(), 0, "{blip:?}");
    }
}

/// Token buckets that report what is left, one for each value that `scope` gives.
fn limited(rate: f64, burst: f64, scope: fn(&Seen) -> String) -> Upstream {
    let (began, mut buckets) = (Instant::now(), HashMap::new());
    let limit = ProviderLimit { rate, shape: Shape::Burst(burst), change: None };
    Upstream::with(move |seen| {
        let bucket = buckets.entry(scope(seen)).or_insert_with(|| FakeLimiter::new(limit));
        bucket.advance(began.elapsed().as_secs_f64());
        (if bucket.admit(1.0) { ok("{}") } else { status(429) })
            .header("x-ratelimit-limit", burst)
            .header("x-ratelimit-remaining", bucket.remaining() as u64)
            .header("x-ratelimit-reset", bucket.until_full().ceil())
    })
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_many_keys_share_is_found() {
    let upstream = limited(50.0, 20.0, |_| String::new());
    let seawall = InProcess::before(&upstream, "");
    let calls = (0..800).map(|n| seawall.get("/api/x").bearer(&format!("key-{n}")));
    let failed = every(ms(10), calls).await.iter().filter(|(status, _)| *status != 200).count();
    // A plain client loses over 300, and sends over 1,800.
    assert!(failed <= 8 && upstream.count() < 1000, "{failed} of {}", upstream.count());
}

#[tokio::test(start_paused = true)]
async fn keys_that_are_over_their_own_limits_hold_up_no_other() {
    let upstream = limited(10.0, 5.0, |seen| seen.header("authorization").unwrap().into());
    let (seawall, mut rng) = (InProcess::before(&upstream, ""), fastrand::Rng::with_seed(1));
    let key = |n: u32| if n.is_multiple_of(20) { 100 + n } else { rng.u32(..6) };
    let calls = (0..1000).map(key).map(|key| seawall.get("/api/x").bearer(&format!("key-{key}")));
    let results = every(ms(10), calls).await;
    assert_served_at_once(&Vec::from_iter(results.into_iter().step_by(20)));
}

#[tokio::test(start_paused = true)]
async fn a_limit_with_a_small_burst_is_used_in_full() {
    for burst in [2.0, 3.0, 5.0] {
        let (upstream, began) = (limited(60.0, burst, |_| String::new()), Instant::now());
        let seawall = InProcess::before(&upstream, "");
        let results = every(ms(10), vec![seawall.get("/api/x"); 900]).await;
        let served = results.iter().filter(|(status, _)| *status == 200).count();
        let rate = served as f64 / began.elapsed().as_secs_f64();
        assert!(served > 890 && rate > 0.85 * 60.0, "{served} at {rate} with {burst}");
    }
}
