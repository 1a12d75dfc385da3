//! Compares the two clients, for each group of calls apart. A group is the calls that the same
//! faults can reach.

use std::collections::BTreeMap;

use crate::{
    play::CallResult,
    provider::WIRE,
    scene::{Call, FaultKind, Scene},
    stalls,
};

pub const RULES: [&str; 3] = ["served", "delay", "sends"];
const MAX_DELAY: f64 = 0.1;
/// After a scope was wholly down, its calls may be refused for this long.
const GRACE: f64 = 1.0;

pub struct Margin {
    pub rule: &'static str,
    /// The share of what the rule allows that seawall took. Above 1, the rule is broken.
    pub used: f64,
    pub text: String,
}

pub fn judge(scene: &Scene, plain: &[CallResult], seawall: &[CallResult]) -> Vec<Margin> {
    let is_limit = |fault: &usize| match &scene.faults[*fault].kind {
        FaultKind::Slow(slowness) => slowness.is_true_limit(),
        kind => matches!(kind, FaultKind::Limit { .. }),
    };
    let meets_limit = |call: &Call| {
        [plain, seawall].iter().any(|it| it[call.number].met.faults.iter().any(is_limit))
    };
    let limited = Vec::from_iter(scene.calls.iter().filter(|call| meets_limit(call)));
    let mut groups = BTreeMap::<_, Vec<&Call>>::new();
    for call in &scene.calls {
        let reaching = scene.faults.iter().map(|fault| match fault.kind {
            FaultKind::Limit { per, .. } => limited
                .iter()
                .any(|other| per.is_none_or(|part| other.value(part) == call.value(part))),
            _ => fault.reaches(call),
        });
        groups.entry(Vec::from_iter(reaching)).or_default().push(call);
    }

    let mut margins = Vec::new();
    for (reaching, calls) in groups {
        let mut note = |rule, used, text| {
            margins.push(Margin {
                rule,
                used,
                text: format!("{text}, where faults {reaching:?} reach"),
            });
        };
        let up =
            Vec::from_iter(calls.iter().filter(|call| !is_down(scene, call)).map(|it| it.number));
        let failed =
            |results: &[CallResult]| up.iter().filter(|&&n| !results[n].is_served).count() as f64;
        let (theirs, ours) = (failed(plain), failed(seawall));
        let allowed = up.len() as f64 / 100.0 + chance(theirs, ours);
        note(
            "served",
            (ours - theirs) / allowed.max(0.5),
            format!("{ours} of {} failed, and {theirs} plainly", up.len()),
        );

        let sends = |results: &[CallResult]| {
            calls.iter().map(|it| f64::from(results[it.number].met.sends)).sum::<f64>()
        };
        let (theirs, ours, first) = (sends(plain), sends(seawall), calls.len() as f64);
        let allowed = chance(theirs - first, (ours - first).max(0.0)) + stalls::allowance(scene);
        note(
            "sends",
            (ours - theirs) / allowed.max(0.5),
            format!("{ours} sends, and {theirs} plainly"),
        );

        if !(0..reaching.len()).any(|fault| reaching[fault] && is_limit(&fault)) {
            let unhurt = up
                .iter()
                .filter(|&&n| plain[n].met.faults.is_empty() && seawall[n].met.faults.is_empty());
            let mut delays = Vec::from_iter(unhurt.map(|&n| seawall[n].seconds - plain[n].seconds));
            delays.sort_by(f64::total_cmp);
            if let Some(&p95) = delays.get((delays.len() * 95).div_ceil(100).saturating_sub(1)) {
                note(
                    "delay",
                    p95 / MAX_DELAY,
                    format!("{p95:.3} s longer at p95 of {} calls", delays.len()),
                );
            }
        }
    }
    margins
}

/// Two standard deviations of the difference between two Poisson counts.
fn chance(a: f64, b: f64) -> f64 {
    2.0 * (a + b).sqrt()
}

fn is_down(scene: &Scene, call: &Call) -> bool {
    scene.faults.iter().filter(|fault| fault.reaches(call)).any(|fault| {
        matches!(&fault.kind, FaultKind::Down(spell) if (spell.start - WIRE.as_secs_f64()..spell.end + GRACE).contains(&call.at))
    })
}
