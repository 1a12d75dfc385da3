//! `seawall preset`

use anyhow::Context;

use crate::policy::{preset, suggest};

#[derive(clap::Args)]
pub struct Args {
    /// The preset to print, as a start for one of your own
    name: Option<String>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let Some(name) = &args.name else {
        return preset::names().try_for_each(|name| super::print(format!("{name}\n")));
    };
    let unknown = || format!("there is no preset {name:?}; {}", suggest(name, preset::names()));
    super::print(preset::find(name).with_context(unknown)?.yaml)
}
