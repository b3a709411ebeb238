#!lua flags=allow-oom
-- Replaces an experiment's record (ARGV[2]) if nobody has changed it meanwhile.
-- It runs on a full Redis and during an export too: a pause cannot wait, and a purge makes room.
--#include base
if meta.format ~= FORMAT or meta.importing then return {'stale'} end
if tonumber(call('HGET', shard.revisions, args.name) or 0) ~= args.expected then return {'stale'} end
local record = ARGV[2]
if args.purge_here then -- only here is it known exactly which records the purge takes away
  record = string.sub(record, 1, -2) .. ',"purged_before":' .. cjson.encode(hgetall(shard.offsets)) .. '}'
end
stage('HSET', shard.definitions, {args.name, record})
stage('HSET', shard.revisions, {args.name, args.revision})
stage('HSET', shard.meta, {'config', args.config})
if args.declared or args.purge then stage('HDEL', shard.undeclared, {args.name}) end
if args.cut then stage('ZADD', shard.due, {0, args.name}) end
if args.purge then
  local keys = experiment_keys(1)
  local cells = tonumber(call('HGET', keys.cells, '#c')) or 0
  stage('HSET', shard.meta, {'cells', (tonumber(meta.cells) or 0) - cells})
  stage('UNLINK', keys.cells, {keys.impressions, keys.rewards, keys.rows, keys.changes, keys.hours})
  stage('ZADD', shard.changed, {next_version(), args.name})
end
publish()
return {'done'}
