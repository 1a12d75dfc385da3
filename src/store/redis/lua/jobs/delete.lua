-- Deletes those of the jobs that are dead, and counts them.

if not can_change_all(args.ids) then return UNDECLARED end

local deleted = 0
for _, id in ipairs(args.ids) do
  local entry = read(id)
  if entry and entry.state == DEAD then
    change(id, entry, nil)
    deleted = deleted + 1
  end
end
return deleted
