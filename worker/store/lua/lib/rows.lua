-- An experiment's rows. A field is a letter and two numbers; a value is doubles, or a cell's name:
--   n CELL 0      arm, segment and group, separated by the byte 255, which UTF-8 never uses
--   t CELL 0      impressions, reward sum, sum of squares
--   m CELL START  the same for one minute, then: joined impressions, and the sum and the sum of
--                 squares of their seconds into that minute
--   s CELL 0      selections, outstanding selections, their mark, when they were written
--   d BIN 0       rewarded decisions with that delay
--   h CELL START  like t, for one hour; these are in the `hours` hash, which few readers need
-- Each write to `rows` is noted in `changes`, from which readers take only what is new to them.
local function field_of(kind, first, second) return pack('<c1I4I4', kind, first, second or 0) end

local DOUBLES = {'<d', '<dd', '<ddd', '<dddd', '<ddddd', '<dddddd'}
local function numbers_of(value) return {unpack_struct(DOUBLES[#value / 8], value)} end

local function open_experiment(number, said)
  local experiment = experiment_keys(number)
  experiment.name, experiment.said = said.name, said
  experiment.row_sums, experiment.hour_sums, experiment.totals = {}, {}, {}
  experiment.new_rows, experiment.arm_of = {}, {}
  return experiment
end

local function add(sums, key, amounts, width)
  local sum = sums[key]
  if sum then
    for i = 1, width do sum[i] = sum[i] + amounts[i] end
  else
    sums[key] = {unpack(amounts, 1, width)}
  end
end

local function is_cut(experiment, start)
  for _, cut in ipairs(experiment.said.cuts) do
    if cut[1] <= start and start < cut[2] then return true end
  end
  return false
end

-- Adds to the bucket in which a minute of that age belongs, if any.
local function add_to_bucket(experiment, cell, start, amounts)
  if start > args.buckets.to then return end
  if start >= args.buckets.minutes_from then
    add(experiment.row_sums, field_of('m', cell, start), amounts, 6)
  elseif start >= args.buckets.hours_from then
    add(experiment.hour_sums, field_of('h', cell, start - start % 3600), amounts, 3)
  end
end

local function keys_of(map)
  local keys = {}
  for key in pairs(map) do keys[#keys + 1] = key end
  return keys
end

-- Appends to `written` each field of `sums`, and its stored value plus the sum.
local function added_to_stored(key, sums, written)
  local fields = keys_of(sums)
  for i, value in ipairs(hmget(key, fields)) do
    local sum = sums[fields[i]]
    if value then add(sums, fields[i], numbers_of(value), #sum) end
    append(written, fields[i], pack(DOUBLES[#sum], unpack(sum)))
  end
  return written
end

-- The two hashes by arm are for people and other programs; workers read the rows.
local function stage_arm_totals(experiment)
  local unnamed, fields = {}, {}
  for cell in pairs(experiment.totals) do
    if not experiment.arm_of[cell] then
      unnamed[#unnamed + 1], fields[#fields + 1] = cell, field_of('n', cell)
    end
  end
  for i, name in ipairs(hmget(experiment.rows, fields)) do
    experiment.arm_of[unnamed[i]] = string.match(name, '^[^\255]*')
  end
  local by_arm = {}
  for cell, total in pairs(experiment.totals) do add(by_arm, experiment.arm_of[cell], total, 2) end
  local arms = keys_of(by_arm)
  for column, key in ipairs({experiment.impressions, experiment.rewards}) do
    local written = {}
    for i, value in ipairs(hmget(key, arms)) do
      local amount = by_arm[arms[i]][column]
      if amount ~= 0 or not value then append(written, arms[i], (tonumber(value) or 0) + amount) end
    end
    stage('HSET', key, written)
  end
end

local changed_experiments = {}

local function stage_experiment(experiment)
  stage_arm_totals(experiment)
  for cell, total in pairs(experiment.totals) do experiment.row_sums[field_of('t', cell)] = total end
  stage('HSET', experiment.hours, added_to_stored(experiment.hours, experiment.hour_sums, {}))
  local rows, changes = added_to_stored(experiment.rows, experiment.row_sums, experiment.new_rows), {}
  for i = 1, #rows, 2 do append(changes, next_version(), rows[i]) end
  stage('HSET', experiment.rows, rows)
  stage('ZADD', experiment.changes, changes)
  if #rows > 0 then append(changed_experiments, next_version(), experiment.name) end
end

local function publish_experiments()
  stage('ZADD', shard.changed, changed_experiments)
  publish()
end
