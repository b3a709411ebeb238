-- For scripts that change an existing store.
--#include base
if meta.format ~= FORMAT then return {'stale'} end
if tonumber(meta.hold or 0) > redis_now then
  return redis.error_reply('HELD the store is held by an export or an import')
end

local function add_counters(counters)
  for name, amount in pairs(counters) do
    if amount ~= 0 then stage('HINCRBY', shard.counters, {name, amount}) end
  end
end
