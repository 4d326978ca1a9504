-- Comes before every script that reads or changes what decisions rest on.
-- KEYS[1] is the group's fence, and ARGV[1] the token that the catalog has for the group.
if read_fence(KEYS[1], false) ~= ARGV[1] then
  return redis.error_reply('FENCED the store has restarted, failed over or been flushed')
end
