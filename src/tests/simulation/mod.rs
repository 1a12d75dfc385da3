//! Seeded schedules of calls, faults, cancellations and reloads, played through the real proxy on
//! paused time, with pipes for sockets. After each, the promises are checked. Every other schedule
//! also involves the store: see [`stored`]. The last 80 of each 440 all do, and settle lost writes.
//!
//! `SEAWALL_SCHEDULES=FIRST..LAST` picks the seeds.

mod caller;
mod policy;
mod promises;
mod provider;
mod stored;

use std::{
    collections::BTreeMap,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use caller::{Plan, Seen};
use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;
use policy::Settings;
use provider::{Faults, Provider};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    durable::Durable,
    proxy::Proxy,
    store::{LazyStore, Time},
};

const DEFAULT_SEEDS: &str = "0..440";
/// The calls of a schedule with an overloaded provider.
const SPIKE: usize = 400;

struct Played {
    settings: Vec<Settings>,
    calls: Vec<(Plan, Seen)>,
    provider: Arc<Provider>,
    proxy: Arc<Proxy>,
    /// When the last call ended.
    was_overloaded: bool,
    /// Calls made long after the rest, to a provider that is well again.
    afterwards: Vec<Seen>,
}

fn millis(rng: &mut Rng, choices: &[u64]) -> Duration {
    Duration::from_millis(*rng.choice(choices).unwrap())
}

async fn play(mut rng: Rng, faults: Faults) -> Played {
    let has_spike = matches!(faults, Faults::Overload);
    let mut first = Settings::random(&mut rng);
    first.slots = first.slots.filter(|_| !has_spike);
    let reloads = (0..rng.usize(..5).saturating_sub(2)).map(|_| first.edited(&mut rng));
    let settings = Vec::from_iter([first.clone()].into_iter().chain(reloads));

    let provider = Provider::new(rng.fork(), faults, [false; 2]);
    let dialer = Arc::clone(&provider);
    let proxy = Proxy::new(
        first.policy(),
        move |target| dialer.dial(target, 0, &CancellationToken::new()),
        Default::default(),
    );
    let durable = Durable::new(Arc::clone(&proxy), LazyStore::new(first.policy().store), Time::now);
    let spread = millis(&mut rng, &[1, 50, 1000, 8000]);
    let count = if rng.u8(..20) == 0 { rng.usize(20..60) } else { rng.usize(1..14) };
    let count = if has_spike { SPIKE } else { count };
    let plans = Vec::from_iter((0..count).map(|number| match has_spike {
        true => Plan::in_a_spike(&mut rng, number),
        false => Plan::random(&mut rng, number, spread),
    }));

    let call = |plan| caller::call(Arc::clone(&durable), plan, CancellationToken::new());
    let calls = plans.iter().map(|plan| tokio::spawn(call(plan.clone())));
    let calls = Vec::from_iter(calls);
    for edited in &settings[1..] {
        sleep(spread.mul_f64(rng.f64())).await;
        proxy.apply(edited.policy());
    }
    let seen = join_all(calls).await.into_iter().map(Result::unwrap);
    let calls = plans.into_iter().zip(seen).collect();

    let was_overloaded = promises::is_overloaded(&proxy);

    provider.recover();
    // Past any pause and `open_for`, but not so long that a breaker would close by itself.
    sleep(Duration::from_secs(120)).await;
    let mut afterwards = Vec::new();
    for credential in 0..caller::CREDENTIALS {
        let plan = Plan::healthy(count + credential, credential);
        afterwards.push(call(plan).await);
    }
    Played { settings, calls, provider, proxy, was_overloaded, afterwards }
}

/// Gives the paths that the schedule took, and what the providers saw.
fn run(seed: u64) -> (Vec<String>, Vec<String>) {
    let schedule = async {
        // Jitter comes from the thread's generator.
        fastrand::seed(seed);
        let (rng, start) = (Rng::with_seed(seed), Instant::now());
        let sends = |provider: &Provider| promises::describe_sends(provider, start).collect();
        let has_lookup = seed % 440 >= 360;
        if seed.is_multiple_of(2) && !has_lookup {
            let faults = if seed % 30 == 28 { Faults::Overload } else { Faults::All };
            let played = play(rng, faults).await;
            promises::check(&played).map_err(|it| (it, promises::describe(&played, start)))?;
            Ok((promises::paths(&played), sends(&played.provider)))
        } else {
            let played = stored::play(rng, has_lookup).await;
            stored::check(&played).map_err(|it| (it, stored::describe(&played, start)))?;
            Ok((stored::paths(&played), sends(&played.provider)))
        }
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let outcome =
        runtime.block_on(async { tokio::time::timeout(Duration::from_secs(3600), schedule).await });
    let outcome = outcome.unwrap_or_else(|_| panic!("seed {seed}: a call was never answered"));
    outcome.unwrap_or_else(|(broken, story)| panic!("seed {seed}: {broken}\n{story}"))
}

#[test]
fn a_job_in_hand_ends_though_its_lost_writes_have_left_the_journal() {
    assert!(!run(26_703).1.is_empty());
}

#[test]
fn a_job_that_is_given_back_again_after_a_rollback_is_still_suspect() {
    assert!(!run(84_375).1.is_empty());
}

#[test]
fn the_promises_hold_on_every_schedule() {
    let seeds = std::env::var("SEAWALL_SCHEDULES").unwrap_or(DEFAULT_SEEDS.into());
    let (first, last) = seeds.split_once("..").expect("SEAWALL_SCHEDULES is FIRST..LAST");
    let (first, last): (u64, u64) = (first.parse().unwrap(), last.parse().unwrap());
    let (next, coverage) = (AtomicU64::new(first), Mutex::new(BTreeMap::<String, u64>::new()));
    let play_on = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for path in seeds.take_while(|seed| *seed < last).flat_map(|seed| run(seed).0) {
            *coverage.lock().entry(path).or_default() += 1;
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                // The first failure stops the other threads too.
                let outcome = panic::catch_unwind(AssertUnwindSafe(play_on));
                next.store(last, Relaxed);
                outcome.unwrap_or_else(|failure| panic::resume_unwind(failure));
            });
        }
    });
    let coverage = coverage.into_inner();
    println!("{coverage:#?}");
    // A promise about something that never happened proves nothing.
    for path in [promises::PATHS, stored::PATHS, stored::settling::PATHS]
        .iter()
        .flat_map(|it| it.split_whitespace())
    {
        assert!(coverage.contains_key(path), "no schedule took the path {path}");
    }
}

#[test]
fn a_seed_always_plays_the_same_schedule() {
    (0..30).for_each(|seed| assert_eq!(run(seed), run(seed), "seed {seed}"));
}
