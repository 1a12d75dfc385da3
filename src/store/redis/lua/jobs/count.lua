-- Counts the dead letters of some kinds in a range of positions.

local count = 0
for _, kind in ipairs(args.kinds) do
  count = count + call('ZLEXCOUNT', letters(kind), args.from, args.to)
end
return count
