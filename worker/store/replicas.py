"""The ingest processes that are running, and how each reads events."""

import msgspec

from worker.schema.store_settings import Reading
from worker.store.shard import Shard

_LIFE_SECONDS = 20  # a process that has been silent for this long is taken to be gone


class _Entry(msgspec.Struct):
    seen_at: int  # by Redis's clock, which is the same for all replicas
    reading: Reading


class Replicas:
    def __init__(self, first_shard: Shard) -> None:
        self._shard, self._key = first_shard, first_shard.keys["replicas"]

    def running(self) -> dict[str, Reading]:
        """By the name of the process. It writes nothing."""
        return self._read(self._now())[0]

    def announce(self, name: str, reading: Reading) -> dict[str, Reading]:
        """Notes that this process is running, forgets those that are gone, and returns all that run."""
        now = self._now()
        self._shard.call("HSET", self._key, name, msgspec.json.encode(_Entry(now, reading)))
        running, gone = self._read(now)
        self.withdraw(*gone)
        return running

    def withdraw(self, *names: str) -> None:
        if names:
            self._shard.call("HDEL", self._key, *names)

    def _now(self) -> int:
        return int(self._shard.call("TIME")[0])

    def _read(self, now: int) -> tuple[dict[str, Reading], list[str]]:
        running, gone = {}, []
        for name, text in self._shard.read("replicas").items():
            entry = msgspec.json.decode(text, type=_Entry)
            if now - entry.seen_at <= _LIFE_SECONDS:
                running[name] = entry.reading
            else:
                gone.append(name)
        return running, gone
