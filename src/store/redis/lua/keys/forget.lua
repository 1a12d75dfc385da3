-- Frees a name's unknown keys. Replies with their count, and the owners of its pending ones.

local freed, owners = 0, {}
for _, scope in ipairs(args.scope and { args.scope } or call('HKEYS', (place(args.name)))) do
  local record = #scope == 32 and read(args.name .. scope)
  if record and record.owner then
    table.insert(owners, record.owner)
  elseif record and not record.kept then
    remove(args.name .. scope, record)
    freed = freed + 1
  end
end
return { freed, owners }
