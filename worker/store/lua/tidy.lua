#!lua flags=allow-oom
-- One page of a pass over an experiment's time buckets: takes those in a cut out of the totals,
-- folds old minutes into hours, and drops old hours. Returns the cursor of the next page.
--#include writing
--#include rows
local said = args.experiment
if tonumber(call('HGET', shard.revisions, said.name) or 0) ~= said.revision then return {'redefined'} end

local experiment = open_experiment(1, said)
local key = experiment[args.key]
local page, deleted = call('HSCAN', key, args.cursor, 'COUNT', 500), {}
local seen = {} -- a scan may return a field twice
for i = 1, #page[2], 2 do
  local field = page[2][i]
  local kind, cell, start = unpack_struct('<c1I4I4', field)
  if (kind == 'm' or kind == 'h') and not seen[field] then
    seen[field] = true
    local sums = numbers_of(page[2][i + 1])
    if is_cut(experiment, start, kind == 'm' and 60 or 3600) then
      add(experiment.totals, cell, -sums[1], -sums[2], -sums[3])
      deleted[#deleted + 1] = field
    elseif start < (kind == 'm' and args.buckets.minutes_from or args.buckets.hours_from) then
      add_to_bucket(experiment, cell, start, sums)
      deleted[#deleted + 1] = field
    end
  end
end
stage('HDEL', key, deleted)
stage('ZREM', experiment.changes, deleted)
stage_experiment(experiment)

if page[1] == '0' and args.key == 'hours' then
  if call('HGET', experiment.cells, '#epoch') then
    stage('HSET', experiment.cells, {'#epoch', next_version()})
    append(changed_experiments, next_version(), said.name)
    stage('ZADD', shard.due, {redis_now + 3600, said.name})
  else
    stage('ZREM', shard.due, {said.name})
  end
end
publish_experiments()
return {'done', page[1]}
