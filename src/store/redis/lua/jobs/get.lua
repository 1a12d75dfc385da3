-- Replies with one job, or nil.

return row(args.id, args.with_request)
