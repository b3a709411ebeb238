"""The Redis commands that the worker and its commands use, and whether this user may run them."""

from typing import Any

from worker.settings import Settings
from worker.store.shard import Shard

# With arguments of the right number and kind, since Redis checks a whole command. None stands for a key.
COMMANDS: dict[str, tuple[str | None, ...]] = {
    "EVAL": ("", "0"),
    "EVALSHA": ("", "0"),
    "INFO": (),
    "TIME": (),
    **dict.fromkeys(("EXISTS", "UNLINK", "HGETALL", "HLEN"), (None,)),
    **dict.fromkeys(("HGET", "HMGET", "HDEL", "HSCAN", "ZREM", "ZSCORE", "ZSCAN"), (None, "0")),
    **dict.fromkeys(("HSET", "HINCRBY", "ZADD", "ZRANGE", "ZCOUNT"), (None, "0", "0")),
}


def missing_commands(client: Any, settings: Settings) -> list[str]:
    shard = Shard(client, settings, 0, 1)
    commands = [
        [name, *(shard.keys["meta"] if each is None else each for each in rest)]
        for name, rest in COMMANDS.items()
    ]
    return [name.decode() for name in shard.run("rights", {"commands": commands})]
