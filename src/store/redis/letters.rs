//! Dead letters.
//!
//! Letters that agree in all that a filter can ask for, but time, are of one kind, and each kind
//! has an index of its own. A filter picks kinds, so no search reads a letter that it does not want.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Redis,
    jobs::{job_key, read_head},
    parts::{KeyName, script},
};
use crate::store::{Cursor, Death, Error, Filter, JobHead, JobId, JobState, Time};

/// These two bound the time for which one script holds Redis.
const KINDS_AT_ONCE: usize = 8;
const LETTERS_AT_ONCE: usize = 250;

/// Its JSON names its index.
#[derive(Serialize, Deserialize)]
struct LetterKind(String, String, Option<Death>);

impl LetterKind {
    fn fits(&self, filter: &Filter) -> bool {
        fn meets<T: PartialEq>(wanted: Option<T>, found: Option<T>) -> bool {
            wanted.is_none() || wanted == found
        }
        let (Self(upstream, route, _), death) = (self, self.2.as_ref());
        meets(filter.upstream.as_ref(), Some(upstream))
            && meets(filter.route.as_ref(), Some(route))
            && meets(filter.class, death.map(|it| it.class))
            && death.map_or(filter.reason.is_none(), |it| filter.admits(it.reason))
            && meets(filter.rule.as_ref(), death.and_then(|it| it.rule.as_ref()))
    }
}

/// Where a dead letter is indexed.
#[derive(Serialize)]
pub struct Filing {
    kind: String,
    position: String,
}

impl Filing {
    pub fn of(head: &JobHead) -> Self {
        let kind = LetterKind(head.upstream.clone(), head.route.clone(), head.death.clone());
        Self { kind: json!(kind).to_string(), position: position(head.cursor()) }
    }

    pub fn index(&self) -> KeyName {
        index_of(&self.kind)
    }
}

fn index_of(kind: impl Display) -> KeyName {
    KeyName::new("letters", kind)
}

/// Text that sorts as the cursors do: sixteen digits of time, then the job's id.
fn position(cursor: Cursor) -> String {
    format!("{:016x}{}", cursor.at.0.max(0), cursor.id)
}

/// The first position that the filter allows, and the first after those.
fn range(filter: &Filter) -> (String, String) {
    let start_of = |at| position(Cursor { at, id: JobId([0; 16]) });
    (start_of(filter.since.unwrap_or(Time(0))), start_of(filter.until.unwrap_or(Time(i64::MAX))))
}

impl Redis {
    pub(super) async fn page_letters(
        &self,
        filter: &Filter,
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Vec<JobHead>, Error> {
        let kinds = self.kinds(filter).await?;
        let (from, mut to) = range(filter);
        to = after.map(position).into_iter().fold(to, Ord::min);
        let mut page = Vec::new();
        // A short page means the end, so letters that go while it is read are made up for.
        while page.len() < limit {
            let wanted = LETTERS_AT_ONCE.min(limit - page.len());
            let positions = self.last_positions(&kinds, &from, &to, wanted).await?;
            let Some(last) = positions.last() else { break };
            to.clone_from(last);
            let ids = Vec::from_iter(positions.iter().map(|it| it.get(16..).unwrap_or_default()));
            let (keys, args) = (Vec::from_iter(ids.iter().map(job_key)), json!({ "ids": ids }));
            let heads: Vec<Option<String>> =
                self.parts.jobs.run(script!("jobs", "heads"), &keys, args, &[]).await?;
            for (head, listed_at) in heads.into_iter().zip(positions) {
                let head = head.map(|json| read_head(json.as_bytes())).transpose()?;
                page.extend(head.filter(|head| {
                    head.state == JobState::Dead && position(head.cursor()) == listed_at
                }));
            }
        }
        Ok(page)
    }

    /// In falling order.
    async fn last_positions(
        &self,
        kinds: &[String],
        from: &str,
        to: &str,
        limit: usize,
    ) -> Result<Vec<String>, Error> {
        let mut last = Vec::<String>::new();
        for kinds in kinds.chunks(KINDS_AT_ONCE) {
            // With enough in hand, only what comes after the least of those is of use.
            let from = last.get(limit - 1).map_or(from, String::as_str);
            let args = json!({
                "kinds": kinds, "from": format!("[{from}"), "to": format!("({to}"), "limit": limit,
            });
            let keys = Vec::from_iter(kinds.iter().map(index_of));
            let found: Vec<Vec<String>> =
                self.parts.jobs.run(script!("jobs", "positions"), &keys, args, &[]).await?;
            last.extend(found.into_iter().flatten());
            last.sort_by(|a, b| b.cmp(a));
            last.truncate(limit);
        }
        Ok(last)
    }

    pub(super) async fn count_letters(&self, filter: &Filter) -> Result<u64, Error> {
        let (from, to) = range(filter);
        let mut count = 0;
        for kinds in self.kinds(filter).await?.chunks(LETTERS_AT_ONCE) {
            let args =
                json!({ "kinds": kinds, "from": format!("[{from}"), "to": format!("({to}") });
            let keys = Vec::from_iter(kinds.iter().map(index_of));
            count += self.parts.jobs.run::<u64>(script!("jobs", "count"), &keys, args, &[]).await?;
        }
        Ok(count)
    }

    pub(super) async fn delete_letters(&self, ids: &[JobId]) -> Result<u64, Error> {
        let mut deleted = 0;
        for ids in ids.chunks(LETTERS_AT_ONCE) {
            let (keys, args) = (Vec::from_iter(ids.iter().map(job_key)), json!({ "ids": ids }));
            deleted +=
                self.parts.jobs.run::<u64>(script!("jobs", "delete"), &keys, args, &[]).await?;
        }
        Ok(deleted)
    }

    async fn kinds(&self, filter: &Filter) -> Result<Vec<String>, Error> {
        let mut kinds: Vec<String> =
            self.parts.jobs.run(script!("jobs", "kinds"), &[], json!({}), &[]).await?;
        kinds.retain(|json| {
            serde_json::from_str::<LetterKind>(json).is_ok_and(|it| it.fits(filter))
        });
        Ok(kinds)
    }
}
