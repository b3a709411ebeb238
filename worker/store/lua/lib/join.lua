-- The join. What a decision counts for is a function of its marks alone, so the order in which they
-- came cannot matter: a new mark takes back what the old ones counted and counts them all afresh.
-- Marks are pairs in one flat list, in order of time: (2 * ms, cell) for an impression and
-- (2 * ms + 1, reward) for a reward. They are stored with times relative to the entry's stamp.
-- A report without a usable timestamp has the time 0, and is within the window of every other.
local find, sub, char, log, abs = string.find, string.sub, string.char, math.log, math.abs
local pack_marks, unpack_marks = cmsgpack.pack, cmsgpack.unpack
local WINDOW, MOST_MARKS, DELAY_BINS, LOG_2 = 2 * args.window_ms, 12, 48, log(2)
local DATED = 2 -- the least mark that has a time
local duplicates, conflicts, waiting = 0, 0, 0

local function minutes_of(experiment, cell)
  local minutes = experiment.minutes[cell] or {}
  experiment.minutes[cell] = minutes
  return minutes
end

local function sums_of(experiment, cell, at)
  local minutes, start = minutes_of(experiment, cell), (at - at % 120000) / 2000
  local sums = minutes[start] or {0, 0, 0, 0, 0, 0}
  minutes[start] = sums
  return sums
end

local function count_impression(experiment, cell, at, sign)
  local sums, seconds = sums_of(experiment, cell, at), at % 120000 / 2000
  sums[1], sums[4] = sums[1] + sign, sums[4] + sign
  sums[5], sums[6] = sums[5] + sign * seconds, sums[6] + sign * seconds * seconds
end

local function count_reward(experiment, sums, reward, delay, sign)
  sums[2], sums[3] = sums[2] + sign * reward, sums[3] + sign * reward * reward
  -- A few seconds are the pipeline's own delay, and too few to mislead a policy.
  local bin = delay < 8 and 0 or min(floor(2 * log(delay) / LOG_2) + 1, DELAY_BINS - 1)
  experiment.delays[bin] = (experiment.delays[bin] or 0) + sign
end

-- The earliest impression opens the window; one after the window opens another. A reward goes to the
-- earliest that is near enough. Returns 1 if a reward is left over, and notes in `used` what counted.
local function count_marks(experiment, marks, sign, with_impressions, used)
  local last, closes, next_mark, unmatched = #marks, -1, 1, 0
  for i = 1, last, 2 do
    local at = marks[i]
    if at % 2 == 0 and at > closes then
      closes = at < DATED and math.huge or at + WINDOW + 1
      local best
      while next_mark <= last and marks[next_mark] <= closes do
        if marks[next_mark] % 2 == 1 then
          if marks[next_mark] < at - WINDOW and marks[next_mark] >= DATED then
            unmatched = 1
          elseif not best or marks[next_mark + 1] > marks[best + 1] then
            best = next_mark
          end
        end
        next_mark = next_mark + 2
      end
      if with_impressions then count_impression(experiment, marks[i + 1], at, sign) end
      if best and marks[best + 1] ~= 0 then
        local sums = sums_of(experiment, marks[i + 1], at)
        local delay = at < DATED and 0 or (marks[best] - 1 - at) / 2000
        count_reward(experiment, sums, marks[best + 1], delay, sign)
      end
      if used then used[i], used[best or i] = true, true end
    end
  end
  return next_mark <= last and 1 or unmatched
end

-- An id that is reported without end must not grow without end. Forgets a repeated impression, else
-- the smallest reward that does not count, else the oldest mark.
local function forget_one(marks, used)
  local chosen, lowest = 1, math.huge
  for i = 1, #marks, 2 do
    local worth = marks[i] % 2 == 0 and -math.huge or marks[i + 1]
    if not used[i] and worth < lowest then chosen, lowest = i, worth end
  end
  table.remove(marks, chosen)
  table.remove(marks, chosen)
end

-- Returns the bucket with one more mark in the entry that starts at `from`.
local function revise(experiment, bucket, from, stamp, at, value)
  local old_stamp, was_unmatched, length = unpack_struct('<I4BB', bucket, from + 8)
  local after = from + HEAD + length
  local marks = {unpack_marks(sub(bucket, from + HEAD, after - 1))}
  local twin, place, is_impression = nil, #marks + 1, at % 2 == 0
  if is_impression then count_impression(experiment, value, at, -1) end -- it came counted as new
  for i = #marks - 1, 1, -2 do
    local other = marks[i] + old_stamp * 2000
    marks[i] = other
    if other > at then place = i end
    if other % 2 == at % 2 and (abs(other - at) <= WINDOW or min(other, at) < DATED) then twin = i end
  end
  if twin and is_impression and marks[twin + 1] ~= value then
    conflicts, value = conflicts + 1, marks[twin + 1]
  elseif twin then
    duplicates = duplicates + 1
  end
  count_marks(experiment, marks, -1, is_impression)
  for i = #marks, place, -1 do marks[i + 2] = marks[i] end
  marks[place], marks[place + 1] = at, value
  local used = #marks > 2 * MOST_MARKS and {}
  local unmatched = count_marks(experiment, marks, 1, is_impression, used)
  if used then forget_one(marks, used) end
  waiting, stamp = waiting + unmatched - was_unmatched, max(stamp, old_stamp)
  for i = 1, #marks, 2 do marks[i] = marks[i] - stamp * 2000 end
  local body = pack_marks(unpack(marks))
  local head = pack('<I4BB', stamp, unmatched, #body)
  return sub(bucket, 1, from + 7) .. head .. body .. sub(bucket, after)
end

-- Joins a batch of packed events. `cells[n]` is {experiment, cell number} for an event's n.
local function join(events, cells)
  local STRIDE, slots, slot_of, fields, count = 32, {}, {}, {}, 0
  for i = 1, #events / STRIDE do
    local bucket = bucket_of((unpack_struct('<I4', events, (i - 1) * STRIDE + 1)))
    local slot = slot_of[bucket]
    if not slot then
      count = count + 1
      slot, slot_of[bucket], fields[count] = count, count, pack('<I4', bucket)
    end
    slots[i] = slot
  end
  local buckets = hmget(shard.joins, fields)
  for i = 1, #slots do
    local id, stamp, number, at, value = unpack_struct('<c8I4I4dd', events, (i - 1) * STRIDE + 1)
    local slot, cell, is_reward = slots[i], cells[number], at % 2
    if is_reward == 0 then value = cell[2] end
    local bucket = buckets[slot] or ''
    local from = find(bucket, id, 1, true)
    if from then
      buckets[slot] = revise(cell[1], bucket, from, stamp, at, value)
    else
      local body = pack_marks(at - stamp * 2000, value)
      buckets[slot] = bucket .. id .. pack('<I4BB', stamp, is_reward, #body) .. body
      entries, waiting = entries + 1, waiting + is_reward
    end
  end
  local written = {}
  for slot = 1, count do written[2 * slot - 1], written[2 * slot] = fields[slot], buckets[slot] end
  stage('HSET', shard.joins, written)
  if count > 0 then stage('HSET', shard.meta, {'entries', entries}) end
end
