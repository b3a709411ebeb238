#!lua flags=allow-oom
-- Gives the shard those of the identity's fields that it lacks, unless it has another format.
--#include base
if meta.format and meta.format ~= FORMAT then return {'stale'} end
local written = {}
for field, value in pairs(args.identity) do
  if not meta[field] then append(written, field, value) end
end
if #written > 0 then
  append(written, 'config', args.config)
  stage('HSET', shard.meta, written)
  publish()
end
return {'done'}
