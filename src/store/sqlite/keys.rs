//! The statements on `keys`.

use bytes::Bytes;
use rusqlite::{OptionalExtension, Row, params};

use super::writer::Writer;
use crate::store::{
    Error, FencingToken, Hash, KeyId, Time,
    backend::{ClaimState, Held, KeyClaim, KeyState, OpenClaim, Room, Settlement},
    rivals::{MAX_NAMESAKES, Reach},
};

pub enum Lookup {
    Free,
    /// By an earlier run of the same operation.
    AlreadyOurs,
    Held(Held),
}

pub fn look_up(writer: &Writer, claim: &KeyClaim, now: Time) -> Result<Lookup, Error> {
    let find = |scope| find(writer, KeyId { scope, ..claim.key }, claim.max_result, now);
    let mut found = find(claim.key.scope)?;
    if let (None, Some(scope)) = (&found, claim.rivals.former_scope) {
        found = find(scope)?;
    }
    if found.is_none() && claim.rivals.reach != Reach::None {
        found = rival_scope(writer, claim, now)?.map(find).transpose()?.flatten();
    }
    Ok(match found {
        Some((ticket, _)) if ticket == claim.ticket => Lookup::AlreadyOurs,
        Some((_, held)) => Lookup::Held(held),
        None => Lookup::Free,
    })
}

fn find(
    writer: &Writer,
    key: KeyId,
    max_result: u32,
    now: Time,
) -> Result<Option<(FencingToken, Held)>, Error> {
    let mut select = writer.db.prepare_cached(
        "SELECT substr(id, 17), fingerprint, owner IS ?2, length(result),
                iif(length(result) <= ?4, result, NULL), ticket
         FROM keys WHERE id = ?1 AND (expires > ?3 OR owner IS ?2)",
    )?;
    let found = select.query_row(params![key.to_bytes(), writer.owner, now.0, max_result], |row| {
        Ok((FencingToken(row.get(5)?), held(row)?))
    });
    Ok(found.optional()?)
}

/// Reads no results, which may be large.
fn rival_scope(writer: &Writer, claim: &KeyClaim, now: Time) -> Result<Option<Hash>, Error> {
    let mut select = writer.db.prepare_cached(
        "SELECT substr(id, 17), fingerprint, owner IS ?3, length(result), NULL
         FROM keys WHERE id BETWEEN ?1 AND ?2 AND (expires > ?4 OR owner IS ?3)",
    )?;
    let [first, last] = bounds(claim.key.name, None);
    let namesakes = select.query_map(params![first, last, writer.owner, now.0], held)?;
    for namesake in namesakes.take(MAX_NAMESAKES) {
        let namesake = namesake?;
        if claim.yields_to(&namesake) {
            return Ok(Some(namesake.scope));
        }
    }
    Ok(None)
}

fn held(row: &Row) -> rusqlite::Result<Held> {
    let state = match (row.get(3)?, row.get::<_, Option<Vec<u8>>>(4)?) {
        (_, Some(result)) => KeyState::Kept(result.into()),
        (Some(size), None) => KeyState::Withheld(size),
        _ if row.get(2)? => KeyState::Pending,
        _ => KeyState::Unknown,
    };
    Ok(Held { scope: row.get(0)?, fingerprint: row.get(1)?, state })
}

/// The first and last id of a name, in one scope or all.
fn bounds(name: Hash, scope: Option<Hash>) -> [Vec<u8>; 2] {
    [0x00, 0xFF].map(|bound| KeyId { name, scope: scope.unwrap_or([bound; 16]) }.to_bytes())
}

/// Writes a pending key, or with a result a settled one, over any that has expired.
pub fn put(writer: &Writer, claim: &KeyClaim, result: Option<&Bytes>) -> Result<(), Error> {
    let KeyClaim { key, fingerprint, ticket, expires, .. } = claim;
    let (owner, result) = (result.is_none().then_some(writer.owner), result.map(|it| &it[..]));
    writer
        .db
        .prepare_cached(
            "INSERT OR REPLACE INTO keys (id, fingerprint, ticket, owner, expires, result)
             VALUES (?, ?, ?, ?, ?, ?)",
        )?
        .execute(params![key.to_bytes(), fingerprint, ticket.0, owner, expires.0, result])?;
    Ok(())
}

pub fn claim(writer: &Writer, claim: &KeyClaim, now: Time) -> Result<Option<Held>, Error> {
    match look_up(writer, claim, now)? {
        Lookup::Held(held) => Ok(Some(held)),
        Lookup::AlreadyOurs => Ok(None),
        Lookup::Free => {
            writer.admit(Room::NewWork, 0, now)?;
            put(writer, claim, None).map(|()| None)
        }
    }
}

pub fn settle(
    writer: &Writer,
    key: KeyId,
    ticket: FencingToken,
    how: &Settlement,
) -> Result<(), Error> {
    let (expires, result) = match how {
        Settlement::Free => {
            let mut delete =
                writer.db.prepare_cached("DELETE FROM keys WHERE id = ? AND ticket = ?")?;
            delete.execute(params![key.to_bytes(), ticket.0])?;
            return Ok(());
        }
        Settlement::Unknown { expires } => (expires, None),
        Settlement::Keep { result, expires, room } => {
            writer.make_room(*room, result.len())?;
            (expires, Some(&result[..]))
        }
    };
    writer
        .db
        .prepare_cached(
            "UPDATE keys SET owner = NULL, expires = ?, result = ? WHERE id = ? AND ticket = ?",
        )?
        .execute(params![expires.0, result, key.to_bytes(), ticket.0])?;
    Ok(())
}

pub fn open_claim(writer: &Writer, key: KeyId, now: Time) -> Result<Option<OpenClaim>, Error> {
    let mut select = writer.db.prepare_cached(
        "SELECT ticket, owner IS NULL, owner IS ?2 FROM keys
         WHERE id = ?1 AND result IS NULL AND (expires > ?3 OR owner IS ?2)",
    )?;
    let claim = select.query_row(params![key.to_bytes(), writer.owner, now.0], |row| {
        let state = match (row.get(1)?, row.get(2)?) {
            (true, _) => ClaimState::Unknown,
            (_, true) => ClaimState::Pending,
            _ => ClaimState::Orphaned,
        };
        Ok(OpenClaim { ticket: FencingToken(row.get(0)?), state })
    });
    Ok(claim.optional()?)
}

pub fn forget(writer: &Writer, name: Hash, scope: Option<Hash>) -> Result<u64, Error> {
    let [first, last] = bounds(name, scope);
    let mut delete = writer.db.prepare_cached(
        "DELETE FROM keys WHERE id BETWEEN ? AND ? AND result IS NULL AND owner IS NOT ?",
    )?;
    Ok(delete.execute(params![first, last, writer.owner])? as u64)
}

pub fn sweep(writer: &Writer, now: Time, limit: usize) -> Result<usize, Error> {
    let mut delete = writer.db.prepare_cached(
        "DELETE FROM keys WHERE rowid IN
         (SELECT rowid FROM keys WHERE expires <= ? AND owner IS NOT ? LIMIT ?)",
    )?;
    Ok(delete.execute(params![now.0, writer.owner, limit as i64])?)
}
