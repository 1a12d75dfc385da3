-- Replies with the ticket and owner of a key that has no result, and whether it has expired.

local record = read(args.id)
if not record or record.kept then return nil end
return { record.ticket, record.owner or false, record.expires <= args.now and 1 or 0 }
