-- Comes first in every script under test. As Dragonfly does, it refuses a key that is not in KEYS.
-- It also logs the key, since some callers ignore an error.

local server = redis
local is_declared = {}
for _, key in ipairs(KEYS) do is_declared[key] = true end

local function strict(run)
  local function checked(_, ...)
    -- For a command without keys, the reply is an error, which has no items.
    for _, key in ipairs(server.pcall('COMMAND', 'GETKEYS', ...)) do
      if not is_declared[key] then
        server.log(server.LOG_WARNING, 'undeclared key ' .. key)
        error('undeclared key ' .. key)
      end
    end
    return run(...)
  end
  -- epoch.lua tells servers apart by the address of `redis.call`.
  return setmetatable({}, { __call = checked, __tostring = function() return tostring(run) end })
end

local redis = { call = strict(server.call), pcall = strict(server.pcall) }
setmetatable(redis, { __index = server })
