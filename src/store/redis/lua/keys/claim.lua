-- Takes a key that is free or has expired. Replies with the record that then holds it, and its
-- result. ARGV[2] is a result to keep at once, for an enqueue.

local name, rivals = args.id:sub(1, 32), args.rivals

local function is_live(record)
  return record and (record.owner or record.expires > args.now)
end

local function holder(id, record)
  local hash, scope, result_field = place(id)
  record.scope = scope
  local size = record.kept and record.size - OVERHEAD
  record.withheld = size and size > args.max_result and size or nil
  local is_given = record.kept and not record.withheld
  return { cjson.encode(record), is_given and call('HGET', hash, result_field) or false }
end

local at_work = {}
for _, owner in ipairs(rivals.at_work) do at_work[owner] = true end

-- As `KeyClaim::yields_to`. A claim may be a dead owner's, until the caller has found otherwise.
local function is_rival(record)
  local function begins(start) return record.fingerprint:sub(1, #start) == start end
  return (begins(rivals.request) or not begins(rivals.mark))
    and (rivals.reach == 'all' or not record.kept and not at_work[record.owner or ''])
end

local old = read(args.id)
if is_live(old) or old and old.ticket == args.record.ticket then return holder(args.id, old) end

local former = args.former_scope and read(name .. args.former_scope)
if is_live(former) then return holder(name .. args.former_scope, former) end

-- A record with a result has two fields.
if rivals.reach ~= 'none' and call('HLEN', (place(name))) <= 2 * rivals.most then
  for _, scope in ipairs(call('HKEYS', (place(name)))) do
    local record = #scope == 32 and read(name .. scope)
    if is_live(record) and is_rival(record) then return holder(name .. scope, record) end
  end
end

if is_void(args.record.ticket) then return nil end
if not fits(OVERHEAD + #(ARGV[2] or '')) then return FULL end
args.record.version = count_write()
write(args.id, args.record, ARGV[2], old)
return { cjson.encode(args.record), false }
