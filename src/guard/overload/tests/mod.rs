//! The limit, against a grid of services and loads. It was tuned on seeds below 4,000.
//!
//! `SEAWALL_GRID=FIRST..LAST` picks the seeds, and `--nocapture` shows the figures.

mod grid;
mod simulator;

use grid::{Case, Comparison, Kind};
use simulator::{Call, Fate, Service, play};

const DEFAULT_SEEDS: &str = "4000..4015";

/// Plays a kind of case, and gives the share of calls that failed with no limit and with it.
/// `harmed` is the share of cases in which the limit may do worse than none.
fn check(kind: Kind, harmed: f64) -> [f64; 2] {
    let seeds = std::env::var("SEAWALL_GRID").unwrap_or(DEFAULT_SEEDS.into());
    let (first, last) = seeds.split_once("..").expect("SEAWALL_GRID is FIRST..LAST");
    let compare = |seed| {
        let case = Case::random(kind, seed);
        (case.compare(), case.text)
    };
    let results = Vec::from_iter((first.parse().unwrap()..last.parse().unwrap()).map(compare));
    let cases = results.len() as f64;
    let worse = Vec::from_iter(results.iter().filter(|(it, _)| it.is_worse(kind.has_queue())));
    let share = |it: &Comparison, which: usize| it.failed[which] / it.calls / cases;
    let failed = [0, 1].map(|which| results.iter().map(|(it, _)| share(it, which)).sum());
    println!("{kind:?}: worse in {} of {cases}; share of calls failed {failed:.3?}", worse.len());
    assert!(worse.len() as f64 <= (harmed * cases).ceil(), "{worse:#?}");
    assert!(results.iter().all(|(it, _)| it.patient_failed == 0.0), "a patient caller failed");
    failed
}

#[test]
fn a_service_with_no_queue_is_left_alone() {
    for kind in [Kind::Steady, Kind::Step, Kind::Ramp, Kind::LongPolls, Kind::Batching] {
        check(kind, 0.02);
    }
    check(Kind::RampInASpike, 0.1);
}

#[test]
fn a_service_in_which_every_call_hangs_is_soon_reached_when_it_is_well() {
    for kind in [Kind::Stall, Kind::MixShift] {
        check(kind, 0.08);
    }
}

#[test]
fn patient_callers_lose_nothing() {
    check(Kind::PatientBurst, 0.01);
    check(Kind::MixedPatience, 0.01);
}

#[test]
fn an_overloaded_service_serves_more() {
    use Kind::*;
    for kind in [Spike, Lasting, LostCapacity, TimeSliced, Replicas] {
        let [plain, limited] = check(kind, 0.04);
        assert!(limited < 0.9 * plain, "{kind:?}: {limited} against {plain}");
    }
}

/// The limit takes a few latencies to find new workers, and other clients take places in the
/// service's queue while it is on trial.
#[test]
fn a_service_that_grows_or_is_shared_serves_no_fewer_on_the_whole() {
    for (kind, harmed) in [(Kind::ScaleOut, 0.1), (Kind::SharedService, 0.25)] {
        let [plain, limited] = check(kind, harmed);
        assert!(limited <= plain, "{kind:?}: {limited} against {plain}");
    }
}

#[test]
fn long_polls_that_are_given_up_are_not_held_when_other_calls_cease() {
    let call = |at, work| Call { at, work, patience: 10.0, replica: Some(0) };
    let polls = (0..3000).map(|n| call(f64::from(n) / 30.0, if n % 100 == 0 { 5.0 } else { 60.0 }));
    let mut calls = Vec::from_iter(polls.chain((0..1000).map(|n| call(f64::from(n) / 50.0, 0.1))));
    calls.sort_by(|a, b| a.at.total_cmp(&b.at));
    let served = |replicas| {
        let fates = play(&calls, &Service::default(), replicas);
        Vec::from_iter(fates.iter().map(|fate| matches!(fate, Fate::Served(took) if *took < 5.01)))
    };
    assert_eq!(served(1), served(0));
}

#[test]
fn a_spike_costs_little_more_than_its_excess() {
    let loads = [(0.0, 400, 80.0), (5.0, 800, 160.0), (10.0, 960, 80.0)];
    let times =
        loads.map(|(from, calls, rate)| (0..calls).map(move |n| from + f64::from(n) / rate));
    let call = |at| Call { at, work: 0.1, patience: 1.0, replica: Some(0) };
    let calls = Vec::from_iter(times.into_iter().flatten().map(call));
    let service = Service { workers: Box::new(|_| 10.0), ..Service::default() };
    let failed = |fates: &[Fate]| fates.iter().filter(|it| !matches!(it, Fate::Served(_))).count();

    assert!(failed(&play(&calls, &service, 0)) > 1300);
    let fates = play(&calls, &service, 1);
    assert!(failed(&fates) <= 300 && failed(&fates[1200..]) <= 5);
}
