-- Queued calls, dead letters and the leases of their owners.

local QUEUED, SENDING, DONE, DEAD = 0, 1, 2, 3
-- In milliseconds of the lease clock; see beat.lua.
local LEASE = 15000

local owners, endings = key('owners'), key('endings')
local upstreams, kinds, dead_counts = key('upstreams'), key('kinds'), key('dead-counts')

local function job_key(id) return key('job', id) end
local function due(upstream) return key('due', upstream) end
local function undelivered(upstream) return key('undelivered', upstream) end
local function held(owner) return key('held', owner) end
local function last_takes(owner) return key('takes', owner) end
local function letters(kind) return key('letters', kind) end

local function lease_clock()
  return tonumber(call('HGET', meta, 'clock')) or 0
end

-- A job's `entry` is all that the scripts need to know of it.
local function read(id)
  local json = call('HGET', job_key(id), 'entry')
  return json and cjson.decode(json)
end

local function is_undelivered(entry)
  return entry and entry.state <= SENDING
end

local function has_job(id) return has('job', id) end

-- Whether the indexes that a stored entry is in, or returns to when requeued, are declared.
local function has_indexes(entry)
  if not entry or entry.state == DONE then return true end
  if entry.state == DEAD then return has('letters', entry.kind) end
  local has_due, has_undelivered = has('due', entry.upstream), has('undelivered', entry.upstream)
  return (entry.state == QUEUED or has('held', entry.owner)) and has_due and has_undelivered
end

local function can_change(id)
  return has_job(id) and has_indexes(read(id))
end

local function can_change_all(ids)
  return #filter(ids, can_change) == #ids
end

local function leave_indexes(id, entry)
  if entry.keep_until then call('ZREM', endings, id) end
  if entry.state == QUEUED then
    call('ZREM', due(entry.upstream), id)
  elseif entry.state == SENDING then
    call('SREM', held(entry.owner), id)
  elseif entry.state == DEAD then
    call('ZREM', letters(entry.kind), entry.position)
    if call('EXISTS', letters(entry.kind)) == 0 then call('SREM', kinds, entry.kind) end
    if call('HINCRBY', dead_counts, entry.upstream, -1) == 0 then
      call('HDEL', dead_counts, entry.upstream)
    end
  end
end

local function enter_indexes(id, entry)
  if entry.keep_until then call('ZADD', endings, entry.keep_until, id) end
  if entry.state == QUEUED then
    call('ZADD', due(entry.upstream), entry.at, id)
  elseif entry.state == SENDING then
    call('SADD', held(entry.owner), id)
  elseif entry.state == DEAD then
    call('ZADD', letters(entry.kind), 0, entry.position)
    call('SADD', kinds, entry.kind)
    call('HINCRBY', dead_counts, entry.upstream, 1)
  end
end

local function size(entry)
  return entry and OVERHEAD + entry.progress_size + entry.request_size or 0
end

-- Replaces entry `old` with `new`, either of which may be nil, and sets further fields of the job.
local function change(id, old, new, ...)
  if new then
    call('HSET', job_key(id), 'entry', cjson.encode(new), ...)
  else
    call('UNLINK', job_key(id))
  end
  if not (old and new and old.state == SENDING and new.state == SENDING and old.owner == new.owner) then
    if old then leave_indexes(id, old) end
    if new then enter_indexes(id, new) end
  end
  if is_undelivered(new) and not (is_undelivered(old) and old.queued_at == new.queued_at) then
    call('ZADD', undelivered(new.upstream), new.queued_at, id)
    call('SADD', upstreams, new.upstream)
  elseif is_undelivered(old) and not is_undelivered(new) then
    call('ZREM', undelivered(old.upstream), id)
    if call('EXISTS', undelivered(old.upstream)) == 0 then call('SREM', upstreams, old.upstream) end
  end
  account(size(new) - size(old))
end

local function measure(old, entry, progress, request)
  entry.progress_size = #progress
  entry.request_size = request and #request or old and old.request_size or 0
  if entry.state == DONE then entry.request_size = 0 end
end

-- Without a request, keeps the one that is there.
local function put(id, old, entry, head, progress, request)
  measure(old, entry, progress, request)
  local fields = { 'head', head, 'progress', progress, request and 'request', request }
  change(id, old, entry, unpack(fields, 1, request and 6 or 4))
  if entry.state == DONE then call('HDEL', job_key(id), 'request') end
end

-- Writes `args.entry` with the head, the progress and perhaps the request in ARGV[2] to ARGV[4].
-- Returns FULL, or nothing.
local function put_given(old)
  local entry = args.entry
  measure(old, entry, ARGV[3], ARGV[4])
  if size(entry) > size(old) and not fits(size(entry) - size(old)) then return FULL end
  if old and not args.allowance then even_at_maxmemory() end
  entry.version = count_write()
  put(args.id, old, entry, ARGV[2], ARGV[3], ARGV[4])
end

local function hand_over(id, old, state, ticket, owner)
  local new = {}
  for name, value in pairs(old) do new[name] = value end
  new.state, new.ticket, new.owner = state, ticket, owner
  change(id, old, new)
end

-- The new ticket shuts the owner out, should it only have stalled. The version stays, since no
-- journal has this change.
local function requeue(id)
  local entry = read(id)
  if entry then hand_over(id, entry, QUEUED, tostring(call('HINCRBY', meta, 'tickets', 1))) end
end

-- Whether a send of the job may be among writes that were lost and that nobody could restore.
local function is_in_doubt(entry)
  local below, due = unpack(call('HMGET', meta, 'doubt-below', 'doubt-due'))
  return below and version_of(entry) < tonumber(below) and entry.at <= tonumber(due) or nil
end

local function renew_lease(owner)
  if call('ZADD', owners, lease_clock() + LEASE, owner) == 1 then
    call('HSET', meta, 'roster-changed', text(writes))
  end
end

local function can_dismiss(owner)
  local has_takes = has('takes', owner)
  return has('held', owner) and can_change_all(call('SMEMBERS', held(owner))) and has_takes
end

-- Returns how many jobs the owner had.
local function dismiss(owner)
  local ids = call('SMEMBERS', held(owner))
  for _, id in ipairs(ids) do requeue(id) end
  call('DEL', held(owner), last_takes(owner))
  call('ZREM', owners, owner)
  call('HSET', meta, 'roster-changed', count_write())
  return #ids
end

local function row(id, with_request)
  local fields = { 'entry', 'head', 'progress', with_request and 'request' or '' }
  local values = call('HMGET', job_key(id), unpack(fields))
  return values[1] and values
end
