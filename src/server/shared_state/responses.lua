-- Adds a response to a tenant's index, or removes one, and then deletes those that have expired or exceed the cap.
-- The index orders the ids by the time of storing, and `sizes` has each one's bytes and their total.
local index_key, sizes_key = KEYS[1], KEYS[2]
local prefix, id, seconds = ARGV[1], ARGV[2], tonumber(ARGV[3])
local max_responses, max_bytes, bytes = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local FIRST_PART = 7
local TOTAL = ':total'

local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

local function remove(old)
  if redis.call('ZREM', index_key, old) == 0 then
    return 0
  end
  redis.call('HINCRBY', sizes_key, TOTAL, 0 - (redis.call('HGET', sizes_key, old) or 0))
  redis.call('HDEL', sizes_key, old)
  return redis.call('DEL', prefix .. old)
end

local was_stored = remove(id)
if #ARGV >= FIRST_PART then
  for name = FIRST_PART, #ARGV, 2 do
    redis.call('HSET', prefix .. id, ARGV[name], ARGV[name + 1])
  end
  redis.call('ZADD', index_key, now, id)
  redis.call('HSET', sizes_key, id, bytes)
  redis.call('HINCRBY', sizes_key, TOTAL, bytes)
  for _, key in ipairs({prefix .. id, index_key, sizes_key}) do
    redis.call('EXPIRE', key, seconds)
  end
end

while true do
  local oldest = redis.call('ZRANGE', index_key, 0, 0, 'WITHSCORES')
  local total = tonumber(redis.call('HGET', sizes_key, TOTAL)) or 0
  local is_over_cap = total > max_bytes or redis.call('ZCARD', index_key) > max_responses
  if #oldest == 0 or not (is_over_cap or tonumber(oldest[2]) < now - seconds * 1e6) then
    return was_stored
  end
  remove(oldest[1])
end
