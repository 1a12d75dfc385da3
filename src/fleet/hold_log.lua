-- Adds entries to the log of holds, and keeps the latest for as long as one of them may matter.
-- KEYS: the log. ARGV: how many to keep, the milliseconds that the new ones matter, the entries.

redis.call('RPUSH', KEYS[1], unpack(ARGV, 3))
redis.call('LTRIM', KEYS[1], -tonumber(ARGV[1]), -1)
redis.call('PEXPIRE', KEYS[1], math.max(redis.call('PTTL', KEYS[1]), tonumber(ARGV[2])))
