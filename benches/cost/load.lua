-- wrk's side of load.py. Arguments: a file of request heads, a file with the body, and calls a
-- second (0 for as many as the connections manage).
local ffi = require("ffi")
ffi.cdef([[
  typedef struct { long seconds, nanos; } timespec;
  int clock_gettime(int clock, timespec *time);
]])

local CLOCK_MONOTONIC = 1
local time = ffi.new("timespec")

local function now_ms()
  ffi.C.clock_gettime(CLOCK_MONOTONIC, time)
  return tonumber(time.seconds) * 1e3 + tonumber(time.nanos) / 1e6
end

local function read(path)
  local file = assert(io.open(path, "rb"))
  local text = file:read("*a")
  file:close()
  return text
end

function init(args)
  local heads, body, rate = {}, read(args[2]), tonumber(args[3])
  for head in read(args[1]):gmatch(".-\r\n\r\n") do
    heads[#heads + 1] = head
  end

  if #heads == 1 then
    -- With no global `request`, wrk asks once and then stays out of Lua.
    wrk.format = function() return heads[1] .. body end
  else
    local sent = 0
    function request()
      sent = sent + 1
      return heads[sent % #heads + 1] .. body
    end
  end

  if rate > 0 then
    -- All connections take their turns from one timetable, so a slow answer does not lower the rate.
    local turn
    function delay()
      turn = (turn or now_ms()) + 1000 / rate
      return math.max(0, math.ceil(turn - now_ms()))
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"calls":%d,"seconds":%f,"bytes":%.0f,"failures":%d,"broken":%d,"p50":%d,"p99":%d,"max":%d}\n',
    summary.requests, summary.duration / 1e6, summary.bytes, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50), latency:percentile(99), latency.max))
end
