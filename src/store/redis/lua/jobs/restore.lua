-- Writes back jobs that the part has lost. Each has a head, a progress and a request in ARGV.

local ready = filter(args.images, function(image) return can_change(image.id) end)
if #ready < #args.images then return UNDECLARED end

even_at_maxmemory()
count_write()
renew_lease(args.owner)
for index, image in ipairs(args.images) do
  local head, progress, request = unpack(ARGV, 3 * index - 1, 3 * index + 1)
  local old = read(image.id)
  if request == '' then request = nil end
  if not old or version_of(old) < version_of(image.entry) then
    if image.entry.state == SENDING then image.entry.owner = args.owner end
    put(image.id, old, image.entry, head, progress, request)
  elseif request and old.state ~= DONE and old.request_size == 0 then
    -- The newer image came first, from a replica that did not have the request.
    old.request_size = #request
    call('HSET', job_key(image.id), 'entry', cjson.encode(old), 'request', request)
    account(#request)
  end
end
