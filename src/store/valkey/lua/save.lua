-- Saves a producer, KEYS[2], if neither its head nor the named ledgers have changed.
-- KEYS[3] and KEYS[4] list the group's ledgers and its renumbered ones, for `status`.
-- Each value starts with its version. A producer that is not there has the group's token for one.
local PRODUCER, LEDGERS, RENUMBERED, token = KEYS[2], KEYS[3], KEYS[4], ARGV[1]
local versions, version, head, now, idle, field, ledgers, listed, label, renumbered = unpack(ARGV, 2)

local stored = redis.call('HMGET', PRODUCER, 'token', 'head', field)
local trusted = stored[1] == token
local old_head, old_ledgers = trusted and stored[2], trusted and stored[3]
local head_version = old_head and string.sub(old_head, 1, 8) or token
if versions ~= head_version .. (old_ledgers and string.sub(old_ledgers, 1, 8) or token) then
  return 0
end

if not trusted then
  redis.call('UNLINK', PRODUCER)
end
if not old_head or string.sub(old_head, 9) ~= head then
  redis.call('HSET', PRODUCER, 'token', token, 'head', version .. head)
end
if field ~= '' then
  redis.call('HSET', PRODUCER, field, version .. ledgers)
  if redis.call('ZADD', LEDGERS, now, listed) == 1 then
    redis.call('ZREMRANGEBYSCORE', LEDGERS, 0, now - idle)
    redis.call('ZREMRANGEBYSCORE', RENUMBERED, 0, now - idle)
  end
  if renumbered == '1' then
    redis.call('ZADD', RENUMBERED, now, label)
  else
    redis.call('ZREM', RENUMBERED, label)
  end
end
redis.call('PEXPIRE', PRODUCER, idle)
return 1
