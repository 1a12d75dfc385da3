//! The statements on `keys`.

use bytes::Bytes;
use rusqlite::{OptionalExtension, params};

use super::writer::Writer;
use crate::store::{
    Error, FencingToken, Hash, KeyId, Time,
    backend::{Held, KeyClaim, KeyState, Room, Settlement},
};

pub enum Lookup {
    Free,
    /// By an earlier run of the same operation.
    AlreadyOurs,
    Held(Held),
}

pub fn look_up(writer: &Writer, claim: &KeyClaim, now: Time) -> Result<Lookup, Error> {
    let mut select = writer.db.prepare_cached(
        "SELECT ticket, fingerprint, owner IS ?2, result FROM keys
         WHERE id = ?1 AND (expires > ?3 OR owner IS ?2)",
    )?;
    let found = select.query_row(params![claim.key.to_bytes(), writer.owner, now.0], |row| {
        if FencingToken(row.get(0)?) == claim.ticket {
            return Ok(Lookup::AlreadyOurs);
        }
        let state = match row.get::<_, Option<Vec<u8>>>(3)? {
            Some(result) => KeyState::Kept(result.into()),
            None if row.get(2)? => KeyState::Pending,
            None => KeyState::Unknown,
        };
        Ok(Lookup::Held(Held { fingerprint: row.get(1)?, state }))
    });
    Ok(found.optional()?.unwrap_or(Lookup::Free))
}

/// Writes a pending key, or with a result a settled one, over any that has expired.
pub fn put(writer: &Writer, claim: &KeyClaim, result: Option<&Bytes>) -> Result<(), Error> {
    let KeyClaim { key, fingerprint, ticket, expires } = claim;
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

pub fn forget(writer: &Writer, name: Hash, scope: Option<Hash>) -> Result<u64, Error> {
    let [first, last] =
        [0x00, 0xFF].map(|bound| KeyId { name, scope: scope.unwrap_or([bound; 16]) }.to_bytes());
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
