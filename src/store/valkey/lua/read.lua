-- Runs the command ARGV[2] on KEYS[2], behind the fence.
return redis.call(ARGV[2], KEYS[2], unpack(ARGV, 3))
