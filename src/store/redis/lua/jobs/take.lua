-- Hands an upstream's due jobs to an owner. Replies with them, and when the next one is due.

local last = cjson.decode(call('HGET', last_takes(args.owner), args.upstream) or '{"serial":0}')
local ids = filter(last.ticket == args.ticket and last.ids or {}, function(id)
  local entry = has_job(id) and read(id)
  return entry and entry.ticket == args.ticket
end)
if #lacking > 0 then return UNDECLARED end

-- A take that timed out may arrive after a later one, and nobody would send what it took.
if args.serial > last.serial then
  even_at_maxmemory()
  if #ids == 0 then
    -- It asks for more than it needs, since other replicas may take the first before the next run.
    local window = 2 * args.limit + 16
    local first = call('ZRANGEBYSCORE', due(args.upstream), '-inf', args.now, 'LIMIT', 0, window)
    local ready = filter(first, has_job)
    if #ready == 0 and should_ask() then return UNDECLARED end

    local bytes, version = 0, #ready > 0 and count_write()
    for _, id in ipairs(ready) do
      if #ids == args.limit or bytes >= args.bytes then break end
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
