"""Noticing that replicas read events differently, so that counts would depend on who has which partition."""

import secrets
import socket
import time
from contextlib import suppress

import structlog

from worker.errors import UnavailableError
from worker.schema.store_settings import Reading, disagreements
from worker.store.replicas import Replicas
from worker.telemetry.board import Slot

log = structlog.get_logger()
_INTERVAL = 2.0


class Agreement:
    """Compares one ingest process's topics and mapping with those of the others that are running."""

    def __init__(self, replicas: Replicas, reading: Reading, slot: Slot) -> None:
        self._replicas, self._reading, self._slot = replicas, reading, slot
        self._name = f"{socket.gethostname()}:{secrets.token_hex(3)}"
        self._due = 0.0
        self._differing: list[str] = []

    def check(self) -> None:
        """Call it often: it asks Redis only now and then."""
        if time.monotonic() < self._due or self._slot["ingest_blocked"]:
            return
        self._due = time.monotonic() + _INTERVAL
        try:
            running = self._replicas.announce(self._name, self._reading)
        except UnavailableError:
            return  # ingest itself says why it waits for Redis
        differing = disagreements(running.values())
        for setting in Reading.__struct_fields__:
            self._slot[f"differs:{setting}"] = setting in differing
        if differing and differing != self._differing:
            others = sorted(name for name, reading in running.items() if reading != self._reading)
            log.warning("Other replicas read events differently", settings=differing, replicas=others)
        self._differing = differing

    def close(self) -> None:
        with suppress(UnavailableError):
            self._replicas.withdraw(self._name)
