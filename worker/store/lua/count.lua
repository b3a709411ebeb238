#!lua
-- Counts one batch, and moves join state, counts and offsets together or not at all.
-- ARGV[2] holds the joined events, and ARGV[3] the sums of all impressions and of the plain rewards,
-- packed as `counting.py` has them.
--#include writing
--#include rows
--#include cells
--#include table
--#include join
if meta.config ~= args.config then return {'redefined'} end

-- Each swap is {field, expected, new}. This one comparison stops a call that is sent twice,
-- a consumer that has lost its partition, and a batch that follows one which Redis has lost.
for _, kind in ipairs({'offsets', 'refused'}) do
  local fields, written, deleted = {}, {}, {}
  for i, swap in ipairs(args[kind]) do fields[i] = swap[1] end
  for i, stored in ipairs(hmget(shard[kind], fields)) do
    local swap = args[kind][i]
    if (stored or '') ~= swap[2] then return {'stale'} end
    if swap[3] == '' then deleted[#deleted + 1] = swap[1] else append(written, swap[1], swap[3]) end
  end
  stage('HSET', shard[kind], written)
  stage('HDEL', shard[kind], deleted)
end

local experiments, cells, capped, unsegmented = {}, {}, {'capped'}, 0
for number, said in ipairs(args.experiments) do
  local experiment = open_experiment(number, said)
  experiment.minutes, experiment.delays = {}, {}
  experiments[number] = experiment
  cells[said.number] = {experiment}
  admit_all(experiment, function(want, cell, cap)
    cells[want[5]] = {experiment, cell}
    if not cell then append(capped, want[5], cap) elseif cap then unsegmented = unsegmented + want[6] end
  end)
end
-- The caller sends these events to the dead letters, and then the batch again without them.
if #capped > 1 then return capped end

for from = 1, #ARGV[3], 60 do
  local number, start, a, b, c, d, e, f = unpack_struct('<I4ddddddd', ARGV[3], from)
  local minutes = minutes_of(cells[number][1], cells[number][2])
  local sum = minutes[start] -- events whose segments were dropped share a cell
  if sum then a, b, c, d, e, f = a + sum[1], b + sum[2], c + sum[3], d + sum[4], e + sum[5], f + sum[6] end
  minutes[start] = {a, b, c, d, e, f}
end
join(ARGV[2], cells)

for _, experiment in ipairs(experiments) do
  for cell, minutes in pairs(experiment.minutes) do
    for start, sums in pairs(minutes) do
      if not is_cut(experiment, start, 60) then
        add(experiment.totals, cell, sums[1], sums[2], sums[3])
        add_to_bucket(experiment, cell, start, sums)
      end
    end
  end
  for bin, count in pairs(experiment.delays) do experiment.row_sums[field_of('d', bin)] = {count} end
  if next(experiment.totals) then
    -- Readers see hours only when they start over, which they do after each tidying.
    local wait = next(experiment.hour_sums) and 10 or 3600
    stage('ZADD', shard.due, {'LT', digits(redis_now + wait), experiment.name})
  end
  stage_experiment(experiment)
end

if args.is_backlog then stage('HSET', shard.meta, {'backlog', redis_now}) end
add_counters(args.counters)
add_counters({duplicates = duplicates, conflicts = conflicts, waiting = waiting, unsegmented = unsegmented})
publish_experiments()
return {'done', unsegmented}
