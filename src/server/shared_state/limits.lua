-- Takes one replica's report of a tenant, and returns the tenant's debt and the replica's lease. A limit of 0 means none.
local debt_key, leases_key, replica = KEYS[1], KEYS[2], ARGV[1]
local rate, tokens = tonumber(ARGV[2]), tonumber(ARGV[3])
local limit, running, waiting, lease = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])

-- A dead replica's lease lapses after this long.
local LEASE_SECONDS = 3
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local function charge_tokens()
  local stored = redis.call('HMGET', debt_key, 'debt', 'at')
  local paid = math.max(0, now - (tonumber(stored[2]) or now)) * rate / 60
  local debt = math.max(0, (tonumber(stored[1]) or 0) - paid) + tokens
  if tokens > 0 then
    redis.call('HSET', debt_key, 'debt', debt, 'at', string.format('%.6f', now))
    redis.call('EXPIRE', debt_key, math.ceil(debt / rate * 60) + 1)
  end
  return debt
end

-- Divides the limit evenly among the replicas that want sequences. What is left over goes first to those that have gone
-- longest without using a lease, so that none starves when there are more replicas than places.
local function fair_share(entries, own)
  table.sort(entries, function(a, b)
    return a.used_at < b.used_at or (a.used_at == b.used_at and a.replica < b.replica)
  end)
  local even = math.floor(limit / #entries)
  local left = limit
  for _, entry in ipairs(entries) do
    left = left - math.min(entry.wanted, even)
  end
  for _, entry in ipairs(entries) do
    local extra = math.min(left, math.max(0, entry.wanted - even))
    if entry == own then
      return math.min(entry.wanted, even) + extra
    end
    left = left - extra
  end
end

local function renew_lease()
  local own = {replica = replica, wanted = running + waiting, used_at = 0}
  local entries, held_by_others = {own}, 0
  local stored = redis.call('HGETALL', leases_key)
  for index = 1, #stored, 2 do
    local entry = cjson.decode(stored[index + 1])
    if entry.replica == replica then
      own.used_at = entry.used_at
    elseif entry.expires < now then
      redis.call('HDEL', leases_key, entry.replica)
    else
      held_by_others = held_by_others + entry.held
      if entry.wanted > 0 then
        table.insert(entries, entry)
      end
    end
  end
  if lease > 0 and running >= lease then
    own.used_at = now
  end
  local granted = math.max(0, math.min(fair_share(entries, own), limit - held_by_others))
  -- The replica may start sequences under its old lease until it has this answer, so it holds that one until it reports.
  own.held = math.max(granted, lease, running)
  own.expires = now + LEASE_SECONDS
  redis.call('HSET', leases_key, replica, cjson.encode(own))
  redis.call('EXPIRE', leases_key, LEASE_SECONDS + 1)
  return granted
end

return {tostring(rate > 0 and charge_tokens() or 0), limit > 0 and renew_lease() or 0}
