-- Notes that a replica is alive. Returns the time, the catalog's version and every replica's beat.
-- KEYS: the catalog, the beats, those of format 1.
-- ARGV: the replica, what it announces, how long beats are kept.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', KEYS[2], ARGV[1], struct.pack('>I8', now) .. ARGV[2])
local beats, all = {}, redis.call('HGETALL', KEYS[2])
for at = 1, #all, 2 do
  local heard_at = struct.unpack('>I8', all[at + 1])
  if heard_at + ARGV[3] < now then
    redis.call('HDEL', KEYS[2], all[at])
  else
    -- After the clock has been set back, a dead replica must not seem alive for as long.
    if heard_at > now then
      redis.call('HSET', KEYS[2], all[at], struct.pack('>I8', now) .. string.sub(all[at + 1], 9))
    end
    beats[#beats + 1] = all[at] .. all[at + 1]
  end
end
local format_1_beats = table.concat(redis.call('HGETALL', KEYS[3]))
return { now, redis.call('HGET', KEYS[1], 'version') or '', table.concat(beats), format_1_beats }
