-- Deletes expired keys. Replies with whether there may be more, and the owners of expired claims,
-- which stay for as long as those owners live.

local LOOK_AGAIN_AFTER = 60000

local ids = call('ZRANGEBYSCORE', expiries, '-inf', args.now, 'LIMIT', 0, args.limit)
local ready = filter(ids, function(id) return has('key', id:sub(1, 32)) end)
if should_ask() then return UNDECLARED end

even_at_maxmemory()
local owners = {}
for _, id in ipairs(ready) do
  local record = read(id)
  if not record then
    call('ZREM', expiries, id)
  elseif not record.owner then
    remove(id, record)
  elseif args.dead then
    call('ZADD', expiries, args.now + LOOK_AGAIN_AFTER, id)
  else
    table.insert(owners, record.owner)
  end
end
return { #ids == args.limit, owners }
