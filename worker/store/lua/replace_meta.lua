#!lua
-- Replaces the shard's `meta` at once: a worker that found it missing would make a store of its own.
--#include base
local written, deleted = {}, {}
for field, value in pairs(args.meta) do append(written, field, value) end
for field in pairs(meta) do deleted[#deleted + 1] = field end
stage('HDEL', shard.meta, deleted)
stage('HSET', shard.meta, written)
version = max(version, tonumber(args.meta.version or 0))
publish()
