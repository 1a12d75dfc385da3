//! `seawall dlq`

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    num::NonZeroU32,
    str::FromStr,
};

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indexmap::IndexMap;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use strum::VariantArray;

use super::client::{Admin, AdminArgs, plain, table};
use crate::{
    admin::dlq::{Order, Page, Paging},
    durable::dead_letter::{Batch, Letter, Summary},
    policy::Class,
    store::{Cursor, DeathReason, Filter, JobId, Time},
    util::words::counted,
};

#[derive(clap::Args)]
pub struct DlqArgs {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    admin: AdminArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List dead letters, newest first
    List {
        /// How many to show, 1,000 at most
        #[arg(long, default_value_t = 50)]
        limit: usize,
        /// Go on from where an earlier page ended
        #[arg(long, value_name = "CURSOR")]
        after: Option<Cursor>,
        #[command(flatten)]
        filter: FilterArgs,
    },
    /// Show one, with its history and without its credentials
    Show {
        /// Its id, correlation id or idempotency key, or the provider's request id
        id: String,
    },
    /// Queue dead letters again
    Replay {
        /// Also send those that may already have happened
        #[arg(long)]
        include_unknown: bool,
        /// Letters a second
        #[arg(long, default_value = "10")]
        rate: NonZeroU32,
        /// Replace a header, such as a rotated credential: 'Name: value', or @FILE of such lines
        #[arg(long, short = 'H')]
        header: Vec<String>,
        #[command(flatten)]
        which: Which,
    },
    /// Delete dead letters for good
    Delete(Which),
}

#[derive(clap::Args)]
struct Which {
    /// As `seawall dlq list` prints them. Or give filters, or --all
    #[arg(conflicts_with_all = ["all", "FilterArgs"])]
    ids: Vec<JobId>,
    /// Every dead letter
    #[arg(long)]
    all: bool,
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
struct FilterArgs {
    /// Died at or after this: a time such as 2027-01-02T08:00:00Z, or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Time>,
    /// Died before this
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Time>,
    /// Of this upstream
    #[arg(long)]
    upstream: Option<String>,
    /// Of this route
    #[arg(long)]
    route: Option<String>,
    /// Whose last failure was of this class
    #[arg(long, value_parser = one_of(Class::VARIANTS))]
    class: Option<Class>,
    /// Whose last answer matched this rule
    #[arg(long)]
    rule: Option<String>,
    /// That died for this reason
    #[arg(long, value_parser = one_of(&REASONS))]
    reason: Option<DeathReason>,
}

pub fn run(DlqArgs { command, admin: args }: &DlqArgs) -> anyhow::Result<()> {
    let admin = args.connect()?;
    match command {
        Command::List { limit, after, filter } => {
            let filter = serde_urlencoded::to_string(Filter::from(filter))?;
            let paging =
                serde_urlencoded::to_string(Paging { limit: Some(*limit), after: *after })?;
            let page = admin.get(&format!("/api/dlq?{paging}&{filter}"))?;
            args.print(page, |page| describe_page(page, !filter.is_empty()))
        }
        Command::Show { id } => {
            let id = utf8_percent_encode(id, NON_ALPHANUMERIC);
            args.print(admin.get(&format!("/api/dlq/{id}"))?, describe_letter)
        }
        Command::Replay { include_unknown, rate, header, which } => {
            let (include_unknown, rate, headers) =
                (*include_unknown, Some(*rate), headers(header)?);
            let order = Order { include_unknown, rate, headers, ..which.order()? };
            carry_out(args, &admin, "replay", "Queued", order)
        }
        Command::Delete(which) => carry_out(args, &admin, "delete", "Deleted", which.order()?),
    }
}

/// Sends the order a batch at a time. If it is interrupted, the same command does the rest.
fn carry_out(
    args: &AdminArgs,
    admin: &Admin,
    verb: &str,
    done: &str,
    mut order: Order,
) -> anyhow::Result<()> {
    let mut sum = Batch::default();
    loop {
        let batch: Batch = admin.post(&format!("/api/dlq/{verb}"), &order)?;
        sum.total = sum.total.or(batch.total);
        sum.changed += batch.changed;
        sum.unknown += batch.unknown;
        sum.missed.extend(batch.missed);
        order.next = batch.next;
        if order.next.is_none() {
            break;
        }
        let seen = sum.changed + sum.unknown + sum.missed.len() as u64;
        let _ = writeln!(io::stderr(), "{seen} of {}", sum.total.unwrap_or(seen));
    }
    args.print(serde_json::to_value(&sum)?, |Batch { changed, unknown, .. }| {
        let done = if order.dry_run { &format!("Would {verb}") } else { done };
        let mut text = format!("{done} {}.\n", counted(changed, "dead letter"));
        if unknown > 0 {
            text += &format!(
                "Left {unknown} that may already have happened. Check with the provider, then add --include-unknown.\n"
            );
        }
        text
    })?;
    let missed = Vec::from_iter(sum.missed.iter().map(JobId::to_string));
    ensure!(missed.is_empty(), "not a dead letter, or damaged: {}", missed.join(" "));
    Ok(())
}

impl Which {
    fn order(&self) -> anyhow::Result<Order> {
        let (filter, dry_run) = (Filter::from(&self.filter), self.dry_run);
        if !self.ids.is_empty() {
            return Ok(Order { ids: Some(self.ids.clone()), dry_run, ..Order::default() });
        }
        ensure!(self.all || filter != Filter::default(), "give ids, a filter or --all");
        Ok(Order { filter: Some(filter), dry_run, ..Order::default() })
    }
}

impl From<&FilterArgs> for Filter {
    fn from(args: &FilterArgs) -> Self {
        let FilterArgs { since, until, class, reason, .. } = *args;
        let [upstream, route, rule] = [&args.upstream, &args.route, &args.rule].map(Clone::clone);
        Self { since, until, upstream, route, class, rule, reason }
    }
}

const REASONS: [DeathReason; 5] = [
    DeathReason::Refused,
    DeathReason::Exhausted,
    DeathReason::Expired,
    DeathReason::OutcomeUnknown,
    DeathReason::DidNotHappen,
];

/// Has the help, the errors and the completions list the choices.
fn one_of<T>(choices: &[T]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: Copy + Into<&'static str> + FromStr<Err = strum::ParseError> + Send + Sync + 'static,
{
    let names = choices.iter().copied().map(Into::<&'static str>::into);
    PossibleValuesParser::new(names).try_map(|name| name.parse::<T>())
}

fn time(text: &str) -> Result<Time, &'static str> {
    let by_age = || Some(Time::now().minus(humantime::parse_duration(text).ok()?));
    let time = text.parse::<jiff::Timestamp>().ok().map(Time::from).or_else(by_age);
    time.ok_or("expected a time such as 2027-01-02T08:00:00Z, or an age such as 2h")
}

fn headers(given: &[String]) -> anyhow::Result<BTreeMap<String, String>> {
    let mut headers = BTreeMap::new();
    for argument in given {
        let lines = match argument.strip_prefix('@') {
            Some(file) => {
                fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?
            }
            None => argument.clone(),
        };
        for line in lines.lines().filter(|line| !line.trim().is_empty()) {
            let (name, value) = line.split_once(':').context("a header is 'Name: value'")?;
            headers.insert(name.trim().to_owned(), value.trim().to_owned());
        }
    }
    Ok(headers)
}

const COLUMNS: [&str; 7] = ["ID", "DIED", "UPSTREAM", "ROUTE", "REASON", "CLASS", "RULE"];

fn row(Summary { id, upstream, route, died_at, death, .. }: Summary) -> [String; 7] {
    let cause = death.map(|it| [it.reason.to_string(), it.class.to_string(), or_dash(it.rule)]);
    let [reason, class, rule] = cause.unwrap_or_default();
    [id.to_string(), format!("{died_at:.0}"), upstream, route, reason, class, rule]
}

fn describe_page(Page { letters, total, next }: Page, is_filtered: bool) -> String {
    if letters.is_empty() {
        return if is_filtered { "No dead letter matches.\n" } else { "No dead letters.\n" }.into();
    }
    let of_total = total.map(|total| format!("{} of {total}. ", letters.len())).unwrap_or_default();
    let more = next.map(|next| format!("\n{of_total}For more, add --after {next}\n"));
    table(COLUMNS, letters.into_iter().map(row)) + &more.unwrap_or_default()
}

fn describe_letter(letter: Letter) -> String {
    format!("{}\n{}", table(COLUMNS, [row(letter.summary.clone())]), describe_call(letter))
}

pub(super) fn describe_call(letter: Letter) -> String {
    let Letter { summary, correlation_id, key, sent_to, history, request, response } = letter;
    let request_id = history.iter().rev().find_map(|round| round.request_id.clone());
    let facts = [
        ("Correlation id", Some(correlation_id)),
        ("Idempotency key", key),
        ("Provider's request id", request_id),
        ("Arrived", Some(format!("{:.0}", summary.queued_at))),
        ("Sent to", sent_to),
    ];
    let fact =
        |(name, value): (&str, Option<String>)| Some(format!("{name}: {}\n", plain(&value?)));
    let rounds = history.into_iter().map(|round| {
        let result = round.status.map(|status| status.to_string()).or(round.error);
        let result = or_dash(result) + if round.unknown { " (may have happened)" } else { "" };
        let (at, sends) = (format!("{:.0}", round.at), round.attempts.to_string());
        [at, sends, round.class.to_string(), or_dash(round.rule), result]
    });
    let host = request.host.unwrap_or_default();
    let first_line = format!("{} {host}{}", request.method, request.target);
    let mut parts = vec![
        facts.into_iter().filter_map(fact).collect(),
        table(["ROUND", "SENDS", "CLASS", "RULE", "RESULT"], rounds),
        message(">", first_line, &request.headers, request.body),
    ];
    parts.extend(
        request.form.map(|form| table(["FIELD", "VALUE"], form.into_iter().map(Into::into))),
    );
    parts.extend(response.map(|it| message("<", it.status.to_string(), &it.headers, it.body)));
    parts.join("\n")
}

fn message(
    mark: &str,
    first_line: String,
    headers: &IndexMap<String, String>,
    body: Option<String>,
) -> String {
    let headers = headers.iter().map(|(name, value)| format!("{name}: {value}"));
    let body = body.unwrap_or_else(|| "(not text, or not kept)".into());
    let lines = [first_line].into_iter().chain(headers).chain([String::new()]);
    let lines = lines.chain(body.lines().map(str::to_owned));
    lines.map(|line| format!("{mark} {}", plain(&line)).trim_end().to_owned() + "\n").collect()
}

pub(super) fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}
