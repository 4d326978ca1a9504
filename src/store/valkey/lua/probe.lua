-- Returns a group's token. If the group may have lost writes, ARGV[1] becomes its token.
-- KEYS: the fence, then the group's two indexes of ledgers.
local token, ids = read_fence(KEYS[1], true)
if token then
  return token
end
redis.call('SET', KEYS[1], ARGV[1] .. ids)
redis.call('UNLINK', KEYS[2], KEYS[3])
return ARGV[1]
