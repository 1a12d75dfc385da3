-- Adds a job. Replies 'late' if it comes after its `deadline`, when its key may have been freed.

if read(args.id) then return 'repeat' end
if args.deadline and lease_clock() > args.deadline then return 'late' end
return put_given(nil) or 'added'
