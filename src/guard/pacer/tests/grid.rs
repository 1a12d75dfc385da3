//! Whole incidents against simulated providers.
//!
//! Each plays a 20 s backlog against 24 seeded providers of one kind. The pacer was tuned with these
//! in view, so they are a regression test and not an independent one. A kind's mean must meet the
//! target, though single providers miss it: with no burst, time below the limit is never made up.
//!
//! `cargo test pacer::tests::grid -- --nocapture` prints the figures.

use super::{
    provider::{Headers, Reset, SimProvider},
    simulator::{Load, play},
};
use crate::demo::{Change, Shape};

const RESETS: [Reset; 5] =
    [Reset::Exact, Reset::RoundedUp, Reset::OneSecond, Reset::NextCall, Reset::Absent];

const STORM: SimProvider = SimProvider {
    shape: Shape::Burst(20.0),
    rate: 50.0,
    latency: 0.0,
    spread: 0.0,
    headers: None,
    retry_after: true,
    tokens: None,
    change: None,
    rival: 0.0,
    stray: 0.0,
};

fn header_styles() -> impl Iterator<Item = Headers> {
    RESETS.into_iter().flat_map(|reset| {
        [None, Some(1.0), Some(60.0)].map(|limit_per| Headers { reset, limit_per })
    })
}

#[test]
fn a_storm_becomes_a_queue_under_every_style_of_header() {
    for (seed, headers) in (0..).zip(header_styles()) {
        for latency in [0.0, 0.02] {
            let provider = SimProvider { headers: Some(headers), latency, ..STORM };
            let outcome = play(provider, Load { calls: 400, over: 1.0, backoff: 1.0 }, seed);
            let is_good = outcome.failed == 0 && outcome.refusals <= 10 && outcome.seconds <= 9.5;
            assert!(is_good, "{provider:?}: {outcome:?}");
        }
    }
}

#[test]
fn traffic_within_the_limit_never_waits() {
    for (seed, headers) in (0..).zip(header_styles()) {
        for latency in [0.0, 0.3, 5.0] {
            let provider = SimProvider { headers: Some(headers), latency, spread: 0.5, ..STORM };
            let outcome = play(provider, Load { calls: 300, over: 15.0, backoff: 1.0 }, seed);
            assert_eq!((outcome.refusals, outcome.longest_wait), (0, 0.0), "{provider:?}");
        }
    }
}

/// Plays a backlog of twenty seconds against providers drawn at random and then changed by
/// `kind`. Returns the average share of the provider's rate and the share of calls served.
fn measure(name: &str, kind: impl Fn(&mut SimProvider, &mut fastrand::Rng)) -> (f64, f64) {
    const BACKLOG: f64 = 20.0;
    const PROVIDERS: u64 = 24;
    let styles: Vec<_> = header_styles().collect();
    let (mut mean, mut worst, mut calls, mut failed, mut refusals) = (0.0, f64::MAX, 0, 0, 0);
    for seed in 0..PROVIDERS {
        let mut rng = fastrand::Rng::with_seed(seed);
        let rate: f64 = rng.choice([3.0, 8.0, 15.0, 35.0, 70.0, 160.0]).unwrap();
        let mut provider = SimProvider {
            shape: Shape::Burst((rate * rng.choice([0.7, 3.0, 30.0]).unwrap()).ceil()),
            rate,
            latency: rng.choice([0.0, 0.02, 0.15, 0.7, 3.0]).unwrap(),
            spread: 0.3,
            headers: rng.choice(styles.iter().copied()),
            retry_after: rng.bool(),
            ..STORM
        };
        kind(&mut provider, &mut rng);
        let load = Load {
            calls: provider.calls_within(BACKLOG),
            over: 2.0,
            backoff: rng.choice([0.1, 1.0]).unwrap(),
        };
        let outcome = play(provider, load, seed);
        let share = (BACKLOG / outcome.seconds).min(1.0);
        mean += share / PROVIDERS as f64;
        worst = worst.min(share);
        calls += load.calls;
        failed += outcome.failed;
        refusals += outcome.refusals;
    }
    let [served, refused] = [calls - failed, refusals].map(|count| count as f64 / calls as f64);
    println!("{name}: rate {mean:.2} (worst {worst:.2}), served {served:.4}, 429s {refused:.3}");
    (mean, served)
}

fn check(name: &str, kind: impl Fn(&mut SimProvider, &mut fastrand::Rng)) {
    let (rate, served) = measure(name, kind);
    assert!(rate >= 0.8 && served >= 0.99);
}

fn window(provider: &mut SimProvider, rng: &mut fastrand::Rng) {
    let window = rng.choice([1.0, 2.0, 4.0]).unwrap();
    provider.shape =
        if rng.bool() { Shape::FixedWindow(window) } else { Shape::SlidingWindow(window) };
}

#[test]
fn buckets() {
    check("buckets", |_, _| {});
    check("buckets, no headers", |provider, _| provider.headers = None);
}

#[test]
fn a_rate_of_thousands() {
    for headers in [None, header_styles().next()] {
        let shape = Shape::Burst(2000.0);
        let provider = SimProvider { shape, rate: 2000.0, latency: 0.1, headers, ..STORM };
        let outcome = play(provider, Load { calls: 22_000, over: 2.0, backoff: 1.0 }, 0);
        assert!(outcome.failed == 0 && outcome.seconds <= 10.0 / 0.8, "{outcome:?}");
    }
}

#[test]
fn windows() {
    check("windows", window);
    check("windows, no headers", |provider, rng| {
        window(provider, rng);
        provider.headers = None;
    });
}

#[test]
fn tokens_that_we_misjudge() {
    check("tokens", |provider, rng| provider.tokens = rng.choice([0.5, 1.0, 2.0]));
}

#[test]
fn a_limit_that_moves() {
    check("raised", |provider, _| provider.change = Some(Change { at: 6.0, factor: 3.0 }));
    check("lowered", |provider, _| provider.change = Some(Change { at: 6.0, factor: 0.4 }));
}

#[test]
fn another_consumer() {
    check("shared", |provider, _| provider.rival = 0.4);
}

/// Three sends each must lose the cube of the share.
#[test]
fn refusals_that_no_pace_prevents() {
    for (stray, rate) in [(0.03, 100), (0.1, 40), (0.2, 10), (0.4, 30)] {
        let provider = SimProvider {
            rate: 1e6,
            shape: Shape::Burst(1e6),
            latency: 0.05,
            retry_after: false,
            stray,
            ..STORM
        };
        let load = Load { calls: 60 * rate, over: 60.0, backoff: 1.0 };
        let failed: usize = (0..12).map(|seed| play(provider, load, seed).failed).sum();
        let lost = failed as f64 / (12 * load.calls) as f64;
        println!("{stray} refused at {rate}/s: lost {lost:.4}");
        assert!(lost <= stray.powi(3) + 0.01);
    }
}

#[test]
fn a_limit_on_calls_in_flight() {
    check("concurrency", |provider, _| {
        provider.latency = provider.latency.max(0.25);
        provider.rate = provider.rate.min(35.0);
        (provider.shape, provider.headers, provider.retry_after) = (Shape::Concurrent, None, false);
    });
}

#[test]
fn no_burst_and_no_headers() {
    let no_burst = |retry_after| {
        move |provider: &mut SimProvider, _: &mut fastrand::Rng| {
            provider.shape = Shape::Burst(1.0);
            (provider.headers, provider.retry_after) = (None, retry_after);
        }
    };
    check("no burst", no_burst(false));
    check("no burst, Retry-After", no_burst(true));
}
