#!lua flags=no-writes
-- For each {epoch, version} of an experiment, the rows written since; all of them if the epoch is over.
-- Stops after `args.limit` rows and those of the same version.
-- Each answer is {epoch, version reached, is more, fields, values}.
--#include base
-- A Redis that has just lost writes must not pass for one in which these experiments are empty.
if meta.born ~= args.born or tonumber(meta.version) < tonumber(args.version) then return {'stale'} end
local answers, room = {}, args.limit
for number, known in ipairs(args.experiments) do
  if room <= 0 then break end
  local keys = experiment_keys(number)
  local epoch = call('HGET', keys.cells, '#epoch') or ''
  local after = epoch == known[1] and known[2] or '0'
  local fields = call('ZRANGE', keys.changes, '(' .. after, '+inf', 'BYSCORE', 'LIMIT', 0, room)
  local reached = #fields > 0 and call('ZSCORE', keys.changes, fields[#fields]) or after
  local is_more = #fields == room
  if is_more then fields = call('ZRANGE', keys.changes, '(' .. after, reached, 'BYSCORE') end
  answers[number] = {epoch, reached, is_more and 1 or 0, table.concat(fields), hmget(keys.rows, fields)}
  room = room - #fields - 5
end
return answers
