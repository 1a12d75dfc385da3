-- A replica's heartbeat: counts the living, and merges its kill switches with the fleet's.
-- KEYS: the replicas, the switches.
-- ARGV: this replica, the milliseconds after which a silent one is gone, its orders by upstream.
-- An order has `at`, its time on this clock, or else `age`. The latest wins. Replicas bring all
-- that they know, which restores the switches to a Redis that has lost them.

local WEEK = 7 * 24 * 3600
local now = math.floor(microseconds() / 1000)

redis.call('ZADD', KEYS[1], now, ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[2])
redis.call('PEXPIRE', KEYS[1], ARGV[2])

local orders = cjson.decode(redis.call('GET', KEYS[2]) or '{}')
local changed = false
for upstream, order in pairs(cjson.decode(ARGV[3])) do
  local standing = orders[upstream] and orders[upstream].at or 0
  local at = order.at or now - order.age
  if not order.at and order.age < 1000 then
    -- An order just given wins, even if a failover has turned the clock back.
    at = math.max(at, standing + 1)
  end
  if at > standing then
    orders[upstream] = { switch = order.switch, at = at }
    changed = true
  end
end

local merged = cjson.encode(orders)
if changed then
  redis.call('SET', KEYS[2], merged, 'EX', WEEK)
elseif next(orders) then
  redis.call('EXPIRE', KEYS[2], WEEK)
end
return { redis.call('ZCARD', KEYS[1]), merged, changed and 1 or 0 }
