#!lua flags=no-writes
-- Which of these commands the user may not run.
local missing = {}
for _, command in ipairs(cjson.decode(ARGV[1]).commands) do
  if not redis.acl_check_cmd(unpack(command)) then missing[#missing + 1] = command[1] end
end
return missing
