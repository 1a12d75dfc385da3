//! Many calls, callers and scopes cost bounded memory and no idle work.

#![cfg(target_os = "linux")]

use futures_util::future::join_all;

use crate::support::*;

#[tokio::test]
async fn ten_thousand_waiting_calls_cost_no_polling_and_bounded_memory() {
    let upstream = Upstream::always(throttle(600_000));
    let settings = &format!(
        "{{ retry: off, throttle: {{ max_wait: 1h }}, timeout: {{ total: 2h }}, {PAUSES} }}"
    );
    let seawall = Seawall::before(&upstream, settings).await;
    seawall.get("/api/x").await;
    let before = seawall.peak_memory();
    let mut calls = tokio::task::JoinSet::new();
    for connections in 1..=100 {
        let connection = Http2::connect(seawall.address).await;
        for _ in 0..100 {
            calls.spawn(connection.clone().send(seawall.post("/api/x").body("a small order")));
        }
        if connections % 10 == 0 {
            seawall.metric_reaches("seawall_waiting", connections * 100).await;
        }
    }

    let busy = seawall.cpu_time_in(ms(1000)).await;
    assert!(busy <= ms(50), "{busy:?}");
    let each = (seawall.peak_memory() - before) / 10_000;
    assert!(each < 16 * KIB, "{each} bytes for each call");

    calls.shutdown().await;
    seawall.comes_to_rest().await;
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn distinct_paths_and_credentials_add_no_series_and_little_memory() {
    const CALLERS: usize = 8;
    let upstream = Upstream::always(ok("{}"));
    let settings = "
        provider: openai
        rate_limit: { requests: 1000/s, per: [credential, path] }";
    let seawall = Seawall::before(&upstream, settings).await;
    let round = async |calls: std::ops::Range<usize>| {
        let caller = async |first| {
            let mut wire = Wire::connect(seawall.address).await;
            for n in calls.clone().skip(first).step_by(CALLERS) {
                let call = seawall.post(&format!("/api/v1/things/{n}")).bearer(&n.to_string());
                let answer = call.json(json!({ "model": n })).on(&mut wire).await.unwrap();
                assert_eq!(answer.status, 200);
            }
        };
        join_all((0..CALLERS).map(caller)).await;
        (seawall.metrics().await.lines().count(), seawall.peak_memory())
    };

    let (series, memory) = round(0..2000).await;
    let (series_later, memory_later) = round(2000..20_000).await;
    assert_eq!(series_later, series);
    let growth = memory_later.saturating_sub(memory);
    assert!(growth < 16 * MIB, "{} KiB more", growth / KIB);
}
