-- Requeues the jobs that older data shows an owner to hold, and that it has since let go.

even_at_maxmemory()
local in_hand = {}
for _, id in ipairs(args.in_hand) do in_hand[id] = true end
for _, id in ipairs(call('SMEMBERS', held(args.owner))) do
  if not in_hand[id] then requeue(id) end
end
