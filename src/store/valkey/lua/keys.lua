-- Returns the claims that hold each key of a list, and the marks at a run of addresses.
-- First come the holders, each as a position and a claim's number; then the marks, each after its
-- address's position; and then the claims.
local list, addresses = ARGV[3], ARGV[4]
local reply, holders, numbers, marks = { '', '' }, {}, {}, {}
local keys, _, buckets = fetch(list)
for index, key in ipairs(keys) do
  local at = buckets[index] and seek(buckets[index], key, 1)
  while at do
    local _, _, claim = examine(buckets[index], at)
    if claim then
      if not numbers[claim] then
        reply[#reply + 1] = descriptions[claim]
        numbers[claim] = #reply - 3
      end
      holders[#holders + 1] = pack('>I2I2', index - 1, numbers[claim])
    end
    at = seek(buckets[index], key, at + ENTRY)
  end
end
if call('EXISTS', KEYS[4]) == 1 then
  local fields = {}
  for index = 1, #addresses / 12 do
    fields[index] = sub(addresses, index * 12 - 11, index * 12)
  end
  for index, mark in ipairs(call('HMGET', KEYS[4], unpack(fields))) do
    marks[#marks + 1] = mark and pack('>I2', index - 1) .. mark or nil
  end
end
reply[1], reply[2] = table.concat(holders), table.concat(marks)
return reply
