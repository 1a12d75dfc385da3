-- Stamps a new store, renews an owner's lease, requeues dead owners' jobs and deletes ended ones.
-- Replies with the stamp and a report. `respond` keeps it from a store that bears another stamp.
--
-- Leases run on the lease clock, which follows Redis's own but moves at most MAX_TICK from one
-- beat of any replica to the next. So an outage or a jump of the time ends nobody's lease.

local MAX_TICK, SWEEP_KEYS_EVERY, OWNERS_AT_ONCE = 3000, 2000, 4

local clock, ticked, keys_swept, keys_used, summons =
  unpack(call('HMGET', meta, 'clock', 'ticked', 'keys-swept', 'keys-used', 'summons'))

local now = steady(math.floor(microseconds() / 1000), tonumber(ticked) or 0, 1000)
clock = clock and clock + math.max(0, math.min(now - ticked, MAX_TICK)) or now

local probe = redis.pcall('HSET', meta, 'ticked', now)
even_at_maxmemory()
call('HSET', meta, 'stamp', args.stamp, 'clock', clock, 'ticked', now)
count_write()
renew_lease(args.owner)

local lapsed = call('ZRANGEBYSCORE', owners, '-inf', clock, 'LIMIT', 0, OWNERS_AT_ONCE)
local ended = call('ZRANGEBYSCORE', endings, '-inf', args.now, 'LIMIT', 0, args.limit)
local to_dismiss, to_delete = filter(lapsed, can_dismiss), filter(ended, can_change)
if should_ask() then return UNDECLARED end

local requeued = 0
for _, owner in ipairs(to_dismiss) do requeued = requeued + dismiss(owner) end

for _, id in ipairs(to_delete) do
  local entry = read(id)
  if entry then change(id, entry, nil) else call('ZREM', endings, id) end
end

local sweeps_keys = clock >= (keys_swept or 0) + SWEEP_KEYS_EVERY
if sweeps_keys then call('HSET', meta, 'keys-swept', clock) end

local roster_changed = math.max(epoch, tonumber(call('HGET', meta, 'roster-changed')) or 0)

return {
  args.stamp,
  cjson.encode({
    is_open = is_open(),
    summons = summons or '0',
    roster = roster_changed > args.last_beat and call('ZRANGE', owners, 0, -1) or nil,
    clock = clock,
    at_maxmemory = type(probe) == 'table',
    requeued = requeued,
    has_more = #lapsed == OWNERS_AT_ONCE or #ended == args.limit,
    sweeps_keys = sweeps_keys,
    keys_used = keys_used and cjson.decode(keys_used) or nil,
  }),
}
