//! Stored schedules in which lost writes are looked for, and many of them have the same text.

use std::time::Duration;

use fastrand::Rng;

use super::{
    super::{
        promises::ensure,
        provider::{Arrival, Faults},
    },
    Played,
    script::Script,
};

pub const PATHS: &str = "settled_call settled_repeat settled_job settled_after_restart \
                         settled_by_marker settled_beside_twin";

const LOOKUP: &str = r#"lookup:
      list: /list
      match: { json.text: "{json.text}" }
      id: json.id
      created: json.at
      marker: { in: json.tag, found_in: json.tag }"#;

impl Script {
    /// These replicas share no events, so several can match only by a marker.
    pub fn with_lookup(mut self, rng: &mut Rng) -> Self {
        let marks = rng.u8(..3) == 0;
        if !marks {
            self.keep_one_replica();
        }
        self.add_settings(&format!(
            "settle: {{ within: 12s, wait: 3s, marker: {marks} }}\n    {LOOKUP}"
        ));
        if rng.u8(..4) > 0 {
            self.faults = Faults::Ambiguous;
        }
        // Twins meet only if they are sent together, and under one credential.
        let (texts, haste) = rng.choice([(2, 40), (2, 40), (2, 1), (6, 1)]).unwrap();
        self.calls.iter_mut().for_each(|(after, ..)| *after /= haste);
        self.calls.iter_mut().for_each(|(.., plan)| plan.text = Some(plan.number % texts));
        self
    }
}

/// Each record that stood in for a reply: the call that got it, the send that made it, and whether
/// the call was queued.
fn settled<'a>(played: &Played, arrivals: &'a [Arrival]) -> Vec<(usize, &'a Arrival, bool)> {
    let maker = |body: &[u8]| {
        let record: serde_json::Value = serde_json::from_slice(body).unwrap();
        &arrivals[record["id"].as_u64().unwrap() as usize]
    };
    let calls =
        played.calls.iter().filter(|(_, seen, _)| seen.header("seawall-source") == "settled");
    let calls = calls.filter_map(|(plan, seen, _)| {
        Some((plan.number, maker(seen.body.as_ref()?.as_bytes()), false))
    });
    let jobs = played.jobs.iter().filter_map(|job| {
        let answer =
            job.progress.answer.as_ref().filter(|it| it.headers.contains_key("seawall-source"))?;
        Some((played.plan_of(job).number, maker(&answer.body), true))
    });
    calls.chain(jobs).collect()
}

/// A write was given the record of an earlier process's twin, made in the two seconds before it was
/// sent. docs/unknown.md says that this cannot be known.
pub fn is_excused(played: &Played, arrivals: &[Arrival]) -> bool {
    let follows = |send: &Arrival, twin: &Arrival| {
        send.life != twin.life && (twin.at..twin.at + Duration::from_secs(2)).contains(&send.at)
    };
    settled(played, arrivals).into_iter().any(|(call, maker, _)| {
        maker.call != call && arrivals.iter().any(|send| send.call == call && follows(send, maker))
    })
}

pub fn own_records(played: &Played, arrivals: &[Arrival]) -> Result<(), String> {
    for (call, maker, _) in settled(played, arrivals) {
        ensure!(maker.call == call, "write {call} was given the record of write {}", maker.call);
    }
    Ok(())
}

pub fn paths(played: &Played) -> Vec<String> {
    let arrivals = played.provider.arrivals();
    let is_repeat = |seen: &super::Seen| {
        (seen.header("seawall-source"), seen.header("seawall-attempts")) == ("settled", "0")
    };
    let of_record = |(_, maker, is_job): (usize, &Arrival, bool)| {
        let is_twin =
            |it: &Arrival| it.call != maker.call && it.body == maker.body && it.carried_out;
        let life = &played.lives[maker.life];
        let next =
            played.lives.iter().find(|it| it.replica == life.replica && it.number > life.number);
        let is_done_later = |job: &crate::store::Job| {
            played.plan_of(job).copy == maker.copy
                && next.is_some_and(|it| job.head.at > it.began_at)
        };
        let taken = [
            (if is_job { "settled_job" } else { "settled_call" }, true),
            ("settled_by_marker", maker.body.contains("tag")),
            ("settled_beside_twin", arrivals.iter().any(is_twin)),
            ("settled_after_restart", is_job && played.jobs.iter().any(is_done_later)),
            ("excused_twin_before_restart", is_excused(played, &arrivals)),
            ("settled_repeat", played.calls.iter().any(|(_, seen, _)| is_repeat(seen))),
        ];
        taken.into_iter().filter(|(_, was)| *was).map(|(path, _)| path.to_owned())
    };
    settled(played, &arrivals).into_iter().flat_map(of_record).collect()
}
