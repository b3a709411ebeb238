"""One writer at a time for a shard, and its transactions.

The lease is a token in a Redis key. Its holder WATCHes that key, so once anybody takes the lease away, or
Redis is emptied, the holder's transaction is refused. Safety therefore rests on no clock: time only says
when a waiting process may take the lease from one that seems to be dead.
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import redis

from worker.errors import UnavailableError
from worker.store.session import Command, Session, StaleError, compare_and_write, new_token, text_hash
from worker.store.shard import Shard

PATIENCE = 3.0
_TERM = 2
_LONGEST_PAUSE = 0.02
_UNREACHABLE = (redis.ConnectionError, redis.TimeoutError, OSError)


class BusyError(UnavailableError):
    """Another process has the lease."""


class Lease:
    """Read through `session`, add to `writes`, and `commit`; as often as needed."""

    def __init__(self, session: Session, term: int, even_if_full: bool) -> None:
        self.session, self.keys = session, session.keys
        self.writes: list[Command] = []
        # The shard's `meta` and Redis's clock, as of the last commit.
        self.meta: dict[str, str] = {}
        self.now = 0.0
        self._key, self._term, self._even_if_full = session.keys["lease"], term, even_if_full
        self.id = self._token = new_token()

    def commit(self) -> None:
        """Makes all the writes or none, and starts a new term. Raises StaleError if the lease was lost."""
        writes, self.writes = [*self.writes, self.session.touch()], []
        held, renewal = self._token, self._renewal()
        commands: list[Command]
        if self._even_if_full:  # a full Redis refuses any MULTI; a script is slower, but may be let through
            commands = [compare_and_write([(self._key, "holder", held)], [*writes, renewal], True)]
        else:
            commands = [("MULTI",), *writes, renewal, ("EXEC",)]
        # If the lease is gone by now, the writes may have been made all the same. The caller looks again.
        if self._send(commands) != self._token:
            raise StaleError("another process has taken over the shard")

    def take(self, holder: str) -> str | None:
        """Takes the lease if `holder` has it ("" for nobody). Returns None if so, else who has it."""
        found = self._send([compare_and_write([(self._key, "holder", holder)], [self._renewal()], True)])
        return None if found == self._token else found

    def release(self) -> None:
        self.session.pipeline(("UNWATCH",), _release(self._key, self._token))

    def _renewal(self) -> Command:
        """The token changes with each commit, so a Redis that has lost a commit has lost the lease too."""
        self._token = f"{self.id} {new_token()} {self._term}"
        return ("HSET", self._key, "holder", self._token)

    def _send(self, commands: list[Command]) -> str:
        """Sends the commands, watches the lease anew, and returns who has it."""
        *_, holder, meta, (seconds, microseconds) = self.session.pipeline(
            *commands,
            ("UNWATCH",),
            ("WATCH", self._key),
            ("HGET", self._key, "holder"),
            ("HGETALL", self.keys["meta"]),
            ("TIME",),
        )
        self.meta, self.now = text_hash(meta), int(seconds) + int(microseconds) / 1e6
        return str((holder or b"").decode())


@contextmanager
def leased(
    shard: Shard, patience: float = PATIENCE, term: int = _TERM, even_if_full: bool = False
) -> Iterator[Lease]:
    """Waits up to `patience` seconds for the lease. Others then wait `term` seconds for each commit."""
    lease = None
    try:
        with shard.session() as session:
            lease = Lease(session, term, even_if_full)
            _acquire(lease, shard, time.monotonic() + patience)
            yield lease
            lease.release()
    except BaseException as error:
        if lease and not isinstance(error, BusyError):
            _give_back(shard, lease.id, is_reachable=not isinstance(error.__cause__, _UNREACHABLE))
        raise


def _give_back(shard: Shard, lease_id: str, is_reachable: bool) -> None:
    """After a failure, when neither the connection nor the last token can be relied on."""
    shard.abandoned_lease = lease_id
    if is_reachable:
        with suppress(UnavailableError), shard.session() as session:
            key = session.keys["lease"]
            if (holder := (session.call("HGET", key, "holder") or b"").decode()).startswith(lease_id):
                session.call(*_release(key, holder))


def _release(key: str, token: str) -> Command:
    return compare_and_write([(key, "holder", token)], [("UNLINK", key)], even_if_full=True)


def _acquire(lease: Lease, shard: Shard, deadline: float) -> None:
    expected = ""
    while (holder := lease.take(expected)) is not None:
        expected = holder if not holder or _is_over(shard, holder) else ""
        if holder != expected:
            if time.monotonic() > deadline:
                raise BusyError("another process holds the store, such as an export")
            time.sleep(random.uniform(0, _LONGEST_PAUSE))


def _is_over(shard: Shard, holder: str) -> bool:
    if holder != shard.lease_holder[0]:
        shard.lease_holder = (holder, time.monotonic())
    lease_id, _, term = holder.split()
    return lease_id == shard.abandoned_lease or time.monotonic() - shard.lease_holder[1] > int(term)
