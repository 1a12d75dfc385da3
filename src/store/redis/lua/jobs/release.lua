-- Requeues the jobs that older data shows an owner to hold, and that it has since let go.

local in_hand = {}
for _, id in ipairs(args.in_hand) do in_hand[id] = true end
local let_go = filter(call('SMEMBERS', held(args.owner)), function(id) return not in_hand[id] end)
if not can_change_all(let_go) then return UNDECLARED end

even_at_maxmemory()
for _, id in ipairs(let_go) do requeue(id) end
