-- Takes a key that is free or has expired. Replies with the record that then holds it, and its
-- result. ARGV[2] is a result to keep at once, for an enqueue.

local old = read(args.id)
if old and (old.owner or old.expires > args.now or old.ticket == args.record.ticket) then
  local hash, _, result_field = place(args.id)
  return { cjson.encode(old), old.kept and call('HGET', hash, result_field) or false }
end

if call('EXISTS', base .. 'void:' .. args.record.ticket) == 1 then return nil end
if not fits(OVERHEAD + #(ARGV[2] or '')) then return FULL end
write(args.id, args.record, ARGV[2], old)
return { cjson.encode(args.record), false }
