-- Format 1. Times are milliseconds since 1970. Every BLOB but a job's id is hashed or sealed.

CREATE TABLE IF NOT EXISTS keys (
    id          BLOB    NOT NULL UNIQUE,
    fingerprint BLOB    NOT NULL,
    ticket      INTEGER NOT NULL,
    owner       INTEGER, -- until settled
    expires     INTEGER NOT NULL,
    result      BLOB
) STRICT;
CREATE INDEX IF NOT EXISTS keys_by_expiry ON keys (expires);

CREATE TABLE IF NOT EXISTS jobs (
    seq         INTEGER PRIMARY KEY,
    id          BLOB    NOT NULL UNIQUE,
    upstream    TEXT    NOT NULL,
    route       TEXT    NOT NULL,
    state       INTEGER NOT NULL, -- 0 queued, 1 sending, 2 done, 3 dead
    queued_at   INTEGER NOT NULL,
    at          INTEGER NOT NULL,
    keep_until  INTEGER,
    reason      TEXT,
    class       TEXT,
    rule        TEXT,
    ticket      INTEGER NOT NULL,
    progress    BLOB    NOT NULL
) STRICT;
CREATE INDEX IF NOT EXISTS jobs_waiting ON jobs (upstream, state, at, queued_at) WHERE state < 2;
CREATE INDEX IF NOT EXISTS jobs_by_expiry ON jobs (keep_until) WHERE keep_until IS NOT NULL;
-- Holds every column that a filter reads, so that a search never visits the table.
CREATE INDEX IF NOT EXISTS jobs_dead ON jobs (at, id, upstream, route, class, rule, reason, state)
    WHERE state = 3;

-- Apart from its job, so that a change of state does not rewrite a large request.
CREATE TABLE IF NOT EXISTS requests (
    seq     INTEGER PRIMARY KEY,
    request BLOB NOT NULL
) STRICT;
CREATE TRIGGER IF NOT EXISTS drop_request AFTER DELETE ON jobs
BEGIN
    DELETE FROM requests WHERE seq = old.seq;
END;
