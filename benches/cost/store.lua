-- Sends texts, each under a key of its own, and counts the answers that are not the expected one.
local run, expected, prefer
local sent = 0
unexpected = 0

function init(arguments)
  run, expected, prefer = arguments[1], tonumber(arguments[2]), arguments[3]
  wrk.method = "POST"
  wrk.body = "From=%2B15005550006&To=%2B15005550009&Body=" .. string.rep("x", 160)
  wrk.headers["Authorization"] = "Basic " .. string.rep("QUJD", 23)
  wrk.headers["Content-Type"] = "application/x-www-form-urlencoded"
  wrk.headers["Prefer"] = prefer
end

function request()
  sent = sent + 1
  wrk.headers["Idempotency-Key"] = run .. "-" .. sent
  return wrk.format()
end

function response(status, headers)
  if status ~= expected or headers["seawall-source"] == "replay" then
    unexpected = unexpected + 1
  end
end

local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function done(summary, latency)
  local errors = summary.errors
  local wrong = threads[1]:get("unexpected") + errors.connect + errors.read + errors.write + errors.timeout
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), wrong)
end
