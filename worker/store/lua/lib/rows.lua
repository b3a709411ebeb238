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

-- Redis would format a whole number like any other, which is slower.
local function digits(number)
  return number % 1 == 0 and math.abs(number) < 2 ^ 53 and string.format('%d', number) or number
end

local function open_experiment(number, said)
  local experiment = experiment_keys(number)
  experiment.name, experiment.said = said.name, said
  experiment.row_sums, experiment.hour_sums, experiment.totals = {}, {}, {}
  experiment.new_rows, experiment.arm_of = {}, {}
  return experiment
end

-- Adds three amounts to the sum under `key`.
local function add(sums, key, a, b, c)
  local sum = sums[key]
  if sum then
    sum[1], sum[2], sum[3] = sum[1] + a, sum[2] + b, sum[3] + c
  else
    sums[key] = {a, b, c}
  end
end

-- Whether a cut covers the whole bucket. An hour that is cut in part holds only the minutes that were not.
local function is_cut(experiment, start, width)
  for _, cut in ipairs(experiment.said.cuts) do
    if cut[1] <= start and start + width <= cut[2] then return true end
  end
  return false
end

-- Puts a minute's sums in the bucket where a minute of that age belongs, if any. Once for each minute.
local function add_to_bucket(experiment, cell, start, sums)
  local ages = args.buckets
  if start > ages.to then return end
  if start >= ages.minutes_from then
    experiment.row_sums[field_of('m', cell, start)] = sums
  elseif start >= ages.hours_from then
    add(experiment.hour_sums, field_of('h', cell, start - start % 3600), sums[1], sums[2], sums[3])
  end
end

local function keys_of(map)
  local keys, count = {}, 0
  for key in pairs(map) do
    count = count + 1
    keys[count] = key
  end
  return keys
end

-- Appends to `written` each field of `sums`, and its stored value plus the sum.
local function added_to_stored(key, sums, written)
  local fields, last = keys_of(sums), #written
  local stored = hmget(key, fields)
  for i = 1, #fields do
    local sum = sums[fields[i]]
    local width, a, b, c, d, e, f = #sum, unpack(sum)
    if stored[i] then
      local a0, b0, c0, d0, e0, f0 = unpack_struct(DOUBLES[width], stored[i])
      a = a + a0
      if b then b, c = b + b0, c + c0 end
      if d then d, e, f = d + d0, e + e0, f + f0 end
    end
    written[last + 2 * i - 1], written[last + 2 * i] = fields[i], pack(DOUBLES[width], a, b, c, d, e, f)
  end
  return written
end

-- The two hashes by arm are for people and other programs; workers read the rows.
local function stage_arm_totals(experiment)
  local arm_of, unnamed, fields = experiment.arm_of, {}, {}
  for cell in pairs(experiment.totals) do
    if not arm_of[cell] then unnamed[#unnamed + 1], fields[#fields + 1] = cell, field_of('n', cell) end
  end
  for i, name in ipairs(hmget(experiment.rows, fields)) do
    arm_of[unnamed[i]] = string.match(name, '^[^\255]*')
  end
  local shown, earned = {}, {}
  for cell, total in pairs(experiment.totals) do
    local arm = arm_of[cell]
    shown[arm] = (shown[arm] or 0) + total[1]
    if total[2] ~= 0 then earned[arm] = (earned[arm] or 0) + total[2] end
  end
  local function stage_sums(key, sums)
    local arms, written = keys_of(sums), {}
    local stored = hmget(key, arms)
    for i, arm in ipairs(arms) do
      if not stored[i] then earned[arm] = earned[arm] or 0 end -- a new arm goes into both hashes
      written[2 * i - 1], written[2 * i] = arm, digits((tonumber(stored[i]) or 0) + sums[arm])
    end
    stage('HSET', key, written)
  end
  stage_sums(experiment.impressions, shown)
  stage_sums(experiment.rewards, earned)
end

local changed_experiments = {}

local function stage_experiment(experiment)
  if next(experiment.totals) then stage_arm_totals(experiment) end
  for cell, total in pairs(experiment.totals) do experiment.row_sums[field_of('t', cell)] = total end
  if next(experiment.hour_sums) then
    stage('HSET', experiment.hours, added_to_stored(experiment.hours, experiment.hour_sums, {}))
  end
  local rows, changes = added_to_stored(experiment.rows, experiment.row_sums, experiment.new_rows), {}
  if #rows == 0 then return end
  local now = digits(next_version())
  for i = 1, #rows, 2 do changes[i], changes[i + 1] = now, rows[i] end
  stage('HSET', experiment.rows, rows)
  stage('ZADD', experiment.changes, changes)
  append(changed_experiments, now, experiment.name)
end

local function publish_experiments()
  stage('ZADD', shard.changed, changed_experiments)
  publish()
end
