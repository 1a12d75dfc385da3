//! `seawall demo`

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, timeout};

use crate::demo::{self, Measured, Scene, Stage};

const SEED: u64 = 0;
const REDRAW_EVERY: Duration = Duration::from_millis(250);
/// Back to the start of the line, and erase it.
const CLEAR_LINE: &str = "\r\x1b[K";

pub(super) fn run() -> anyhow::Result<()> {
    let scenes = demo::scenes()?;
    // Every open call holds up to four descriptors, since all three parties live in this process.
    rlimit::increase_nofile_limit(u64::MAX)?;
    super::print(format!(
        "Playing {} incidents at once against a fake provider on this machine, each with and\n\
         without seawall. Unless a scene says more, seawall is told at most which provider it is.\n\
         This takes about 40 s.\n\n\
         {}",
        scenes.len(),
        row("", "without", "with seawall"),
    ))?;
    super::client::runtime()?.block_on(play_all(&scenes))?;
    super::print("\nTo put it in front of your own calls: seawall run\n")
}

async fn play_all(scenes: &[Scene]) -> anyhow::Result<()> {
    let mut stages = Vec::new();
    for scene in scenes {
        stages.push(Stage::set(scene, SEED, None, async |provider| Ok(provider)).await?);
    }
    let started = Instant::now();
    let mut playing: FuturesUnordered<_> = stages.iter().zip(0..).map(play).collect();
    while !playing.is_empty() {
        let (seconds, left) = (started.elapsed().as_secs(), playing.len());
        show_progress(&format!("{seconds} s, {left} of {} still playing", scenes.len()));
        if let Ok(Some(report)) = timeout(REDRAW_EVERY, playing.next()).await {
            show_progress("");
            super::print(report?)?;
        }
    }
    Ok(())
}

async fn play((stage, position): (&Stage<'_>, u32)) -> anyhow::Result<String> {
    let mut report = format!("\n{}. {}\n", stage.scene.name, stage.scene.story);
    for Measured { figure, without, with } in stage.play(position).await? {
        let without = without.map_or("-".into(), |value| figure.show(value));
        report += &row(&figure.label, &without, &figure.show(with));
    }
    Ok(report)
}

fn row(label: &str, without: &str, with: &str) -> String {
    format!("    {label:32}{without:>9}{with:>15}\n")
}

fn show_progress(text: &str) {
    if io::stderr().is_terminal() {
        // Progress that cannot be shown is no reason to stop.
        let _ = write!(io::stderr(), "{CLEAR_LINE}{text}");
    }
}
