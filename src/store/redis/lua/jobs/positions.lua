-- Replies with the last positions in a range, up to `limit` for each kind of dead letter.

local found = {}
for index, kind in ipairs(args.kinds) do
  found[index] = call('ZREVRANGEBYLEX', letters(kind), args.to, args.from, 'LIMIT', 0, args.limit)
end
return found
