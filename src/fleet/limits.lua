-- Settles a batch of leases with their buckets. KEYS[i] is the bucket of the i-th ask in ARGV[1];
-- the fields are those of Ask and Grant in fleet/lease.
-- Run twice, it counts one batch twice, which the next refill makes good.

local time = microseconds() / 1e6
local grants = {}

for i, ask in ipairs(cjson.decode(ARGV[1])) do
  local level, used, at, told_at = ask.burst, 0, time, 0
  local kept = redis.call('GET', KEYS[i])
  if kept then
    level, used, at, told_at = struct.unpack('<dddd', kept)
  end
  local now = steady(time, at, 1)
  -- After a failover, the clock may have gone back.
  local elapsed = math.max(now - at, 0)
  level = math.min(level + elapsed * ask.rate, ask.burst)

  -- Replicas that went long without answers must not leave a debt that stalls everyone.
  -- Tokens are owed in full, since one answer may use more than the bucket holds.
  local deepest = math.min(level, -math.max(ask.burst, 5 * ask.rate))
  if ask.unit == 'tokens' then
    deepest = -math.huge
  end
  level = math.min(math.max(level - ask.owed, deepest), ask.burst)

  local units = math.max(math.min(ask.wish, math.floor((level - ask.need) / 4)), 0)
  if ask.need > 0 and ask.need - level <= ask.patience * ask.rate then
    units = ask.need + math.max(units, ask.batch)
  end
  level = level - units
  used = math.max(used * math.exp(-elapsed / ask.memory) + ask.owed + units, 0)

  -- One replica a second is asked to tell the rest, whose credit rests on an older level.
  local tell = level < math.max(ask.burst / 10, 1) and math.abs(now - told_at) >= 1
  if tell then
    told_at = now
  end

  local full_in = math.min((ask.burst - level) / ask.rate, 1e9)
  local state = struct.pack('<dddd', level, used, now, told_at)
  redis.call('SET', KEYS[i], state, 'EX', math.ceil(full_in) + 5)
  grants[i] = { { units = units, level = level, used = used }, tell }
end

return cjson.encode(grants)
