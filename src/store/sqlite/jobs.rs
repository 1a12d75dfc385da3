//! The statements on `jobs` and `requests`.
//!
//! SQLite uses a partial index only when a query repeats its condition, hence each `state < 2`.

use std::{collections::BTreeMap, str::FromStr};

use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension, Row, ToSql, params, types::FromSqlError};

use super::{
    keys::{self, Lookup},
    writer::Writer,
};
use crate::store::{
    Backlog, Cursor, Death, Error, FencingToken, Filter, JobHead, JobId, JobState, Time,
    backend::{Held, JobChange, JobRow, KeyClaim, Room, TAKE_BYTES, TakenJobs},
};

macro_rules! head_columns {
    () => {
        "id, upstream, route, state, queued_at, at, keep_until, reason, class, rule"
    };
}

/// Every column that [`read_row`] reads but the request.
macro_rules! select_row {
    () => {
        concat!("SELECT ", head_columns!(), ", ticket, progress, ")
    };
}

/// Takes the parameters that [`with_filter`] gives.
macro_rules! from_filtered {
    () => {
        " FROM jobs INDEXED BY jobs_dead WHERE state = 3 AND at >= ?1 AND at < ?2
          AND (?3 IS NULL OR upstream = ?3) AND (?4 IS NULL OR route = ?4)
          AND (?5 IS NULL OR class = ?5) AND (?6 IS NULL OR rule = ?6)
          AND iif(?7 IS NULL, reason IS NOT 'unconfirmed', reason = ?7)"
    };
}

/// Run at opening, when whoever was sending is dead.
pub const REQUEUE_TAKEN: &str =
    "UPDATE jobs INDEXED BY jobs_waiting SET state = 0, ticket = random()
     WHERE state < 2 AND state = 1";

pub fn insert(
    writer: &Writer,
    job: &JobRow,
    claim: Option<&(KeyClaim, Bytes)>,
    room: Room,
    now: Time,
) -> Result<Option<Held>, Error> {
    let JobRow { head, ticket, progress, request } = job;
    match claim.map(|(claim, _)| keys::look_up(writer, claim, now)).transpose()? {
        Some(Lookup::Held(held)) => return Ok(Some(held)),
        Some(Lookup::AlreadyOurs) => return Ok(None),
        _ if version(&writer.db, head.id)?.is_some() => return Ok(None),
        _ => writer.admit(room, progress.len() + request.as_ref().map_or(0, Bytes::len), now)?,
    }
    if let Some((claim, result)) = claim {
        keys::put(writer, claim, Some(result))?;
    }
    let (reason, class, rule) = death_columns(head);
    let mut insert = writer.db.prepare_cached(concat!(
        "INSERT INTO jobs (",
        head_columns!(),
        ", ticket, progress) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    ))?;
    let seq = insert.insert(params![
        head.id.0,
        head.upstream,
        head.route,
        head.state as u8,
        head.queued_at.0,
        head.at.0,
        head.keep_until.map(|time| time.0),
        reason,
        class,
        rule,
        ticket.0,
        &progress[..],
    ])?;
    request.iter().try_for_each(|request| put_request(&writer.db, seq, request))?;
    Ok(None)
}

pub fn take(
    db: &Connection,
    upstream: &str,
    limit: usize,
    ticket: FencingToken,
    now: Time,
) -> Result<TakenJobs, Error> {
    let mut under_ticket = db.prepare_cached(concat!(
        select_row!(),
        "request FROM jobs LEFT JOIN requests USING (seq)
         WHERE state < 2 AND upstream = ? AND state = 1 AND ticket = ?
         ORDER BY at, queued_at, seq"
    ))?;
    let mut sending = || -> rusqlite::Result<Vec<JobRow>> {
        under_ticket.query_map(params![upstream, ticket.0], read_row)?.collect()
    };
    let mut jobs = sending()?;
    if jobs.is_empty() {
        db.prepare_cached(
            "UPDATE jobs SET state = 1, ticket = ? WHERE seq IN (
                 SELECT seq FROM (
                     SELECT seq, sum(size) OVER (ORDER BY at, queued_at, seq) - size AS before
                     FROM (SELECT seq, at, queued_at, coalesce(length(request), 0) AS size
                           FROM jobs LEFT JOIN requests USING (seq)
                           WHERE state < 2 AND upstream = ? AND state = 0 AND at <= ?
                           ORDER BY at, queued_at, seq LIMIT ?))
                 WHERE before < ?)",
        )?
        .execute(params![ticket.0, upstream, now.0, limit as i64, TAKE_BYTES as i64])?;
        jobs = sending()?;
    }
    let next_due: Option<i64> = db
        .prepare_cached("SELECT min(at) FROM jobs WHERE state < 2 AND upstream = ? AND state = 0")?
        .query_row([upstream], |row| row.get(0))?;
    Ok(TakenJobs { jobs, suspects: Vec::new(), next_due: next_due.map(Time) })
}

pub fn update(
    writer: &Writer,
    from: FencingToken,
    change: &JobChange,
    room: Room,
) -> Result<bool, Error> {
    let JobChange { head, ticket, progress, request } = change;
    let seq = match version(&writer.db, head.id)? {
        Some((seq, current)) if current == from => seq,
        other => return Ok(other.is_some_and(|(_, current)| current == *ticket)),
    };
    writer.make_room(room, progress.len())?;
    let (reason, class, rule) = death_columns(head);
    let mut update = writer.db.prepare_cached(
        "UPDATE jobs SET state = ?, queued_at = ?, at = ?, keep_until = ?, reason = ?, class = ?,
         rule = ?, ticket = ?, progress = ? WHERE seq = ?",
    )?;
    update.execute(params![
        head.state as u8,
        head.queued_at.0,
        head.at.0,
        head.keep_until.map(|time| time.0),
        reason,
        class,
        rule,
        ticket.0,
        &progress[..],
        seq,
    ])?;
    if head.state == JobState::Done {
        writer.db.prepare_cached("DELETE FROM requests WHERE seq = ?")?.execute([seq])?;
    } else if let Some(request) = request {
        put_request(&writer.db, seq, request)?;
    }
    Ok(true)
}

pub fn get(db: &Connection, id: JobId, with_request: bool) -> Result<Option<JobRow>, Error> {
    let mut select = db.prepare_cached(concat!(
        select_row!(),
        "(SELECT request FROM requests WHERE ?2 AND seq = jobs.seq) FROM jobs WHERE id = ?1"
    ))?;
    Ok(select.query_row(params![id.0, with_request], read_row).optional()?)
}

pub fn dead_letters(
    db: &Connection,
    mut filter: Filter,
    after: Option<Cursor>,
    limit: usize,
) -> Result<Vec<JobHead>, Error> {
    let after = after.unwrap_or(Cursor { at: Time(i64::MAX), id: JobId([0; 16]) });
    // The index is entered by one upper bound, so make that the tighter of the two.
    let past_cursor = Time(after.at.0.saturating_add(1));
    filter.until = Some(filter.until.map_or(past_cursor, |until| until.min(past_cursor)));
    let mut select = db.prepare_cached(concat!(
        "SELECT ",
        head_columns!(),
        from_filtered!(),
        " AND (at < ?8 OR id < ?9) ORDER BY at DESC, id DESC LIMIT ?10"
    ))?;
    with_filter(&filter, params![after.at.0, after.id.0, limit as i64], |parameters| {
        select.query_map(parameters, read_head)?.collect()
    })
}

pub fn count_dead_letters(db: &Connection, filter: &Filter) -> Result<u64, Error> {
    let mut select = db.prepare_cached(concat!("SELECT count(*)", from_filtered!()))?;
    with_filter(filter, &[], |parameters| select.query_row(parameters, |row| count(row, 0)))
}

pub fn delete_dead_letters(db: &Connection, ids: &[JobId]) -> Result<u64, Error> {
    let mut delete = db.prepare_cached("DELETE FROM jobs WHERE id = ? AND state = 3")?;
    ids.iter().map(|id| Ok(delete.execute([id.0])? as u64)).sum()
}

pub fn backlog(db: &Connection) -> Result<Vec<Backlog>, Error> {
    let mut upstreams = BTreeMap::<String, Backlog>::new();
    let mut select = db.prepare_cached(
        "SELECT upstream, count(*), min(queued_at), 0 FROM jobs INDEXED BY jobs_waiting
         WHERE state < 2 GROUP BY upstream
         UNION ALL
         SELECT upstream, 0, NULL, count(*) FROM jobs INDEXED BY jobs_dead
         WHERE state = 3 GROUP BY upstream",
    )?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let entry = upstreams.entry(row.get(0)?).or_default();
        entry.depth += count(row, 1)?;
        entry.oldest = entry.oldest.or(row.get::<_, Option<i64>>(2)?.map(Time));
        entry.dead += count(row, 3)?;
    }
    Ok(upstreams.into_iter().map(|(upstream, rest)| Backlog { upstream, ..rest }).collect())
}

pub fn sweep(writer: &Writer, now: Time, limit: usize) -> Result<usize, Error> {
    let mut delete = writer.db.prepare_cached(
        "DELETE FROM jobs WHERE seq IN (SELECT seq FROM jobs WHERE keep_until <= ? LIMIT ?)",
    )?;
    Ok(delete.execute(params![now.0, limit as i64])?)
}

fn version(db: &Connection, id: JobId) -> rusqlite::Result<Option<(i64, FencingToken)>> {
    let mut select = db.prepare_cached("SELECT seq, ticket FROM jobs WHERE id = ?")?;
    select.query_row([id.0], |row| Ok((row.get(0)?, FencingToken(row.get(1)?)))).optional()
}

fn put_request(db: &Connection, seq: i64, request: &[u8]) -> rusqlite::Result<()> {
    let mut put = db.prepare_cached("INSERT OR REPLACE INTO requests VALUES (?, ?)")?;
    put.execute(params![seq, request]).map(drop)
}

fn with_filter<T>(
    filter: &Filter,
    more: &[&dyn ToSql],
    query: impl FnOnce(&[&dyn ToSql]) -> rusqlite::Result<T>,
) -> Result<T, Error> {
    let since = filter.since.map_or(i64::MIN, |time| time.0);
    let until = filter.until.map_or(i64::MAX, |time| time.0);
    let (class, reason) = (filter.class.map(<&str>::from), filter.reason.map(<&str>::from));
    let own = params![since, until, filter.upstream, filter.route, class, filter.rule, reason];
    Ok(query(&[own, more].concat())?)
}

fn death_columns(head: &JobHead) -> (Option<&str>, Option<&str>, Option<&str>) {
    head.death.as_ref().map_or((None, None, None), |death| {
        (Some(death.reason.into()), Some(death.class.into()), death.rule.as_deref())
    })
}

fn read_head(row: &Row) -> rusqlite::Result<JobHead> {
    let death = match parse(row, 7)?.zip(parse(row, 8)?) {
        Some((reason, class)) => Some(Death { reason, class, rule: row.get(9)? }),
        None => None,
    };
    Ok(JobHead {
        id: JobId(row.get(0)?),
        upstream: row.get(1)?,
        route: row.get(2)?,
        state: JobState::from_repr(row.get(3)?).ok_or(FromSqlError::InvalidType)?,
        queued_at: Time(row.get(4)?),
        at: Time(row.get(5)?),
        keep_until: row.get::<_, Option<i64>>(6)?.map(Time),
        death,
    })
}

fn read_row(row: &Row) -> rusqlite::Result<JobRow> {
    Ok(JobRow {
        head: read_head(row)?,
        ticket: FencingToken(row.get(10)?),
        progress: row.get::<_, Vec<u8>>(11)?.into(),
        request: row.get::<_, Option<Vec<u8>>>(12)?.map(Bytes::from),
    })
}

fn parse<T: FromStr>(row: &Row, column: usize) -> rusqlite::Result<Option<T>> {
    let text = row.get_ref(column)?.as_str_or_null()?;
    Ok(text.map(|text| text.parse().map_err(|_| FromSqlError::InvalidType)).transpose()?)
}

fn count(row: &Row, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::unsigned_abs)
}
