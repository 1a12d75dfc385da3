-- Finds out, before a script's own work, whether the part may have gone back to older data, and
-- then closes it for repair. src/store/rollback has the design.
--
-- A write's number goes into JSON as text, since cjson keeps only 14 digits.

local LATECOMER, RESTART_FROM_LOG, ROLLBACK = 0, 1, 2
local MAX_FORKS = 8

local epoch, writes, repair

local function text(number) return string.format('%.0f', number) end

-- Returns the number of the write, as a record's version.
local function count_write()
  writes = call('HINCRBY', meta, 'writes', 1)
  return text(writes)
end

local function version_of(record)
  return tonumber(record.version) or 0
end

local function info(section, pattern)
  -- Asking first keeps refusals out of the server's ACL log.
  local is_known, is_allowed = pcall(redis.acl_check_cmd, 'INFO')
  if is_known and not is_allowed then return nil end
  local reply = redis.pcall('INFO', section)
  return type(reply) == 'string' and reply:match(pattern) or nil
end

local function attestations()
  local found = {}
  for _, field in ipairs(call('HKEYS', meta)) do
    if field:find('^attestation:') then table.insert(found, field) end
  end
  return found
end

local function drop_attestations()
  for _, field in ipairs(attestations()) do call('HDEL', meta, field) end
end

-- Numbers start again from the time, so they pass those of any epoch that has been lost.
local function start_epoch(kept)
  even_at_maxmemory()
  epoch = math.max(microseconds(), writes + 1, args.seen.writes + 1)
  writes = epoch
  local forks = cjson.decode(call('HGET', meta, 'forks') or '[]')
  table.insert(forks, { kept, text(epoch) })
  if #forks > MAX_FORKS then table.remove(forks, 1) end
  call('HSET', meta, 'epoch', text(epoch), 'writes', text(epoch), 'forks', cjson.encode(forks))
end

-- A repair that is under way starts again, and still answers for what it had to.
local function close(cause)
  local earlier = repair and cjson.decode(repair) or { kept = text(writes), cause = 0, roster = {} }
  for _, owner in ipairs(call('ZRANGE', key('owners'), 0, -1)) do earlier.roster[owner] = true end
  earlier.cause, earlier.since = math.max(earlier.cause, cause), text(microseconds())
  start_epoch(earlier.kept)
  drop_attestations()
  repair = cjson.encode(earlier)
  call('HSET', meta, 'repair', repair)
end

local function cause_of_change()
  local has_log = info('persistence', 'aof_enabled:(%d)') == '1'
  local was_promoted = not info('replication', 'master_replid2:(0+)%s')
  return has_log and not was_promoted and RESTART_FROM_LOG or ROLLBACK
end

local function check_epoch()
  local stored = call('HMGET', meta, 'epoch', 'writes', 'repair', 'run-id', 'interpreter')
  epoch, writes, repair = tonumber(stored[1]) or 0, tonumber(stored[2]) or 0, stored[3]

  -- Where INFO is forbidden, an address inside the Lua interpreter tells one process from another.
  local run_id, interpreter = info('server', 'run_id:(%x+)') or '', tostring(call)
  local is_renamed = run_id ~= '' and run_id ~= stored[4] or interpreter ~= stored[5]
  local has_moved = interpreter ~= stored[5]
  if run_id ~= '' and stored[4] ~= '' then has_moved = run_id ~= stored[4] end

  if args.seen.epoch > epoch or args.seen.epoch == epoch and args.seen.writes > writes then
    close(ROLLBACK)
  elseif epoch == 0 then
    start_epoch('0')
  elseif has_moved then
    close(cause_of_change())
  end
  if is_renamed then
    even_at_maxmemory()
    if run_id ~= '' or has_moved then call('HSET', meta, 'run-id', run_id) end
    call('HSET', meta, 'interpreter', interpreter)
  end
end

local function is_open()
  return not repair and (args.seen.epoch == epoch or args.seen.epoch == 0)
end

-- `args.during` is the epoch of the repair that a script belongs to, or 'any'.
local function respond(script)
  local DONE, NO_ROOM, TURNED_AWAY, NEEDS_KEYS = 0, 1, 2, 3
  local stamp = args.stamp and call('HGET', meta, 'stamp')
  if stamp and stamp ~= args.stamp then return { used, DONE, 0, 0, { stamp, false } } end

  check_epoch()
  local may_run = args.during == 'any' or args.during == epoch and repair
  if not (may_run or not args.during and is_open()) then return { used, TURNED_AWAY, 0, 0, false } end
  local reply = script() or false
  if reply == UNDECLARED then return { used, NEEDS_KEYS, 0, 0, lacking } end
  return { used, reply == FULL and NO_ROOM or DONE, epoch, writes, reply ~= FULL and reply }
end
