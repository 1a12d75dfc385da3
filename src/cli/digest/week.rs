//! The digest's figures: the last seven days beside the seven before.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::ensure;
use serde::Serialize;

use super::prometheus::{Prometheus, Sample};
use crate::policy::Class;

const TOP_ERRORS: usize = 5;
const TOP_ROUTES: usize = 3;
/// A route with fewer calls ranks after the others: one failure in two says little.
const ENOUGH_CALLS: u64 = 20;

#[derive(Serialize)]
pub(super) struct WeeklyDigest {
    #[serde(flatten)]
    pub calls: Weeks<Calls>,
    pub top_errors: Vec<WeeklyError>,
    pub top_routes: Vec<WeeklyRoute>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Weeks<T> {
    pub this_week: T,
    pub week_before: T,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Calls {
    pub calls: u64,
    pub failed: u64,
}

#[derive(Serialize)]
pub(super) struct WeeklyError {
    pub upstream: String,
    pub rule: String,
    pub class: String,
    /// Attempts.
    #[serde(flatten)]
    pub count: Weeks<u64>,
}

#[derive(Serialize)]
pub(super) struct WeeklyRoute {
    pub upstream: String,
    pub route: String,
    #[serde(flatten)]
    pub calls: Weeks<Calls>,
}

pub(super) async fn read(prometheus: &Prometheus, selector: &str) -> anyhow::Result<WeeklyDigest> {
    let selector = selector.trim().trim_start_matches('{').trim_end_matches('}');
    let both_weeks = async |series: String, by: &str| {
        let this_week = prometheus.query(&increase(&series, by, 0)).await?;
        let week_before = prometheus.query(&increase(&series, by, 1)).await?;
        anyhow::Ok(Weeks { this_week, week_before })
    };
    let calls = format!("seawall_requests_total{{{selector}}}");
    let calls = both_weeks(calls, "upstream, route, class").await?;
    // A digest of zeros would pass for a good week.
    ensure!(
        !calls.this_week.is_empty(),
        "Prometheus has no seawall_requests_total{{{selector}}} for the last week. Does it scrape seawall's admin port?"
    );
    let errors = format!("seawall_attempts_total{{class!=\"success\",{selector}}}");
    let errors = both_weeks(errors, "upstream, rule, class").await?;
    Ok(WeeklyDigest {
        calls: calls.grouped(|_| (), Calls::add).remove(&()).unwrap_or_default(),
        top_errors: top_errors(&errors),
        top_routes: top_routes(&calls),
    })
}

/// `increase` alone misses the count with which a series is first seen, and a rare error may have
/// no other. So a series that was not there when the week began adds its lowest value,
/// unless that may be from long before: the process is older, and Prometheus did not yet know it.
fn increase(series: &str, by: &str, weeks_ago: u8) -> String {
    let offset = |weeks| if weeks == 0 { String::new() } else { format!(" offset {weeks}w") };
    let (end, start) = (offset(weeks_ago), offset(weeks_ago + 1));
    let rise = format!("increase({series}[1w]{end})");
    let (started, seconds) =
        (r#"process_start_time_seconds{job=~".*seawall"}"#, 604_800 * u32::from(weeks_ago + 1));
    let old_and_unknown = format!(
        "min_over_time({started}[1w]{end}) < time() - {seconds} unless last_over_time({started}[1d]{start})"
    );
    let first = format!(
        "(min_over_time({series}[1w]{end}) unless last_over_time({series}[1d]{start}) unless on (job, instance) ({old_and_unknown}))"
    );
    format!("sum by ({by}) ({rise} + {first} or {rise} or {first})")
}

fn top_errors(errors: &Weeks<Vec<Sample>>) -> Vec<WeeklyError> {
    let kind = |sample: &Sample| ["upstream", "rule", "class"].map(|name| sample.label(name));
    let kinds = errors.grouped(kind, |count: &mut u64, sample| *count += sample.count());
    let mut top = Vec::from_iter(kinds.into_iter().filter(|(_, count)| count.this_week > 0));
    top.sort_by_key(|(_, count)| Reverse(count.this_week));
    let error = |([upstream, rule, class], count): ([String; 3], _)| WeeklyError {
        upstream,
        rule,
        class,
        count,
    };
    top.into_iter().take(TOP_ERRORS).map(error).collect()
}

fn top_routes(calls: &Weeks<Vec<Sample>>) -> Vec<WeeklyRoute> {
    let routes = calls.grouped(|it| (it.label("upstream"), it.label("route")), Calls::add);
    let mut top = Vec::from_iter(routes.into_iter().filter(|(_, it)| it.this_week.failed > 0));
    top.sort_by(|(_, Weeks { this_week: a, .. }), (_, Weeks { this_week: b, .. })| {
        let by_weight = (b.calls >= ENOUGH_CALLS).cmp(&(a.calls >= ENOUGH_CALLS));
        by_weight.then(b.failed_share().total_cmp(&a.failed_share()))
    });
    let route = |((upstream, route), calls)| WeeklyRoute { upstream, route, calls };
    top.into_iter().take(TOP_ROUTES).map(route).collect()
}

impl Weeks<Vec<Sample>> {
    fn grouped<K: Ord, T: Default>(
        &self,
        key: impl Fn(&Sample) -> K,
        add: impl Fn(&mut T, &Sample),
    ) -> BTreeMap<K, Weeks<T>> {
        let mut groups = BTreeMap::<K, Weeks<T>>::new();
        for sample in &self.this_week {
            add(&mut groups.entry(key(sample)).or_default().this_week, sample);
        }
        for sample in &self.week_before {
            add(&mut groups.entry(key(sample)).or_default().week_before, sample);
        }
        groups
    }
}

impl Calls {
    fn add(&mut self, sample: &Sample) {
        self.calls = self.calls.saturating_add(sample.count());
        if sample.label("class").parse().is_ok_and(Class::is_failure) {
            self.failed = self.failed.saturating_add(sample.count());
        }
    }

    pub fn failed_share(self) -> f64 {
        self.failed as f64 / self.calls.max(1) as f64
    }
}
