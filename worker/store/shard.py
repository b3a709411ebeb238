"""One shard: the keys that one script may change together."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from redis.exceptions import NoScriptError

from worker.errors import UnavailableError
from worker.schema.batch import Position
from worker.settings import Settings
from worker.store.connection import reaching
from worker.store.keys import Keys
from worker.store.scripts import script


class StaleError(UnavailableError):
    """Redis does not stand where this process thought. Nothing was written: look again."""


class Shard:
    def __init__(self, client: Any, settings: Settings, index: int, of: int) -> None:
        self._client = client
        self.settings = settings
        self.index = index
        self.of = of
        self.keys = Keys(settings.namespace, index)

    def call(self, command: str, *arguments: Any, **options: Any) -> Any:
        with reaching(self.settings):
            return getattr(self._client, command)(*arguments, **options)

    def run(
        self, name: str, arguments: dict[str, Any], *blobs: bytes, experiments: Iterable[str] = ()
    ) -> Any:
        keys = self.keys.of_script(experiments)
        rest = (len(keys), *keys, msgspec.json.encode(arguments), *blobs)
        sha, source = script(name)
        with reaching(self.settings):
            try:
                reply = self._client.evalsha(sha, *rest)
            except NoScriptError:
                reply = self._client.eval(source, *rest)
        if reply == [b"stale"]:
            raise StaleError("Redis does not stand where it stood")
        return reply

    def read(self, kind: str) -> dict[str, str]:
        """One of the shard's small hashes."""
        return {key.decode(): value.decode() for key, value in self.call("hgetall", self.keys[kind]).items()}

    def scan(self, key: str, command: str = "hscan") -> Iterator[dict[bytes, Any]]:
        """A large hash or sorted set, in pages. A field may come twice."""
        cursor = None
        while cursor != 0:
            cursor, page = self.call(command, key, cursor or 0, count=1000)
            if page:
                yield dict(page)

    def positions(self) -> dict[str, Position]:
        return {key: Position.parse(text) for key, text in self.read("offsets").items()}

    def share(self, total: int) -> int:
        """This shard's part of a cap on the whole store, with room for the unevenness of hashing."""
        even = total / self.of
        return math.ceil(even + 4 * math.sqrt(even * (1 - 1 / self.of)))
