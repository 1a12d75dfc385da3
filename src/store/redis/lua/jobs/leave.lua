-- Ends the lease of an owner that is stopping, so that no repair waits for it.

if not can_dismiss(args.owner) then return UNDECLARED end
even_at_maxmemory()
dismiss(args.owner)
