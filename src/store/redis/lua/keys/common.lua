-- Idempotency keys. A key's id is its name and then its scope, 32 hex digits each.

local expiries = key('expiries')

local dead = {}
for _, owner in ipairs(args.dead or {}) do dead[owner] = true end

-- The hash of all keys of one name, and the fields of this one's record and result.
local function place(id)
  local scope = id:sub(33)
  return key('key', id:sub(1, 32)), scope, scope .. ':result'
end

-- A claim loses its owner once the caller has found that owner dead.
local function read(id)
  local hash, field = place(id)
  local json = call('HGET', hash, field)
  if not json then return nil end
  local record = cjson.decode(json)
  if record.owner and dead[record.owner] then record.owner = nil end
  return record
end

local function write(id, record, result, old)
  local hash, field, result_field = place(id)
  record.kept, record.size = result and true, OVERHEAD + #(result or '')
  if result then
    call('HSET', hash, field, cjson.encode(record), result_field, result)
  else
    call('HSET', hash, field, cjson.encode(record))
    if old and old.kept then call('HDEL', hash, result_field) end
  end
  call('ZADD', expiries, record.expires, id)
  account(record.size - (old and old.size or 0))
end

local function remove(id, record)
  call('HDEL', place(id))
  call('ZREM', expiries, id)
  account(-record.size)
end

-- A claim that timed out may still be on its way, and nobody would settle it.
local function give_up(id, record, ticket)
  local VOID_SECONDS = 300
  if record and record.ticket == ticket then remove(id, record) end
  call('SET', key('void', ticket), '', 'EX', VOID_SECONDS)
end

local function is_void(ticket)
  return call('EXISTS', key('void', ticket)) == 1
end
