#!lua
-- Adds a serving process's selections. Its flushes are numbered, so one that is sent twice counts once.
--#include writing
--#include rows
--#include cells
if tonumber(call('HGET', shard.flushes, args.writer) or 0) >= args.number then return {'done'} end
stage('HSET', shard.flushes, {args.writer, args.number})
stage('ZADD', shard.writers, {redis_now, args.writer})
local gone = call('ZRANGE', shard.writers, 0, redis_now - 7 * 86400, 'BYSCORE', 'LIMIT', 0, 10)
for _, writer in ipairs(gone) do
  if writer ~= args.writer then
    stage('HDEL', shard.flushes, {writer})
    stage('ZREM', shard.writers, {writer})
  end
end

local uncounted = 0
for number, said in ipairs(args.experiments) do
  local experiment, wanted, fields = open_experiment(number, said), {}, {}
  admit_all(experiment, function(want, cell)
    if cell then
      wanted[#wanted + 1], fields[#fields + 1] = want, field_of('s', cell)
    else
      uncounted = uncounted + want[5]
    end
  end)
  local rows = {}
  for i, value in ipairs(hmget(experiment.rows, fields)) do
    local row = rows[fields[i]] or value and numbers_of(value) or {0, 0, 0}
    local selections, seen_mark, impressions, settled = unpack(wanted[i], 5)
    -- The process has settled the outstanding selections it saw; that holds unless another did so first.
    if row[3] == seen_mark then row[2], row[3] = max(row[2] - settled, 0), impressions end
    rows[fields[i]] = {row[1] + selections, row[2] + selections, row[3]}
  end
  for field, row in pairs(rows) do
    append(experiment.new_rows, field, pack('<dddd', row[1], row[2], row[3], args.now))
  end
  stage_experiment(experiment)
end
add_counters({uncounted = uncounted})
publish_experiments()
return {'done'}
