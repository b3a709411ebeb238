#!lua flags=allow-oom
-- One bounded step of the join table's upkeep: grows or shrinks it, and frees entries that no
-- unread record can need. It runs on a full Redis too, since it is what makes room.
--#include writing
--#include table
local LOAD, STEP, PASSES_A_WINDOW = 12, 400, 4
local sub = string.sub

-- As `is_same_topic` in schema/batch.py.
local function is_same_topic(first, second)
  local function without_topic(id) return (string.gsub(id, '[^/]*$', 'None', 1)) end
  return first == second or first == without_topic(second) or second == without_topic(first)
end

-- The slowest partition's clock. One that is unread, or of a topic since made anew, holds all back.
local watermark = math.huge
for i, position in ipairs(hmget(shard.offsets, args.partitions)) do
  local topic_id, clock = string.match(position or '', '^(%S+) .* (%d+)$')
  watermark = min(watermark, topic_id and is_same_topic(topic_id, args.topic_ids[i]) and tonumber(clock) or 0)
end
local horizon = max(watermark - args.window - args.grace, 0)
-- Old records may be a backfill whose other half is still being written: keep them while that is cheap.
if entries <= args.spare_entries and redis_now < tonumber(meta.backlog or 0) + args.window then horizon = 0 end

local buckets, listed = {}, {}
local function visit(bucket)
  if not listed[bucket] then listed[bucket], buckets[#buckets + 1] = {}, bucket end
end

while #buckets < STEP and entries > size * LOAD do
  visit(size - half)
  visit(size)
  size = size + 1
  half = half_of(size)
end
while #buckets < STEP and size > SMALLEST and entries < size * LOAD * 0.75 do
  size = size - 1
  half = half_of(size)
  visit(size)
  visit(size - half)
end

-- The sweep owes a pass over the table for each quarter of a window that the horizon moves.
local swept, cursor = tonumber(meta.swept) or 0, tonumber(meta.cursor) or 0
local owed = (tonumber(meta.owed) or 0) + size * max(horizon - swept, 0) * PASSES_A_WINDOW / args.window
owed = entries > 0 and min(owed, size) or 0
while #buckets < STEP and owed >= 1 and horizon > 0 do
  cursor, owed = (cursor + 1) % size, owed - 1
  visit(cursor)
end

-- Files each entry of the visited buckets where it now belongs, moving runs of neighbours at once.
local fields, expired_unmatched = {}, 0
for i, bucket in ipairs(buckets) do fields[i] = pack('<I4', bucket) end
local stored = hmget(shard.joins, fields)
for i, text in ipairs(stored) do
  local run, run_home, from, last = 1, false, 1, text and #text or 0
  while from <= last do
    local hash, stamp, unmatched, length = unpack_struct('<I4xxxxI4BB', text, from)
    local home = stamp >= horizon and listed[bucket_of(hash)]
    if not home then entries, expired_unmatched = entries - 1, expired_unmatched + unmatched end
    if home ~= run_home then
      if run_home then run_home[#run_home + 1] = sub(text, run, from - 1) end
      run, run_home = from, home
    end
    from = from + HEAD + length
  end
  if run_home then run_home[#run_home + 1] = run == 1 and text or sub(text, run) end
end

local written, deleted = {}, {}
for i, bucket in ipairs(buckets) do
  local runs = listed[bucket]
  local text = #runs == 1 and runs[1] or table.concat(runs)
  if text == '' then
    deleted[#deleted + 1] = fields[i]
  elseif text ~= stored[i] then
    append(written, fields[i], text)
  end
end
stage('HSET', shard.joins, written)
stage('HDEL', shard.joins, deleted)
stage('HSET', shard.meta, {'size', size, 'entries', entries, 'swept', horizon, 'cursor', cursor, 'owed', owed})
stage('HSET', shard.meta, {'topics', args.topics, 'watermark', watermark})
add_counters({unmatched = expired_unmatched, waiting = -expired_unmatched})
publish()
return {#buckets >= STEP and 'more' or 'done'}
