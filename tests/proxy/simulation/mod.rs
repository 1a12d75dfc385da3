//! Seeded schedules of calls, faults, cancellations and reloads, played through the real proxy on
//! paused time, with pipes for sockets. After each, the promises are checked.
//!
//! `SEAWALL_SCHEDULES=FIRST..LAST` picks the seeds.

mod caller;
mod policy;
mod promises;
mod provider;

use std::{sync::Arc, time::Duration};

use caller::{Plan, Seen};
use fastrand::Rng;
use futures_util::future::join_all;
use policy::Settings;
use provider::Provider;
use seawall::in_process::{Durable, LazyStore, Proxy, Time};
use tokio::time::{Instant, sleep};

const DEFAULT_SEEDS: &str = "0..600";

struct Played {
    settings: Vec<Settings>,
    calls: Vec<(Plan, Seen)>,
    provider: Arc<Provider>,
    proxy: Arc<Proxy>,
    /// Calls made long after the rest, to a provider that is well again.
    afterwards: Vec<Seen>,
}

fn millis(rng: &mut Rng, choices: &[u64]) -> Duration {
    Duration::from_millis(*rng.choice(choices).unwrap())
}

async fn play(seed: u64) -> Played {
    // Jitter comes from the thread's generator.
    fastrand::seed(seed);
    let mut rng = Rng::with_seed(seed);
    let first = Settings::random(&mut rng);
    let reloads = (0..rng.usize(..5).saturating_sub(2)).map(|_| first.edited(&mut rng));
    let settings = Vec::from_iter([first.clone()].into_iter().chain(reloads));

    let provider = Provider::new(rng.fork());
    let dialer = Arc::clone(&provider);
    let proxy = Proxy::new(first.policy(), move |target| dialer.dial(target), None);
    let durable = Durable::new(Arc::clone(&proxy), LazyStore::new(first.policy().store), Time::now);
    let spread = millis(&mut rng, &[1, 50, 1000, 8000]);
    let count = if rng.u8(..20) == 0 { rng.usize(20..60) } else { rng.usize(1..9) };
    let plans = Vec::from_iter((0..count).map(|number| Plan::random(&mut rng, number, spread)));

    let calls =
        plans.iter().map(|plan| tokio::spawn(caller::call(Arc::clone(&durable), plan.clone())));
    let calls = Vec::from_iter(calls);
    for edited in &settings[1..] {
        sleep(spread.mul_f64(rng.f64())).await;
        proxy.apply(edited.policy());
    }
    let seen = join_all(calls).await.into_iter().map(Result::unwrap);
    let calls = plans.into_iter().zip(seen).collect();

    provider.recover();
    // Past any pause and `open_for`, but not so long that a breaker would close by itself.
    sleep(Duration::from_secs(120)).await;
    let mut afterwards = Vec::new();
    for credential in 0..caller::CREDENTIALS {
        let plan = Plan::healthy(count + credential, credential);
        afterwards.push(caller::call(Arc::clone(&durable), plan).await);
    }
    Played { settings, calls, provider, proxy, afterwards }
}

#[test]
fn the_promises_hold_on_every_schedule() {
    let seeds = std::env::var("SEAWALL_SCHEDULES").unwrap_or(DEFAULT_SEEDS.into());
    let (first, last) = seeds.split_once("..").expect("SEAWALL_SCHEDULES is FIRST..LAST");
    let mut coverage = promises::Coverage::default();
    for seed in first.parse().unwrap()..last.parse().unwrap() {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
            let start = Instant::now();
            let played = tokio::time::timeout(Duration::from_secs(3600), play(seed)).await;
            let played =
                played.unwrap_or_else(|_| panic!("seed {seed}: a call was never answered"));
            if let Err(broken) = promises::check(&played) {
                panic!("seed {seed}: {broken}\n{}", promises::describe(&played, start));
            }
            coverage.add(&played);
        });
    }
    println!("{coverage:#?}");
    coverage.assert_everything_happened();
}
