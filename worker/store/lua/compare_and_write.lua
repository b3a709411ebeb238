-- Runs the commands that it is given, if some hash fields hold what the caller expects. Returns 1 if so.
-- ARGV is the number of conditions; each as key, field and value ("" for none); then each command as its
-- number of words and the words. A key is given as its position in KEYS.
local at = 2
for _ = 1, tonumber(ARGV[1]) do
  local found = redis.call('HGET', KEYS[tonumber(ARGV[at])], ARGV[at + 1])
  if (found or '') ~= ARGV[at + 2] then return 0 end
  at = at + 3
end

-- Redis keeps the writes of a script that fails, so the rights to all are checked before the first.
local commands = {}
while at <= #ARGV do
  local length = tonumber(ARGV[at])
  local command = {unpack(ARGV, at + 1, at + length)}
  command[2] = KEYS[tonumber(command[2])]
  if not redis.acl_check_cmd(unpack(command)) then
    return redis.error_reply('NOPERM this user may not run ' .. command[1])
  end
  commands[#commands + 1], at = command, at + length + 1
end
for _, command in ipairs(commands) do redis.call(unpack(command)) end
return 1
