-- Changes a job that still has the ticket `from`. Replies with whether it has the new ticket.

local old = read(args.id)
if old and old.ticket == args.from then return put(old) end
return old and old.ticket == args.entry.ticket
