-- A script of the store works in one part of it, whose keys share a hash tag.
--
-- KEYS[1] is the part's `meta` hash. KEYS[2] never exists: while a slot is being moved, Cluster
-- turns away a command with a missing key, so no script runs on half of a part.
-- ARGV[1] is JSON, and any further arguments are sealed bytes.

local meta = KEYS[1]
local call = redis.call

local args = cjson.decode(ARGV[1])
for name, value in pairs(args) do
  if value == cjson.null then args[name] = nil end
end

-- What Redis spends on a record's fields and index entries, roughly.
local OVERHEAD = 768
local FULL = {}

local used = tonumber(call('HGET', meta, 'used')) or 0

local function fits(bytes)
  return not args.allowance or used + bytes <= args.allowance
end

local function account(bytes)
  if bytes ~= 0 then used = call('HINCRBY', meta, 'used', bytes) end
end

-- At `maxmemory`, Redis refuses a script's first write if that could take memory, and no later one.
local function even_at_maxmemory()
  call('HDEL', meta, '')
end
