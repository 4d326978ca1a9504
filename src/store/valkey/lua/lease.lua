-- The list of open claims. KEYS[1] has each one's state and description, and KEYS[2] their expiry.
-- It only says where to look and when: whether a claim holds anything is for the shards to say.
local CLAIMS, EXPIRY, action = KEYS[1], KEYS[2], ARGV[1]

if action == 'open' then
  if redis.call('HSETNX', CLAIMS, ARGV[2], ARGV[3]) == 1 then
    redis.call('ZADD', EXPIRY, ARGV[4], ARGV[2])
  end
elseif action == 'change' then
  local claim = redis.call('HGET', CLAIMS, ARGV[2])
  if claim then
    redis.call('HSET', CLAIMS, ARGV[2], ARGV[3] .. string.sub(claim, #ARGV[3] + 1))
    redis.call('ZADD', EXPIRY, ARGV[4], ARGV[2])
  end
elseif action == 'hasten' then
  -- Only while it is in flight. It keeps the end of its lease, which tells that it may yet grow.
  local claim = redis.call('HGET', CLAIMS, ARGV[2])
  if claim and string.byte(claim) == 0 then
    redis.call('ZADD', EXPIRY, 'LT', ARGV[3], ARGV[2])
  end
elseif action == 'close' then
  redis.call('HDEL', CLAIMS, ARGV[2])
  redis.call('ZREM', EXPIRY, ARGV[2])
elseif action == 'take' then
  -- They expire again later, in case the replica that takes them dies.
  local taken = {}
  for _, id in ipairs(redis.call('ZRANGE', EXPIRY, 0, ARGV[2], 'BYSCORE', 'LIMIT', 0, ARGV[4])) do
    redis.call('ZADD', EXPIRY, ARGV[3], id)
    taken[#taken + 1] = redis.call('HGET', CLAIMS, id) or nil
  end
  return taken
end
