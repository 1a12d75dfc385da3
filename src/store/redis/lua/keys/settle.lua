-- Ends a claim: frees it, or keeps it until `expires`, with the result in ARGV[2] if there is one.
-- Replies with the key's fingerprint, if it is kept.

local old = read(args.id)
if not (args.expires and old and old.ticket == args.ticket) then
  even_at_maxmemory()
  count_write()
  if not args.expires then give_up(args.id, old, args.ticket) end
  return nil
end

if not fits(OVERHEAD + #(ARGV[2] or '') - old.size) then return FULL end
if not args.allowance then even_at_maxmemory() end
local record = { ticket = old.ticket, fingerprint = old.fingerprint, expires = args.expires }
record.version = count_write()
write(args.id, record, ARGV[2], old)
return old.fingerprint
