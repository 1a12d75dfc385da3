-- Replies with each upstream's depth and oldest job, and then the counts of dead letters.

local queues = {}
for index, upstream in ipairs(call('SMEMBERS', upstreams)) do
  local oldest = call('ZRANGE', undelivered(upstream), 0, 0, 'WITHSCORES')[2]
  queues[index] = { upstream, call('ZCARD', undelivered(upstream)), tonumber(oldest) or false }
end
return { queues, call('HGETALL', dead_counts) }
