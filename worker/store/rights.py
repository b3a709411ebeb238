"""The Redis commands that the worker and its commands use, and whether this user may run them."""

from typing import Any

import msgspec

from worker.settings import Settings
from worker.store.shard import Shard

Commands = dict[str, tuple[str | None, ...]]
# With arguments of the right number and kind, since Redis checks a whole command. None stands for a key.
COMMANDS: Commands = {
    "EVAL": ("", "0"),
    **dict.fromkeys(("INFO", "TIME", "MULTI", "EXEC", "UNWATCH"), ()),
    **dict.fromkeys(("WATCH", "UNLINK", "HGETALL", "HLEN"), (None,)),
    **dict.fromkeys(("HGET", "HMGET", "HDEL", "HSCAN"), (None, "0")),
    **dict.fromkeys(("HSET", "HINCRBY", "XRANGE"), (None, "0", "0")),
    "XADD": (None, "*", "0", "0"),
    "XTRIM": (None, "MINID", "0"),
}
_MISSING = """#!lua flags=no-writes
local missing = {}
for _, command in ipairs(cjson.decode(ARGV[1])) do
  if not redis.acl_check_cmd(unpack(command)) then missing[#missing + 1] = command[1] end
end
return missing"""


def missing_commands(client: Any, settings: Settings, needed: Commands = COMMANDS) -> list[str]:
    shard = Shard(client, settings, 0, 1)
    key = shard.keys["meta"]
    commands = [[name, *(key if each is None else each for each in rest)] for name, rest in needed.items()]
    return [name.decode() for name in shard.call("EVAL", _MISSING, 1, key, msgspec.json.encode(commands))]
