-- Returns the first command that other scripts need and may not call, if there is one.
for _, command in ipairs({ { 'INFO', 'replication' }, { 'TIME' } }) do
  local answer = redis.pcall(unpack(command))
  if type(answer) == 'table' and answer.err then
    return command[1]
  end
end
return false
