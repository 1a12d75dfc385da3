-- Ends a repair. See `is_in_doubt` in jobs/common.lua.

call('HDEL', meta, 'repair')
drop_attestations()
count_write()
if args.below then
  local below = math.max(args.below, tonumber(call('HGET', meta, 'doubt-below')) or 0)
  call('HSET', meta, 'doubt-below', text(below), 'doubt-due', args.due)
end
