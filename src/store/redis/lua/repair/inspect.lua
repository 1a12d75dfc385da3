-- Replies with the part's forks and, if it is closed, its repair, the time and the attestations.

if args.close and not repair then close(LATECOMER) end

local given = {}
for index, field in ipairs(repair and attestations() or {}) do
  given[index] = { field:sub(#'attestation:' + 1), call('HGET', meta, field) }
end
return { call('HGET', meta, 'forks'), repair, microseconds(), given }
