-- Replies with whether a job is there, and the lease clock, which says whether it still can be.

return { call('EXISTS', job_key(args.id)), lease_clock() }
