-- Replies with the heads of the jobs at some positions, each of which ends in its job's id.

local heads = {}
for index, position in ipairs(args.positions) do
  heads[index] = call('HGET', job_key(position:sub(-32)), 'head')
end
return heads
