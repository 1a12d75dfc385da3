//! What is counted in a scene, and the target for it.

use std::time::Duration;

use serde::Deserialize;

use super::{Scene, load::CallResult, provider::Served};

/// One playing of a scene, as the app and the provider saw it.
#[derive(Debug)]
pub(super) struct Observations {
    pub calls: Vec<CallResult>,
    pub served: Served,
    pub breaker_openings: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Figure {
    count: FigureKind,
    pub label: String,
    at_most: Option<f64>,
    at_least: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum FigureKind {
    Failed,
    UnmarkedFailed,
    FailedAfterFault,
    FailedAfterSpike,
    PercentServed,
    Sends,
    Faulted,
    /// Sends that a limit refused.
    Refused,
    Duplicates,
    Seconds,
    /// The time that half of the calls took at most.
    MedianSeconds,
    /// And 99 in 100.
    P99Seconds,
    /// The time that the provider's rate needs for what it accepted, over the time taken.
    PercentOfRate,
    BreakerOpenings,
}

impl Figure {
    pub(super) fn measure(&self, scene: &Scene, observed: &Observations) -> f64 {
        let Observations { calls, served, breaker_openings } = observed;
        let failed = || calls.iter().filter(|call| !call.succeeded);
        let recovered =
            |call: &&CallResult| scene.provider.fault.iter().all(|it| call.began >= it.until);
        let sends = calls.iter().map(|call| call.sends).sum::<usize>();
        let succeeded = calls.len() - failed().count();
        match self.count {
            FigureKind::Failed => failed().count() as f64,
            FigureKind::UnmarkedFailed => failed().filter(|call| !call.is_marked).count() as f64,
            FigureKind::FailedAfterFault => failed().filter(recovered).count() as f64,
            FigureKind::FailedAfterSpike => {
                let end = scene.app.spike.map_or(0.0, |spike| spike.until);
                failed().filter(|call| call.began.as_secs_f64() >= end).count() as f64
            }
            FigureKind::PercentServed => 100.0 * succeeded as f64 / calls.len() as f64,
            FigureKind::Sends => served.sends as f64,
            FigureKind::Faulted => served.faulted as f64,
            // A gateway's refusals never reach the provider, so the app's side counts them.
            FigureKind::Refused => sends.saturating_sub(succeeded) as f64,
            FigureKind::Duplicates => served.duplicates as f64,
            FigureKind::Seconds => {
                calls.iter().map(|c| c.ended).max().unwrap_or_default().as_secs_f64()
            }
            FigureKind::MedianSeconds => percentile(calls, 50),
            FigureKind::P99Seconds => percentile(calls, 99),
            FigureKind::PercentOfRate => {
                scene.provider.throttle.as_ref().map_or(f64::NAN, |throttle| {
                    let latency = scene.provider.latency.as_secs_f64();
                    let needed = throttle.limit.seconds_for(served.amount, latency);
                    100.0 * needed / served.last_accepted.as_secs_f64()
                })
            }
            FigureKind::BreakerOpenings => *breaker_openings as f64,
        }
    }

    /// False for what means nothing when the app calls the provider itself.
    pub(super) fn applies_without_seawall(&self) -> bool {
        !matches!(
            self.count,
            FigureKind::Seconds | FigureKind::PercentOfRate | FigureKind::BreakerOpenings
        )
    }

    pub fn is_met_by(&self, value: f64) -> bool {
        self.at_most.is_none_or(|most| value <= most)
            && self.at_least.is_none_or(|least| value >= least)
    }

    pub fn target(&self) -> String {
        match (self.at_most, self.at_least) {
            (Some(most), _) => format!("≤ {most}"),
            (None, Some(least)) => format!("≥ {least}"),
            (None, None) => String::new(),
        }
    }

    pub fn show(&self, value: f64) -> String {
        match self.count {
            FigureKind::Seconds | FigureKind::PercentServed | FigureKind::PercentOfRate => {
                format!("{value:.1}")
            }
            FigureKind::MedianSeconds | FigureKind::P99Seconds => format!("{value:.2}"),
            _ => format!("{value:.0}"),
        }
    }
}

fn percentile(calls: &[CallResult], percent: usize) -> f64 {
    let mut times = Vec::from_iter(calls.iter().map(|call| call.ended - call.began));
    times.sort();
    times.get(times.len() * percent / 100).map_or(f64::NAN, Duration::as_secs_f64)
}
