-- Hands an upstream's due jobs to an owner. Replies with them, and when the next one is due.

local last = cjson.decode(call('HGET', last_takes(args.owner), args.upstream) or '{"serial":0}')
local ids = {}
for _, id in ipairs(last.ticket == args.ticket and last.ids or {}) do
  local entry = read(id)
  if entry and entry.ticket == args.ticket then table.insert(ids, id) end
end

-- A take that timed out may arrive after a later one, and nobody would send what it took.
if args.serial > last.serial then
  even_at_maxmemory()
  if #ids == 0 then
    local bytes = 0
    local ready = call('ZRANGEBYSCORE', due(args.upstream), '-inf', args.now, 'LIMIT', 0, args.limit)
    local version = #ready > 0 and count_write()
    for _, id in ipairs(ready) do
      if bytes >= args.bytes then break end
      local entry = read(id)
      if entry then
        entry.suspect = entry.suspect or is_in_doubt(entry)
        entry.version = version
        hand_over(id, entry, SENDING, args.ticket, args.owner)
        table.insert(ids, id)
        bytes = bytes + entry.request_size
      else
        call('ZREM', due(args.upstream), id)
      end
    end
    -- Whoever holds jobs must have a lease to lose, even if it has just lost one.
    if #ids > 0 then renew_lease(args.owner) end
  end
  local this = { serial = args.serial, ticket = args.ticket, ids = ids }
  call('HSET', last_takes(args.owner), args.upstream, cjson.encode(this))
end

local rows = {}
for index, id in ipairs(ids) do rows[index] = row(id, true) end
local next_due = call('ZRANGE', due(args.upstream), 0, 0, 'WITHSCORES')[2]
return { rows, next_due and tonumber(next_due) or false }
