//! A service that queues what it cannot take is held to the concurrency that it can.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(1);

/// Answers all but `healthy` calls in turn, 100 a second, whether or not the caller is still there. Any call
/// takes 0.1 s at least.
fn brownout() -> Upstream {
    let mut free_at = Instant::now();
    Upstream::with(move |seen| {
        let now = Instant::now();
        if seen.target.contains("healthy") || seen.text().contains("healthy") {
            return wait(ms(100)).then(ok(""));
        }
        free_at = free_at.max(now) + ms(10);
        wait(free_at - now + ms(90)).then(ok(""))
    })
}

/// 80 calls a second for 3 s, and then 160 for `spike` seconds.
fn arrivals(spike: u32) -> impl Iterator<Item = Duration> {
    let calm = (0..240).map(|n| ms(1000) * n / 80);
    calm.chain((0..160 * spike).map(|n| ms(3000) + ms(1000) * n / 160))
}

/// The status and the time taken, unless the caller left.
async fn call_at(at: Duration, call: Call, patience: Duration) -> Option<(u16, Duration)> {
    sleep(at).await;
    let (mut wire, began) = (call.connect().await, Instant::now());
    call.write(&mut wire).await.unwrap();
    let answer = timeout(patience, wire.late_answer()).await.ok()?;
    Some((answer.status, began.elapsed()))
}

async fn spike(
    front: &impl Front,
    seconds: u32,
    patience: Duration,
) -> Vec<Option<(u16, Duration)>> {
    join_all(arrivals(seconds).map(|at| call_at(at, front.get("/api/queued/1"), patience))).await
}

fn count(results: &[Option<(u16, Duration)>], status: u16) -> usize {
    results.iter().flatten().filter(|(it, _)| *it == status).count()
}

#[tokio::test(start_paused = true)]
async fn under_lasting_overload_the_service_works_for_callers_who_wait_and_others_are_refused() {
    let upstream = brownout();
    let seawall = InProcess::before(&upstream, "");
    let results = spike(&seawall, 10, PATIENCE).await;

    let served = count(&results, 200);
    assert!(served > 240 + 950, "{served} were served");
    assert!(upstream.count() < served + 70, "{} sends for {served}", upstream.count());
    assert!(count(&results, 503) > 250);
    assert!(results.iter().flatten().all(|&(status, took)| status == 200 || took < ms(10)));
}

#[tokio::test(start_paused = true)]
async fn a_number_in_the_policy_is_exact_and_off_is_off() {
    for settings in ["concurrency: { max: 1000 }", "concurrency: off"] {
        let upstream = brownout();
        let results = spike(&InProcess::before(&upstream, settings), 3, PATIENCE).await;
        assert_eq!(upstream.count(), results.len());
    }
}

#[tokio::test(start_paused = true)]
async fn patient_callers_are_served_as_soon_as_the_service_would_have() {
    let mut played = Vec::new();
    for settings in ["", "concurrency: off"] {
        played.push(spike(&InProcess::before(&brownout(), settings), 4, ms(60_000)).await);
    }
    for (held, plain) in played[0].iter().zip(&played[1]) {
        let ((status, held), (_, plain)) = (held.unwrap(), plain.unwrap());
        assert!(status == 200 && held < plain + ms(20), "{status} after {held:?}, not {plain:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn patient_callers_among_hasty_ones_and_a_healthy_endpoint_lose_nothing() {
    let upstream = brownout();
    let seawall = InProcess::before(&upstream, "");
    let beside = |path, patience| {
        let seawall = &seawall;
        join_all((0..40).map(move |n| call_at(ms(250) * n, seawall.get(path), patience)))
    };
    let (results, patient, healthy) = tokio::join!(
        spike(&seawall, 8, PATIENCE),
        beside("/api/queued/2", ms(60_000)),
        beside("/api/healthy", ms(110))
    );
    assert!(count(&results, 200) > 900);
    assert_eq!((count(&patient, 200), count(&healthy, 200)), (40, 40));
}

#[tokio::test(start_paused = true)]
async fn a_healthy_model_is_not_held_with_an_overloaded_one() {
    let upstream = brownout();
    let seawall = InProcess::before(&upstream, "");
    let ask = |model| seawall.post("/api/queued").json(json!({ "model": model }));
    let (busy, healthy) = tokio::join!(
        join_all(arrivals(4).map(|at| call_at(at, ask("busy"), PATIENCE))),
        join_all((0..28).map(|n| call_at(ms(250) * n, ask("healthy"), ms(110))))
    );
    assert!(count(&busy, 200) > 600);
    assert_eq!(count(&healthy, 200), 28);
}

#[tokio::test(start_paused = true)]
async fn no_hedge_is_sent_while_the_service_is_overloaded() {
    let upstream = brownout();
    let seawall = InProcess::before(&upstream, "hedge: { after: 150ms }");
    let hedges_by = async |at| {
        sleep(ms(at)).await;
        seawall.metric("seawall_hedges_total")
    };
    let (_, early, late) =
        tokio::join!(spike(&seawall, 5, PATIENCE), hedges_by(5000), hedges_by(8000));
    assert!(early > 0.0 && late == early, "{early} and then {late}");
}

#[tokio::test]
async fn the_learned_concurrency_is_shown() {
    let upstream = Upstream::always(wait(ms(100)).then(ok("")));
    let seawall = Seawall::before(&upstream, "").await;
    together(vec![seawall.get("/api/x"); 20]).await;
    assert_eq!(seawall.metric("seawall_learned_concurrency").await, 0.0);

    upstream.now([hold()]);
    let leaving = (0..300).map(|n| call_at(ms(20) * n, seawall.get("/api/x"), PATIENCE));
    tokio::select! {
        _ = join_all(leaving) => panic!("no limit was learned"),
        () = seawall.metric_reaches("seawall_learned_concurrency", 1) => {}
    }
    let status = seawall.command("status").await.unwrap();
    assert!(status.contains("Sending 1 call at once, and holding the rest."), "{status}");
}

#[tokio::test(start_paused = true)]
async fn a_pool_keeps_its_members_from_overload_and_refuses_nothing_on_its_own_account() {
    let upstream = brownout();
    let policy = crate::pools::pool_policy(&upstream, 1, "", "");
    let results = spike(&InProcess::start(&policy, &upstream), 10, PATIENCE).await;
    assert!(count(&results, 200) > 240 + 900, "{} were served", count(&results, 200));

    let upstream = Upstream::always(wait(ms(300)).then(ok("")));
    let policy = crate::pools::pool_policy(&upstream, 2, "", "rate_limit: { requests: 50/s }");
    let results = spike(&InProcess::start(&policy, &upstream), 10, ms(60_000)).await;
    assert_eq!(count(&results, 200), results.len());
}
