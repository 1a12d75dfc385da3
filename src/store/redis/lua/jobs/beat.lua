-- Stamps a new store, renews an owner's lease, requeues dead owners' jobs and deletes ended ones.
-- Changes nothing in a store that bears another stamp. Replies with the stamp and a report.
--
-- Leases run on the lease clock, which follows Redis's own but moves at most MAX_TICK from one
-- beat of any replica to the next. So an outage or a jump of the time ends nobody's lease.

local MAX_TICK, SWEEP_KEYS_EVERY, OWNERS_AT_ONCE = 3000, 2000, 4

local stamp, birth, clock, ticked, keys_swept, keys_used =
  unpack(call('HMGET', meta, 'stamp', 'birth', 'clock', 'ticked', 'keys-swept', 'keys-used'))
if stamp and stamp ~= args.stamp then return { stamp, false } end

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
clock = clock and clock + math.max(0, math.min(now - ticked, MAX_TICK)) or now
birth = birth or args.owner .. ':' .. time[1] .. time[2]

local probe = redis.pcall('HSET', meta, 'ticked', now)
even_at_maxmemory()
call('HSET', meta, 'stamp', args.stamp, 'birth', birth, 'clock', clock, 'ticked', now)
call('ZADD', owners, clock + LEASE, args.owner)

local lapsed = call('ZRANGEBYSCORE', owners, '-inf', clock, 'LIMIT', 0, OWNERS_AT_ONCE)
local requeued = 0
for _, owner in ipairs(lapsed) do
  for _, id in ipairs(call('SMEMBERS', held(owner))) do
    local entry = read(id)
    -- The new ticket shuts the owner out, should it only have stalled.
    if entry then hand_over(id, entry, QUEUED, tostring(call('HINCRBY', meta, 'tickets', 1))) end
    requeued = requeued + 1
  end
  call('DEL', held(owner), last_takes(owner))
  call('ZREM', owners, owner)
end

local ended = call('ZRANGEBYSCORE', endings, '-inf', args.now, 'LIMIT', 0, args.limit)
for _, id in ipairs(ended) do
  local entry = read(id)
  if entry then change(id, entry, nil) else call('ZREM', endings, id) end
end

local sweeps_keys = clock >= (keys_swept or 0) + SWEEP_KEYS_EVERY
if sweeps_keys then call('HSET', meta, 'keys-swept', clock) end

return {
  args.stamp,
  cjson.encode({
    birth = birth,
    clock = clock,
    at_maxmemory = type(probe) == 'table',
    requeued = requeued,
    has_more = #lapsed == OWNERS_AT_ONCE or #ended == args.limit,
    sweeps_keys = sweeps_keys,
    keys_used = keys_used and cjson.decode(keys_used) or nil,
  }),
}
