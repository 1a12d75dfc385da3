-- Adds a job. Replies false if it comes after its `deadline`, when its key may have been freed.

if read(args.id) then return true end
if args.deadline and lease_clock() > args.deadline then return false end
return put(nil)
