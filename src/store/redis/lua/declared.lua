-- A script touches only the keys in KEYS, as Redis requires and some servers enforce.
--
-- Which keys it needs can depend on what it reads. So it checks with `has` before it changes a
-- record, and replies UNDECLARED if any is lacking. `Part::send` then runs it again with those too.
-- Each run reads afresh, so the one that writes is atomic.

local UNDECLARED = {}

-- After the part's tag, a key is KIND or KIND:NAME.
local declared, lacking = {}, {}
for _, full_name in ipairs(KEYS) do
  local kind, name = full_name:match('^([^:]+):?(.*)$', #KEYS[1] - #'meta' + 1)
  declared[kind] = declared[kind] or {}
  declared[kind][name] = full_name
end

local function key(kind, name)
  return declared[kind] and declared[kind][name or ''] or error('undeclared key: ' .. kind)
end

local function has(kind, name)
  if declared[kind] and declared[kind][name] then return true end
  table.insert(lacking, { kind, name })
  return false
end

-- Asks about every item, so that one reply names all that is lacking.
local function filter(items, is_wanted)
  local wanted = {}
  for _, item in ipairs(items) do
    if is_wanted(item) then table.insert(wanted, item) end
  end
  return wanted
end

-- For work that can be done in part. The last run does what it can, however other replicas race it.
local function should_ask()
  return #lacking > 0 and not args.is_last_run
end
