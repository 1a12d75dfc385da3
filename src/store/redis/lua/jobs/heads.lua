-- Replies with the heads of some jobs.

local heads = {}
for index, id in ipairs(args.ids) do heads[index] = call('HGET', job_key(id), 'head') end
return heads
