-- Whether this server has had every write since a fence was set. The fence holds a token, and then the server's
-- replication id and run id.
-- A restart changes the run id, and a promotion moves the replication id to second place. A backup or a first
-- replica also changes the replication id, but clears the second.
local function id_in(info, name)
  local _, label_end = string.find(info, name, 1, true)
  return string.sub(info, label_end + 1, label_end + 40)
end

-- Returns the fence's token if it holds, and the ids that a new one gets. They are only read if they may be needed.
local function read_fence(key, is_wary)
  local fence, replication = redis.call('GET', key) or '', redis.call('INFO', 'replication')
  local token, replid = string.sub(fence, 1, 8), id_in(replication, 'master_replid:')
  local is_same_stream = string.sub(fence, 9, 48) == replid
  if is_same_stream and not is_wary then
    return token
  end
  local run_id = id_in(redis.call('INFO', 'server'), 'run_id:')
  local has_followed = not string.find(replication, 'role:master', 1, true)
    or (not is_same_stream and id_in(replication, 'master_replid2:') ~= string.rep('0', 40))
  if string.sub(fence, 49) ~= run_id or has_followed then
    return nil, replid .. run_id
  end
  if not is_same_stream then
    redis.call('SET', key, token .. replid .. run_id)
  end
  return token
end
