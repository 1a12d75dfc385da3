//! Never worse than no proxy: seeded scenes, each played through the real proxy on paused time and
//! by a plain client. `docs/promises.md` states the rules that they are judged by.
//!
//! `SEAWALL_SCENES=7,100..200` picks the seeds. The worst margins are printed, and for a single seed
//! what became of each call.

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

const DEFAULT_SEEDS: &str = "0..60";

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
    let (mut margins, mut broken) = (Vec::new(), Vec::new());
    let seeds = seeds(DEFAULT_SEEDS);
    for &seed in &seeds {
        let scene = Scene::random(seed);
        let (plain, seawall) = (play::plainly(&scene), play::through_seawall(&scene));
        for (call, (plain, seawall)) in zip(&scene.calls, zip(&plain, &seawall)) {
            if seeds.len() == 1 {
                println!("{:7.3} {:?} plainly {plain} | seawall {seawall}", call.at, call.values);
            }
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
            println!("worst for {rule}, seed {seed}: {}\n  {}", worst.text, Scene::random(*seed));
        }
    }
    assert!(broken.is_empty(), "{} scenes broke a rule: {broken:?}", broken.len());
}
