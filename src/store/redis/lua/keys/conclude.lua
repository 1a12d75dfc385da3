-- Makes an enqueue's key final if its job was added, and frees it if that can no longer happen.

local record = read(args.id)
if not (record and record.ticket == args.ticket and record.enqueue) then return end

even_at_maxmemory()
if args.added then
  local hash, field = place(args.id)
  record.enqueue = nil
  call('HSET', hash, field, cjson.encode(record))
else
  remove(args.id, record)
end
