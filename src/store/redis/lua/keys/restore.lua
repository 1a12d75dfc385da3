-- Writes back keys that the part has lost. Each has a result in ARGV, which may be empty.

even_at_maxmemory()
count_write()
for index, image in ipairs(args.images) do
  local old, result = read(image.id), ARGV[index + 1]
  if image.record == cjson.null then
    give_up(image.id, old, image.ticket)
  elseif not (is_void(image.ticket) or old and version_of(old) >= version_of(image.record)) then
    write(image.id, image.record, result ~= '' and result or nil, old)
  end
end
