-- One event: experiment, timestamp, then an arm, or '' and a reward.
-- A decision's key holds {arm, time, best reward}; before its impression, {false, time, reward, ...}.
local WINDOW = 3600000
local experiment, at, arm, reward = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local stored = redis.call('GET', KEYS[1])
local decision, gain = stored and cmsgpack.unpack(stored) or {false}, 0
if not reward then
  if decision[1] then return end
  for i = 2, #decision, 2 do
    if math.abs(decision[i] - at) <= WINDOW then gain = math.max(gain, decision[i + 1]) end
  end
  decision = {arm, at, gain}
  redis.call('HINCRBY', PREFIX .. 'impressions:' .. experiment, arm, '1')
elseif not decision[1] then
  decision[#decision + 1], decision[#decision + 2] = at, reward
elseif math.abs(at - decision[2]) <= WINDOW and reward > decision[3] then
  gain, decision[3] = reward - decision[3], reward
else
  return
end
if gain > 0 then redis.call('HINCRBYFLOAT', PREFIX .. 'rewards:' .. experiment, decision[1], gain) end
redis.call('SET', KEYS[1], cmsgpack.pack(decision), 'EX', '7200')
