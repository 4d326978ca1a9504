-- Comes before every script that reads or changes what decisions rest on.
-- KEYS[1] is the group's fence, and ARGV[1] the token that the catalog has for the group.
-- A promotion changes the replication id and a flush removes the fence, with no replica's help.
do
  local info = redis.call('INFO', 'replication')
  local _, label_end = string.find(info, 'master_replid:', 1, true)
  local fence = redis.call('GET', KEYS[1])
  if not fence or string.sub(fence, 1, 48) ~= ARGV[1] .. string.sub(info, label_end + 1, label_end + 40) then
    return redis.error_reply('FENCED the store has restarted, failed over or been flushed')
  end
end
