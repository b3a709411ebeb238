-- Joins a batch of events, and adds its sums once. Each of KEYS is an event's decision, impressions first.
-- ARGV has a value for each key: "EXPERIMENT\nARM" (a cell) for an impression, or the reward.
-- After those come the number of impressions, the prefix of the two hashes and the window in seconds.
-- A decision's key holds its cell, and once it has a reward, a tab and the best one. A reward that comes
-- before its impression has an empty cell.
local call, match, keys, values = redis.call, string.match, KEYS, ARGV
local impressions, prefix, window = tonumber(values[#keys + 1]), values[#keys + 2], values[#keys + 3]
local shown, earned = {}, {}

for i = 1, impressions do
  local cell = values[i]
  local stored = call('SET', keys[i], cell, 'NX', 'GET', 'EX', window)
  local early = stored and match(stored, '^\t(.*)')
  if early then
    call('SET', keys[i], cell .. stored, 'EX', window)
    earned[cell] = (earned[cell] or 0) + early
  end
  if early or not stored then shown[cell] = (shown[cell] or 0) + 1 end
end

for i = impressions + 1, #keys do
  local cell, best = match(call('GET', keys[i]) or '', '^([^\t]*)\t?(.*)')
  local gain = values[i] - (tonumber(best) or 0)
  if gain > 0 then
    if cell == '' then
      call('SET', keys[i], '\t' .. values[i], 'EX', window)
    else
      call('SET', keys[i], cell .. '\t' .. values[i], 'KEEPTTL')
      earned[cell] = (earned[cell] or 0) + gain
    end
  end
end

local function add(command, hash, sums)
  for cell, sum in pairs(sums) do
    local experiment, arm = match(cell, '^([^\n]*)\n(.*)')
    -- Redis formats a number slowly, and in a wide batch most sums are 1.
    call(command, hash .. experiment, arm, sum == 1 and '1' or sum)
  end
end
add('HINCRBY', prefix .. 'impressions:', shown)
add('HINCRBYFLOAT', prefix .. 'rewards:', earned)
