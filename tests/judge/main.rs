//! Never worse than no proxy: seeded scenes, each played through the real proxy on paused time and
//! by a plain client. `docs/promises.md` states the rules that they are judged by.
//!
//! `SEAWALL_SCENES=FIRST..LAST` picks the seeds. The worst margins are printed.

// So that clippy takes the helpers for test code too.
#![cfg(test)]

mod overloads;
mod play;
mod provider;
mod rules;
mod scene;
mod stalls;

use scene::Scene;

const DEFAULT_SEEDS: &str = "0..60";

fn seeds(default: &str) -> std::ops::Range<u64> {
    let seeds = std::env::var("SEAWALL_SCENES").unwrap_or(default.into());
    let (first, last) = seeds.split_once("..").expect("SEAWALL_SCENES is FIRST..LAST");
    first.parse().unwrap()..last.parse().unwrap()
}

#[test]
fn seawall_is_never_worse_than_a_plain_client() {
    let (mut margins, mut broken) = (Vec::new(), Vec::new());
    for seed in seeds(DEFAULT_SEEDS) {
        let scene = Scene::random(seed);
        let found = rules::judge(&scene, &play::plainly(&scene), &play::through_seawall(&scene));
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
