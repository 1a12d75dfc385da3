-- Ends a claim: frees it, or keeps it until `expires`, with the result in ARGV[2] if there is one.

local VOID_SECONDS = 300

local old = read(args.id)
local is_ours = old and old.ticket == args.ticket

if not args.expires then
  even_at_maxmemory()
  if is_ours then remove(args.id, old) end
  -- A claim that timed out may still be on its way, and nobody would settle it.
  call('SET', base .. 'void:' .. args.ticket, '', 'EX', VOID_SECONDS)
elseif is_ours then
  if not fits(OVERHEAD + #(ARGV[2] or '') - old.size) then return FULL end
  if not args.allowance then even_at_maxmemory() end
  local record = { ticket = old.ticket, fingerprint = old.fingerprint, expires = args.expires }
  write(args.id, record, ARGV[2], old)
end
