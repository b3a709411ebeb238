#!lua flags=allow-oom
-- Replaces the store's settings if nobody has changed them meanwhile.
--#include base
if meta.format ~= FORMAT or meta.importing or (meta.settings or '{}') ~= args.expected then return {'stale'} end
stage('HSET', shard.meta, {'settings', args.settings, 'config', args.config})
publish()
return {'done'}
