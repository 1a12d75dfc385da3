//! Plays the incidents and the limits through seawall, and fails if a figure misses its target.
//!
//! `docs/incidents.md` has the method and the figures.

mod nginx;

use std::process::ExitCode;

use clap::Parser;
use comfy_table::{Table, presets};
use futures_util::future::try_join_all;
use seawall::demo::{self, Measured, Scene, Stage};

#[derive(Parser)]
struct Args {
    /// Play only the scenes whose name contains one of these
    names: Vec<String>,
    /// Picks the sends that fail in the flaky scenes
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many scenes to play side by side
    #[arg(long, default_value = "4")]
    at_once: std::num::NonZeroUsize,
    /// Give seawall this Redis, and leave keys in it. Needs SEAWALL_STORE_KEY
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

type Row = [String; 6];
const MISSED: &str = "MISSED";

fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    let mut scenes = demo::scenes()?;
    scenes.extend(Scene::parse_all(include_str!("limits.yaml"))?);
    scenes.retain(|scene| {
        let is_named = |name: &String| scene.name.to_lowercase().contains(&name.to_lowercase());
        args.names.is_empty() || args.names.iter().any(is_named)
    });
    anyhow::ensure!(!scenes.is_empty(), "no scene has such a name");
    rlimit::increase_nofile_limit(u64::MAX)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut rows = Vec::new();
    for batch in scenes.chunks(args.at_once.get()) {
        rows.extend(runtime.block_on(play_side_by_side(batch, &args))?);
    }
    let missed = rows.iter().filter(|[.., verdict]| verdict == MISSED).count();
    let mut table = Table::new();
    table.load_preset(presets::ASCII_MARKDOWN);
    table.set_header(["Scene", "Figure", "No proxy", "seawall", "Target", ""]).add_rows(rows);
    println!("{table}\n\nTargets missed: {missed}");
    Ok(if missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn play_side_by_side(scenes: &[Scene], args: &Args) -> anyhow::Result<Vec<Row>> {
    let (mut stages, mut gateways) = (Vec::new(), Vec::new());
    for scene in scenes {
        let front = async |provider| {
            let Some((rate, directives)) = scene.gateway() else { return Ok(provider) };
            let nginx = nginx::Nginx::start(provider, rate, directives).await?;
            let address = nginx.address;
            gateways.push(nginx);
            Ok(address)
        };
        stages.push(Stage::set(scene, args.seed, args.redis.as_deref(), front).await?);
    }
    Ok(try_join_all(stages.iter().zip(0..).map(play)).await?.concat())
}

async fn play((stage, position): (&Stage<'_>, u32)) -> anyhow::Result<Vec<Row>> {
    let row = |Measured { figure, without, with }| {
        [
            String::new(),
            figure.label.clone(),
            without.map(|value| figure.show(value)).unwrap_or_default(),
            figure.show(with),
            figure.target(),
            if figure.is_met_by(with) { String::new() } else { MISSED.into() },
        ]
    };
    let mut rows: Vec<Row> = stage.play(position).await?.into_iter().map(row).collect();
    if let Some([name, ..]) = rows.first_mut() {
        name.clone_from(&stage.scene.name);
    }
    eprintln!("played: {}", stage.scene.name);
    Ok(rows)
}
