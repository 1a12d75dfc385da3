//! Prometheus metrics. Label values come from the policy or a closed set, never from a request,
//! but for those in [`super::tokens`].

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, TextEncoder,
    core::Collector,
    proto::{self, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};
use strum::{EnumCount, VariantArray};

use super::quantiles::FineHistogram;
use crate::policy::Class;

/// From 50 ms to 5 minutes, each is at most 5/3 of the last, which bounds the error of a quantile.
const DURATION_BUCKETS: [f64; 28] = [
    0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75, 1.0, 1.5, 2.5, 3.5, 5.0,
    7.5, 10.0, 15.0, 20.0, 30.0, 45.0, 60.0, 90.0, 120.0, 180.0, 300.0, 600.0,
];
/// Why a call that the kill switch refused was shielded.
pub const SWITCHED_OFF: &str = "switched_off";
const SHIELD_REASONS: [&str; 6] =
    [SWITCHED_OFF, "circuit_open", "rate_limited", "overloaded", "memory", "replay"];

const ROUTE: &str = "route";
const CLASS: &str = "class";
const RULE: &str = "rule";
const REASON: &str = "reason";
const SOURCE: &str = "source";

/// Each upstream has its own families. The library hashes label values with no separator, so in
/// shared ones the upstream `ab` with route `c` would count together with `a` and `bc`.
pub struct UpstreamMetrics {
    requests: IntCounterVec,
    attempts: IntCounterVec,
    duration: HistogramVec,
    first_token: HistogramVec,
    shielded: IntCounterVec,
    stops: IntCounterVec,
    fallbacks: IntCounterVec,
    cancelled: IntCounter,
    hedges: IntCounter,
    hedges_won: IntCounter,
    breaker_opened: IntCounter,
    queue_dead: IntCounter,
    queue_refused: AtomicU64,
    fine_durations: Arc<FineHistogram>,
    fine_first_tokens: FineHistogram,
    routes: Mutex<BTreeMap<String, RouteMetrics>>,
    other_attempts: AtomicU64,
}

/// The series that a healthy call touches, looked up once.
#[derive(Clone)]
pub struct RouteMetrics {
    calls: [IntCounter; Class::COUNT],
    plain_successes: IntCounter,
    duration: Histogram,
    fine_durations: Arc<FineHistogram>,
}

/// One upstream's counters that are above zero.
pub type CounterSnapshot = HashMap<Counter, u64>;

/// A key of a [`CounterSnapshot`]. All but `Errors` are summed over the upstream's routes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Counter {
    Calls(Class),
    SuccessfulAttempts,
    Errors(ErrorKind),
    Shielded(String),
    Fallbacks(String),
    Stops(String),
    Cancelled,
    Hedges,
    HedgesWon,
    /// Queued calls that became dead letters.
    QueueDead,
    /// Those of them whose class is no failure, such as `permanent`.
    QueueRefused,
    /// Calls whose duration fell in this bucket of a [`FineHistogram`].
    DurationBucket(usize),
    /// The same for the times that streams took to their first content.
    FirstTokenBucket(usize),
}

/// What an attempt that did not succeed is counted under.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ErrorKind {
    pub route: String,
    pub class: Class,
    pub rule: String,
}

impl UpstreamMetrics {
    #[expect(clippy::expect_used, reason = "only the names can be invalid, and they are constants")]
    pub fn new(upstream: &str) -> Self {
        let metrics = Self::build(upstream).expect("metric names are valid");
        // A series that first appears at 1 shows no increase.
        metrics.route("default");
        for reason in SHIELD_REASONS {
            metrics.shielded.with_label_values(&[reason]);
        }
        metrics
    }

    fn build(upstream: &str) -> prometheus::Result<Self> {
        let opts = |name, help| {
            Opts::new(name, help).namespace("seawall").const_label("upstream", upstream)
        };
        let counters = |name, help, labels: &[&str]| IntCounterVec::new(opts(name, help), labels);
        let times = |name, help| {
            let opts = HistogramOpts::from(opts(name, help)).buckets(DURATION_BUCKETS.into());
            HistogramVec::new(opts, &[ROUTE])
        };
        Ok(Self {
            requests: counters("requests_total", "Calls, by how they ended.", &[ROUTE, CLASS])?,
            attempts: counters("attempts_total", "Sends to the provider.", &[ROUTE, CLASS, RULE])?,
            duration: times(
                "request_duration_seconds",
                "Time from a call's arrival to its final head.",
            )?,
            first_token: times(
                "first_token_seconds",
                "Time from a send to its stream's first content.",
            )?,
            shielded: counters(
                "shielded_total",
                "Calls that never reached the provider.",
                &[REASON],
            )?,
            stops: counters(
                "retries_stopped_total",
                "Failures that may pass and were not retried further.",
                &[REASON],
            )?,
            fallbacks: counters(
                "fallbacks_total",
                "Failures that a fallback answered.",
                &[SOURCE],
            )?,
            cancelled: IntCounter::with_opts(opts(
                "cancelled_total",
                "Callers that left before their answer.",
            ))?,
            hedges: IntCounter::with_opts(opts("hedges_total", "Second sends of slow calls."))?,
            hedges_won: IntCounter::with_opts(opts(
                "hedges_won_total",
                "Hedges that delivered first.",
            ))?,
            breaker_opened: IntCounter::with_opts(opts(
                "breaker_opened_total",
                "Times that a breaker opened.",
            ))?,
            queue_dead: IntCounter::with_opts(opts(
                "queue_dead_total",
                "Queued calls that became dead letters.",
            ))?,
            queue_refused: 0.into(),
            fine_durations: Arc::default(),
            fine_first_tokens: FineHistogram::default(),
            routes: Mutex::default(),
            other_attempts: 0.into(),
        })
    }

    pub fn route(&self, route: &str) -> RouteMetrics {
        let calls =
            |index: usize| self.requests.with_label_values(&[route, Class::VARIANTS[index].into()]);
        let make = || RouteMetrics {
            calls: std::array::from_fn(calls),
            plain_successes: self.attempts.with_label_values(&[
                route,
                Class::Success.into(),
                "none",
            ]),
            duration: self.duration.with_label_values(&[route]),
            fine_durations: Arc::clone(&self.fine_durations),
        };
        self.routes.lock().entry(route.into()).or_insert_with(make).clone()
    }

    /// Rises with every call and attempt, and is far cheaper to read than [`Self::snapshot`].
    pub fn activity(&self) -> u64 {
        let routes = self.routes.lock();
        let counters = routes.values().flat_map(|it| it.calls.iter().chain([&it.plain_successes]));
        counters.chain([&self.cancelled, &self.hedges]).map(IntCounter::get).sum::<u64>()
            + self.other_attempts.load(Relaxed)
            + self.shielded.with_label_values(&[SWITCHED_OFF]).get()
    }

    pub fn count_attempt(&self, route: &str, class: Class, kind: &str) {
        self.attempts.with_label_values(&[route, class.into(), kind]).inc();
        self.other_attempts.fetch_add(1, Relaxed);
    }

    pub fn time_first_token(&self, route: &str, took: Duration) {
        self.first_token.with_label_values(&[route]).observe(took.as_secs_f64());
        self.fine_first_tokens.observe(took);
    }

    /// A queued call is counted once it is delivered or dead, and not when it is accepted.
    pub fn count_queued(&self, route: &str, class: Class) {
        if class != Class::Success {
            self.queue_dead.inc();
            self.queue_refused.fetch_add((!class.is_failure()).into(), Relaxed);
        }
        self.route(route).count_call(class);
    }

    pub fn count_shielded(&self, reason: &'static str) {
        self.shielded.with_label_values(&[reason]).inc();
    }

    pub fn count_stop(&self, reason: &'static str) {
        self.stops.with_label_values(&[reason]).inc();
    }

    pub fn count_fallback(&self, source: &'static str) {
        self.fallbacks.with_label_values(&[source]).inc();
    }

    pub fn count_cancelled(&self) {
        self.cancelled.inc();
    }

    pub fn count_hedge(&self) {
        self.hedges.inc();
    }

    pub fn count_hedge_won(&self) {
        self.hedges_won.inc();
    }

    pub fn count_breaker_opened(&self) {
        self.breaker_opened.inc();
    }

    pub fn breaker_openings(&self) -> u64 {
        self.breaker_opened.get()
    }

    pub fn snapshot(&self) -> CounterSnapshot {
        let mut snapshot = CounterSnapshot::new();
        let mut add = |counter, count: u64| {
            if count > 0 {
                *snapshot.entry(counter).or_default() += count;
            }
        };
        // Copied, so that a worker that needs a new route's series does not wait for this.
        let routes = Vec::from_iter(self.routes.lock().values().cloned());
        for route in routes {
            for (&class, calls) in Class::VARIANTS.iter().zip(&route.calls) {
                add(Counter::Calls(class), calls.get());
            }
        }
        self.fine_durations.counts().for_each(|(it, n)| add(Counter::DurationBucket(it), n));
        self.fine_first_tokens.counts().for_each(|(it, n)| add(Counter::FirstTokenBucket(it), n));
        add(Counter::QueueDead, self.queue_dead.get());
        add(Counter::QueueRefused, self.queue_refused.load(Relaxed));
        for ([route, class, rule], count) in series(&self.attempts, [ROUTE, CLASS, RULE]) {
            match class.parse() {
                Ok(Class::Success) => add(Counter::SuccessfulAttempts, count),
                Ok(class) => add(Counter::Errors(ErrorKind { route, class, rule }), count),
                Err(_) => {}
            }
        }
        series(&self.shielded, [REASON]).for_each(|([it], n)| add(Counter::Shielded(it), n));
        series(&self.stops, [REASON]).for_each(|([it], n)| add(Counter::Stops(it), n));
        series(&self.fallbacks, [SOURCE]).for_each(|([it], n)| add(Counter::Fallbacks(it), n));
        add(Counter::Cancelled, self.cancelled.get());
        add(Counter::Hedges, self.hedges.get());
        add(Counter::HedgesWon, self.hedges_won.get());
        snapshot
    }

    pub fn collect(&self) -> impl Iterator<Item = MetricFamily> {
        let collectors: [&dyn Collector; _] = [
            &self.requests,
            &self.attempts,
            &self.duration,
            &self.first_token,
            &self.shielded,
            &self.stops,
            &self.fallbacks,
            &self.cancelled,
            &self.hedges,
            &self.hedges_won,
            &self.breaker_opened,
            &self.queue_dead,
        ];
        collectors.into_iter().flat_map(Collector::collect)
    }
}

/// Each series of a family: its values for `labels`, and its count.
fn series<const N: usize>(
    family: &IntCounterVec,
    labels: [&str; N],
) -> impl Iterator<Item = ([String; N], u64)> {
    family.collect().into_iter().flat_map(|mut family| family.take_metric()).map(move |metric| {
        let value = |name| {
            let pair = metric.get_label().iter().find(|pair| pair.name() == name);
            pair.map_or("", LabelPair::value).to_owned()
        };
        (labels.map(value), metric.get_counter().get_value() as u64)
    })
}

impl RouteMetrics {
    pub fn count_call(&self, class: Class) {
        self.calls[class as usize].inc();
    }

    pub fn count_plain_success(&self) {
        self.plain_successes.inc();
    }

    pub fn plain_successes(&self) -> u64 {
        self.plain_successes.get()
    }

    pub fn time_call(&self, took: Duration) {
        self.duration.observe(took.as_secs_f64());
        self.fine_durations.observe(took);
    }
}

/// One answer to Prometheus. Gauges are read from the live state when it asks, so none can go stale.
#[derive(Default)]
pub struct Scrape {
    families: BTreeMap<String, MetricFamily>,
}

impl Scrape {
    pub fn add(&mut self, mut family: MetricFamily) {
        match self.families.get_mut(family.name()) {
            Some(known) => known.mut_metric().extend(family.take_metric()),
            None if family.get_metric().is_empty() => {}
            None => _ = self.families.insert(family.name().to_owned(), family),
        }
    }

    pub fn gauge(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        let (mut gauge, mut metric) = (Gauge::default(), Metric::default());
        gauge.set_value(value);
        metric.set_gauge(gauge);
        self.add_one(name, help, MetricType::GAUGE, labels, metric);
    }

    pub fn counter(&mut self, name: &str, help: &str, labels: &[(&str, &str)], count: u64) {
        let (mut counter, mut metric) = (proto::Counter::default(), Metric::default());
        counter.set_value(count as f64);
        metric.set_counter(counter);
        self.add_one(name, help, MetricType::COUNTER, labels, metric);
    }

    fn add_one(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        labels: &[(&str, &str)],
        mut metric: Metric,
    ) {
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).to_owned());
            pair.set_value((*value).to_owned());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        let mut family = MetricFamily::default();
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.set_metric(vec![metric]);
        self.add(family);
    }

    pub fn into_text(self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&Vec::from_iter(self.families.into_values()))
    }
}
