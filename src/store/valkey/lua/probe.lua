-- Returns a group's token. If the group may have lost writes, ARGV[1] becomes its token.
-- KEYS: the fence, then the group's two indexes of ledgers.
local life = string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)')
  .. string.match(redis.call('INFO', 'server'), 'run_id:(%x+)')
local fence = redis.call('GET', KEYS[1])
if fence and string.sub(fence, 9) == life then
  return string.sub(fence, 1, 8)
end
redis.call('SET', KEYS[1], ARGV[1] .. life)
redis.call('UNLINK', KEYS[2], KEYS[3])
return ARGV[1]
