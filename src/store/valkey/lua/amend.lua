-- Changes the catalog, KEYS[2], if its version is still ARGV[2].
-- Fields and values follow. An empty value removes its field.
if (redis.call('HGET', KEYS[2], 'version') or '') ~= ARGV[2] then
  return 0
end
for at = 3, #ARGV, 2 do
  if ARGV[at + 1] == '' then
    redis.call('HDEL', KEYS[2], ARGV[at])
  else
    redis.call('HSET', KEYS[2], ARGV[at], ARGV[at + 1])
  end
end
return 1
