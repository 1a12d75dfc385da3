-- Replies with those of the owners that have no lease.

local dead = {}
for _, owner in ipairs(args.owners) do
  if not call('ZSCORE', owners, owner) then table.insert(dead, owner) end
end
return dead
