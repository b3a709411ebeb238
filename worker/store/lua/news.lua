#!lua flags=no-writes
-- What a reader needs to know of the shard, if anything has happened since version `args.after`.
--#include base
if meta.version == args.after then return {} end
return {
  cjson.encode({meta, hgetall(shard.offsets), hgetall(shard.counters)}),
  call('ZRANGE', shard.changed, '(' .. args.after, '+inf', 'BYSCORE'),
  call('ZCOUNT', shard.writers, redis_now - 5, '+inf'),
}
