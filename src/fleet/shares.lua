-- Counts the replicas that use each of a batch of throttle scopes, and their calls.
-- KEYS: for each scope, its replicas and its calls.
-- ARGV: this replica, the seconds over which calls fade, and its new calls for each scope.

local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local replica, memory = ARGV[1], tonumber(ARGV[2])
local kept_for = math.ceil(2 * memory)
local censuses = {}

for i = 1, #KEYS / 2 do
  local replicas, tally = KEYS[2 * i - 1], KEYS[2 * i]
  redis.call('ZADD', replicas, now, replica)
  redis.call('ZREMRANGEBYSCORE', replicas, '-inf', now - kept_for)
  redis.call('EXPIRE', replicas, kept_for)

  local calls = tonumber(ARGV[2 + i])
  local kept = redis.call('GET', tally)
  if kept then
    local earlier, at = struct.unpack('<dd', kept)
    calls = calls + earlier * math.exp(-math.max(now - at, 0) / memory)
  end
  redis.call('SET', tally, struct.pack('<dd', calls, now), 'EX', kept_for)
  censuses[i] = { replicas = redis.call('ZCARD', replicas), calls = calls }
end

return cjson.encode(censuses)
