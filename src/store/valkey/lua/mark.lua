-- Merges marks into the shard's. Each comes as whether it needs a floor, its key, its address and itself.
local MARKING = 67
local markings, all_need_floors = ARGV[3], ARGV[4] == '1'
if all_need_floors and call('EXISTS', MARKS) == 0 then
  return
end
for at = 1, #markings, MARKING do
  local needs_floor, key, address, mark = read('Bc12c12c42', markings, at)
  if needs_floor == 0 or call('HEXISTS', MARKS, key) == 1 then
    merge_mark(address, mark)
  end
end
keep_marks()
