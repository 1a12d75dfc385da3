-- Changes a job that still has the ticket `from`. Replies with whether it has the new ticket.
-- A repeat writes again, so that the reply's position is the job's version.

local old = read(args.id)
if not (old and (old.ticket == args.from or old.ticket == args.entry.ticket)) then return false end
if not has_indexes(old) then return UNDECLARED end
if args.entry.state == SENDING then args.entry.owner = old.owner end
-- An earlier copy of this change may be among the lost writes, and another's send after it.
if args.entry.state == QUEUED and old.state == SENDING then args.entry.suspect = is_in_doubt(old) end
return put_given(old) or true
