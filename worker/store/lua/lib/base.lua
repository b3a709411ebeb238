-- What every script starts with: its keys, its arguments, and writes that wait for `commit`.
-- Redis keeps the writes of a script that fails, so a script reads and computes first and writes last.
local call, pack, unpack_struct = redis.call, struct.pack, struct.unpack
local floor, min, max = math.floor, math.min, math.max
local args = cjson.decode(ARGV[1])

local function named_keys(kinds, before)
  local keys = {}
  for i, kind in ipairs(kinds) do keys[kind] = KEYS[before + i] end
  return keys
end
local shard = named_keys(SHARD_KEYS, 0)
local function experiment_keys(number)
  return named_keys(EXPERIMENT_KEYS, #SHARD_KEYS + (number - 1) * #EXPERIMENT_KEYS)
end

local function hgetall(key)
  local flat, map = call('HGETALL', key), {}
  for i = 1, #flat, 2 do map[flat[i]] = flat[i + 1] end
  return map
end

local meta = hgetall(shard.meta)
local time = call('TIME')
local redis_now = tonumber(time[1])

local MOST = 4000 -- `unpack` takes fewer than 8,000 values

local function hmget(key, fields)
  if #fields == 0 then return {} end
  local values = call('HMGET', key, unpack(fields, 1, min(MOST, #fields)))
  for from = MOST + 1, #fields, MOST do
    local more = call('HMGET', key, unpack(fields, from, min(from + MOST - 1, #fields)))
    for i = 1, #more do values[from + i - 1] = more[i] end
  end
  return values
end

local staged = {}
local function stage(command, key, values)
  if #values > 0 then staged[#staged + 1] = {command, key, values} end
end

local function append(list, first, second)
  local size = #list
  list[size + 1], list[size + 2] = first, second
end

-- Versions follow the clock, so they still grow after a failover has lost the newest ones.
local version = max(tonumber(meta.version) or 0, redis_now * 1000000 + tonumber(time[2]))
local function next_version()
  version = version + 1
  return version
end

local function commit()
  local allowed = {}
  for _, write in ipairs(staged) do
    local command, key = write[1], write[2]
    allowed[command] = allowed[command] or redis.acl_check_cmd(command, key, key, key)
    if not allowed[command] then error({err = 'NOPERM this user may not run ' .. command}) end
  end
  for _, write in ipairs(staged) do
    local values = write[3]
    for from = 1, #values, MOST do
      call(write[1], write[2], unpack(values, from, min(from + MOST - 1, #values)))
    end
  end
end

-- Commits, and lets readers know that there is something to read.
local function publish()
  stage('HSET', shard.meta, {'version', next_version()})
  commit()
end
