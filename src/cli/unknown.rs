//! `seawall unknown`

use anyhow::{bail, ensure};
use serde_json::json;

use super::{
    client::{Admin, AdminArgs, plain, table},
    dlq::{describe_call, or_dash},
};
use crate::{
    admin::unknown::{Resolve, Resolved, Ruling, UnknownQuery},
    durable::{
        dead_letter::{Letter, MAX_BATCH},
        unknown::{Entry, Page, Place},
    },
    store::Cursor,
    util::words::counted,
};

#[derive(clap::Args)]
pub struct UnknownArgs {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    admin: AdminArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List them, newest first
    List {
        /// Of this upstream
        #[arg(long)]
        upstream: Option<String>,
        /// How many to show, 1,000 at most
        #[arg(long, default_value_t = 50)]
        limit: usize,
        /// Go on from where an earlier page ended
        #[arg(long, value_name = "CURSOR")]
        after: Option<Cursor>,
    },
    /// Show what was sent, so that you can look for it at the provider
    Show {
        /// Its id, correlation id or idempotency key, or the provider's request id
        id: String,
    },
    /// Record what you found, and take it off the list
    Resolve {
        /// For each, any id that `show` takes
        #[arg(required_unless_present = "all")]
        ids: Vec<String>,
        /// Every one on the list
        #[arg(long, conflicts_with = "ids")]
        all: bool,
        /// Only those of this upstream
        #[arg(long)]
        upstream: Option<String>,
        #[command(flatten)]
        verdict: VerdictArgs,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct VerdictArgs {
    /// The provider acted. Repeats stay refused, and a dead letter counts as delivered
    #[arg(long)]
    happened: bool,
    /// It did not. The next repeat is sent, and a dead letter can be replayed
    #[arg(long)]
    did_not_happen: bool,
    /// You will not check. Repeats stay refused, and a dead letter is deleted
    #[arg(long)]
    dismiss: bool,
}

pub fn run(UnknownArgs { command, admin: args }: &UnknownArgs) -> anyhow::Result<()> {
    let admin = args.connect()?;
    match command {
        Command::List { upstream, limit, after } => {
            let (upstream, limit, after) = (upstream.clone(), Some(*limit), *after);
            let query = UnknownQuery { id: None, upstream, limit, after };
            args.print(json!(list(&admin, &query)?), describe_page)
        }
        Command::Show { id } => {
            let entry = only_one(&admin, id, None)?;
            args.print(admin.get(&format!("/api/unknown/{}", entry.id))?, |letter: Letter| {
                let next = format!(
                    "\nLook for it at the provider, then run one of these:\n  \
                     seawall unknown resolve {0} --happened\n  \
                     seawall unknown resolve {0} --did-not-happen\n",
                    entry.id
                );
                format!("{}\n{}{next}", entries([entry]), describe_call(letter))
            })
        }
        Command::Resolve { ids, all, upstream, verdict } => {
            let chosen = match all {
                true => every_one(&admin, upstream.as_deref())?,
                false => Result::from_iter(
                    ids.iter().map(|id| surely_one(&admin, id, upstream.as_deref())),
                )?,
            };
            resolve(args, &admin, &chosen, verdict.ruling())
        }
    }
}

impl VerdictArgs {
    fn ruling(&self) -> Ruling {
        match self {
            Self { happened: true, .. } => Ruling::Happened,
            Self { did_not_happen: true, .. } => Ruling::DidNotHappen,
            _ => Ruling::Dismissed,
        }
    }
}

fn list(admin: &Admin, query: &UnknownQuery) -> anyhow::Result<Page> {
    admin.get(&format!("/api/unknown?{}", serde_urlencoded::to_string(query)?))
}

pub(super) fn known_as(
    admin: &Admin,
    id: &str,
    upstream: Option<&str>,
) -> anyhow::Result<Vec<Entry>> {
    let (id, upstream) = (Some(id.to_owned()), upstream.map(str::to_owned));
    Ok(list(admin, &UnknownQuery { id, upstream, ..UnknownQuery::default() })?.outcomes)
}

fn only_one(admin: &Admin, id: &str, upstream: Option<&str>) -> anyhow::Result<Entry> {
    match <[Entry; 1]>::try_from(known_as(admin, id, upstream)?) {
        Ok([entry]) => Ok(entry),
        Err(none) if none.is_empty() => bail!(
            "no unknown outcome is listed under `{}`; that does not show that the call succeeded. \
             Without Redis, each replica has a list of its own",
            plain(id)
        ),
        Err(several) => bail!("`{}` names several; give an ID:\n{}", plain(id), entries(several)),
    }
}

fn surely_one(admin: &Admin, id: &str, upstream: Option<&str>) -> anyhow::Result<Entry> {
    let entry = only_one(admin, id, upstream)?;
    ensure!(
        entry.is_surely(id),
        "`{}` is only the end of this one's key; if it is the one, give its ID:\n{}",
        plain(id),
        entries([entry])
    );
    Ok(entry)
}

fn every_one(admin: &Admin, upstream: Option<&str>) -> anyhow::Result<Vec<Entry>> {
    let (upstream, limit) = (upstream.map(str::to_owned), Some(MAX_BATCH));
    let (mut query, mut all) =
        (UnknownQuery { upstream, limit, id: None, after: None }, Vec::new());
    loop {
        let page = list(admin, &query)?;
        all.extend(page.outcomes);
        query.after = page.next;
        if query.after.is_none() {
            return Ok(all);
        }
    }
}

fn resolve(
    args: &AdminArgs,
    admin: &Admin,
    chosen: &[Entry],
    verdict: Ruling,
) -> anyhow::Result<()> {
    let mut sum = Resolved::default();
    for batch in chosen.chunks(MAX_BATCH) {
        let ids = batch.iter().map(|entry| entry.id).collect();
        let done: Resolved = admin.post("/api/unknown/resolve", &Resolve { ids, verdict })?;
        sum.resolved += done.resolved;
        sum.missed.extend(done.missed);
    }
    let has_letter = chosen.iter().any(|entry| entry.kept_in == Place::DeadLetter);
    args.print(json!(sum), |Resolved { resolved, .. }| {
        let effect = match verdict {
            Ruling::Happened => "Recorded as having happened",
            Ruling::DidNotHappen => "Recorded as not having happened, so a repeat will be sent",
            Ruling::Dismissed => "Dismissed",
        };
        let replay = match has_letter && verdict == Ruling::DidNotHappen {
            true => "To send the dead letters: seawall dlq replay --reason did_not_happen\n",
            false => "",
        };
        format!("{effect}: {}.\n{replay}", counted(resolved, "write"))
    })?;
    let missed = Vec::from_iter(sum.missed.iter().map(ToString::to_string));
    ensure!(missed.is_empty(), "no longer on the list: {}", missed.join(" "));
    Ok(())
}

pub(super) fn entries(entries: impl IntoIterator<Item = Entry>) -> String {
    let row = |Entry { id, upstream, route, at, correlation_id, key, cause, .. }| {
        let [cause, correlation_id, key] = [cause, correlation_id, key].map(or_dash);
        [id.to_string(), format!("{at:.0}"), upstream, route, cause, correlation_id, key]
    };
    let columns = ["ID", "AT", "UPSTREAM", "ROUTE", "CAUSE", "CORRELATION ID", "KEY"];
    table(columns, entries.into_iter().map(row))
}

fn describe_page(Page { outcomes, total, next }: Page) -> String {
    if outcomes.is_empty() {
        return "No unknown outcomes.\n".into();
    }
    let shown = outcomes.len();
    let more = next.map(|next| format!("\n{shown} of {total}. For more, add --after {next}\n"));
    entries(outcomes) + &more.unwrap_or_default()
}
