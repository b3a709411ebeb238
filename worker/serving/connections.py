"""Bounds what the clients of one HTTP process can hold: connections, memory and time."""

import asyncio
import resource
from time import monotonic
from typing import Protocol

from worker.schema import limits

# A client that has owed bytes for this long is the first to lose its place to a new one.
_STALLED_SECONDS = 1.0


class Connection(Protocol):
    held_bytes: int  # of requests that are not answered yet, and of answers that the client has not read
    owes_request: bool  # the client has begun a request and not finished it, or has never sent one
    since: float  # when that request began, or else when the connection was last in use

    def expire(self, now: float) -> None:
        """Closes the connection if its time is up."""

    def evict(self, cause: str) -> None:
        """Closes the connection at once, and calls `Connections.remove`."""


class Connections:
    """Past a limit, old or large connections are closed and new ones are let in, so the probes are too."""

    def __init__(self) -> None:
        self._open: set[Connection] = set()
        self._most = min(limits.CONNECTIONS, _raise_file_limit() * 3 // 4)  # the rest is for Redis and Kafka
        self._held_bytes = 0

    def add(self, connection: Connection) -> None:
        if len(self._open) >= self._most:
            stalled = monotonic() - _STALLED_SECONDS
            by_claim = sorted(self._open, key=lambda c: (not (c.owes_request and c.since < stalled), c.since))
            for other in by_claim[: self._most // 16 + 1]:  # several, so that sorting is rare
                other.evict(f"the process has reached its limit of {self._most} connections")
        self._open.add(connection)

    def remove(self, connection: Connection) -> None:
        self.release(connection)
        self._open.discard(connection)

    def hold(self, connection: Connection, size: int) -> None:
        """This may evict the connection itself."""
        connection.held_bytes += size
        self._held_bytes += size
        if self._held_bytes > limits.HELD_BYTES:
            for other in sorted(self._open, key=lambda c: c.held_bytes, reverse=True):
                other.evict(f"unfinished calls have reached the limit of {limits.HELD_BYTES >> 20} MiB")
                if self._held_bytes <= limits.HELD_BYTES * 7 // 8:
                    break

    def release(self, connection: Connection) -> None:
        self._held_bytes -= connection.held_bytes
        connection.held_bytes = 0

    async def expire_forever(self) -> None:
        """One look each second costs less than a timer for each request."""
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for connection in list(self._open):
                connection.expire(now)


def _raise_file_limit() -> int:
    """The usual soft limit of 1,024 open files is only a default. Returns the limit that now holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.CONNECTIONS
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft
