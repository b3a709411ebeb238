"""One shard: the keys that one transaction may change together."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from worker.schema.batch import Position, parse_positions
from worker.settings import Settings
from worker.store.connection import connection_for
from worker.store.keys import Keys, spread_tag
from worker.store.session import Session


class Shard:
    def __init__(self, client: Any, settings: Settings, index: int, of: int, is_spread: bool = False) -> None:
        self._client = client
        self.settings = settings
        self.index = index
        self.of = of
        self.keys = Keys(settings.namespace, spread_tag(index, of) if is_spread else str(index))
        # Who was last seen to hold the lease, and since when by this process's clock.
        self.lease_holder = ("", 0.0)
        # The id of a lease that this process could not give back. It need not wait for that one.
        self.abandoned_lease = ""

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Raises UnavailableError for any failure of Redis inside it."""
        with connection_for(self._client, self.settings, self.keys.marker) as connection:
            yield Session(connection, self.keys)

    def call(self, *command: Any) -> Any:
        with self.session() as session:
            return session.call(*command)

    def read(self, kind: str) -> dict[str, str]:
        with self.session() as session:
            return session.read(kind)

    def positions(self) -> dict[str, Position]:
        return parse_positions(self.read("offsets"))

    def share(self, total: int) -> int:
        """This shard's part of a cap on the whole store, with room for the unevenness of hashing."""
        even = total / self.of
        return math.ceil(even + 4 * math.sqrt(even * (1 - 1 / self.of)))
