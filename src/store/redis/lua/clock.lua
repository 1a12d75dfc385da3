-- Comes before every script, the fleet's too. `Link::run` ends ARGV with the sender's time.

local sent_at = tonumber(table.remove(ARGV))

-- Redis's own time, or the sender's where a script may not ask, as on ElastiCache Serverless.
local function microseconds()
  local time = redis.pcall('TIME')
  return time[1] and time[1] * 1000000 + time[2] or sent_at
end

-- A time that is a little before the `last` one is from a slower clock. To go back to it would
-- count the gap twice. One that is further back is from a clock that was set, or another server.
local function steady(now, last, one_second)
  return now < last and last - now < 3 * one_second and last or now
end
