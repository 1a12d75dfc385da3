-- Ends the lease of an owner that is stopping, so that no repair waits for it.

even_at_maxmemory()
dismiss(args.owner)
