//! Never worse than no proxy: seeded scenes, each played through the real proxy on paused time and
//! by a plain client. `docs/promises.md` states the rules that they are judged by.
//!
//! `SEAWALL_SCENES=7,100..200` picks the seeds. The worst margins are printed, and for a single seed
//! what became of each call. With `SEAWALL_CONTROL=1`, a second plain client with other jitter takes
//! seawall's place, which shows how often chance alone breaks a rule.

// So that clippy takes the helpers for test code too.
#![cfg(test)]

mod overloads;
mod play;
mod provider;
mod rules;
mod scene;
mod stalls;

use std::iter::zip;

use scene::Scene;

/// After the range: a blip beside one dead request, and one whose probe fails by chance; throttles
/// that look like a cap on calls in flight; a low limit that is reported; eight where failures
/// report a spent limit that is not enforced; a slow start that passes a limit; a burst that comes
/// with a probe; two outages in a row; an outage among random throttles; and dead requests beside a
/// dead model, and among random throttles.
const DEFAULT_SEEDS: &str = "0..60,701720,627547,704916,705215,717802,718691,620638,626820,634305,\
    1012728,1042052,1021625,1020662,1025661,907033,2029315,917481,1044647";

fn seeds(default: &str) -> Vec<u64> {
    let seeds = std::env::var("SEAWALL_SCENES").unwrap_or(default.into());
    let number = |text: &str| text.parse::<u64>().expect("SEAWALL_SCENES is like 7,100..200");
    let range = |text: &str| match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(text)..number(text) + 1,
    };
    seeds.split(',').flat_map(range).collect()
}

#[test]
fn seawall_is_never_worse_than_a_plain_client() {
    judge_all(DEFAULT_SEEDS, Scene::random, |_| true);
}

/// Gives the calls that were lost plainly and through seawall, in the scenes that count.
fn judge_all(default: &str, make: fn(u64) -> Scene, counts: fn(&Scene) -> bool) -> [usize; 2] {
    let (mut margins, mut broken, mut lost) = (Vec::new(), Vec::new(), [0, 0]);
    let (seeds, is_control) = (seeds(default), std::env::var_os("SEAWALL_CONTROL").is_some());
    for &seed in &seeds {
        let scene = make(seed);
        let ours =
            if is_control { play::plainly(&scene, !seed) } else { play::through_seawall(&scene) };
        let (plain, seawall) = (play::plainly(&scene, seed), ours);
        for (call, (plain, seawall)) in zip(&scene.calls, zip(&plain, &seawall)) {
            if seeds.len() == 1 {
                println!("{:7.3} {:?} plainly {plain} | seawall {seawall}", call.at, call.values);
            }
        }
        for (lost, results) in zip(&mut lost, [&plain, &seawall]).filter(|_| counts(&scene)) {
            *lost += results.iter().filter(|it| !it.is_served).count();
        }
        let found = rules::judge(&scene, &plain, &seawall);
        if let Some(worst) = found.iter().find(|margin| margin.used > 1.0) {
            println!("BROKEN seed {seed}: {}\n  {scene}", worst.text);
            broken.push(seed);
        }
        margins.extend(found.into_iter().map(|margin| (seed, margin)));
    }
    assert!(!margins.is_empty(), "no scene was played");
    margins.sort_by(|(_, a), (_, b)| b.used.total_cmp(&a.used));
    for rule in rules::RULES {
        if let Some((seed, worst)) = margins.iter().find(|(_, margin)| margin.rule == rule) {
            println!("worst for {rule}, seed {seed}: {}\n  {}", worst.text, make(*seed));
        }
    }
    println!("{} calls were lost plainly, and {} through seawall", lost[0], lost[1]);
    assert!(broken.is_empty(), "{} scenes broke a rule: {broken:?}", broken.len());
    lost
}
