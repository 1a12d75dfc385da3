-- Replies with each upstream's depth and oldest job, and then the counts of dead letters.

local names = filter(call('SMEMBERS', upstreams), function(it) return has('undelivered', it) end)
if should_ask() then return UNDECLARED end

local queues = {}
for index, upstream in ipairs(names) do
  local oldest = call('ZRANGE', undelivered(upstream), 0, 0, 'WITHSCORES')[2]
  queues[index] = { upstream, call('ZCARD', undelivered(upstream)), tonumber(oldest) or false }
end
return { queues, call('HGETALL', dead_counts) }
