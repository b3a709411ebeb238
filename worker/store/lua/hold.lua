#!lua flags=allow-oom
-- Keeps every script from writing for some seconds, so that an export sees one moment. Returns the version.
--#include base
if tonumber(meta.hold or 0) > redis_now and meta.holder ~= args.holder then
  return redis.error_reply('HELD another export or an import is under way')
end
stage('HSET', shard.meta, {'hold', redis_now + args.seconds, 'holder', args.holder})
commit()
return meta.version
