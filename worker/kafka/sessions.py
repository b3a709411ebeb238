"""Keeping consumers at work through rebalances, stalls and outages."""

import threading
import time
from collections.abc import Callable
from typing import Any

import structlog
from kafka import ConsumerRebalanceListener

from worker.errors import UnavailableError, UserError
from worker.kafka.clients import KafkaError
from worker.telemetry.board import Slot

log = structlog.get_logger()
# A consumer that has lag and makes no progress for this long is built anew.
STALL_SECONDS = 20


class RebuildError(Exception):
    """The clients must be built anew: for a fault, or for a change such as a new topic."""

    def __init__(self, message: str, is_fault: bool = False) -> None:
        super().__init__(message)
        self.is_fault = is_fault


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    """Sees a consumer through its group's rebalances. The two callbacks run on the consumer's I/O thread."""

    def __init__(self, consumer: Any, topics: list[str]) -> None:
        self.consumer, self.has_joined = consumer, False
        self._joining_since: float | None = time.monotonic()
        consumer.subscribe(topics, listener=self)

    def on_partitions_revoked(self, revoked: Any) -> None:
        self._joining_since = self._joining_since or time.monotonic()
        # kafka-python forgets a rejoin that it began for new metadata, if a poll ends before the rejoin does.
        self.consumer._coordinator.request_rejoin()

    def on_partitions_assigned(self, assigned: Any) -> None:
        self._joining_since, self.has_joined = None, True

    def settle(self) -> bool:
        """False while a rebalance goes on: then call again at once, and do nothing else.

        kafka-python drops an assignment that comes while nobody waits for it, and has the group start over.
        """
        if self._joining_since and time.monotonic() - self._joining_since > STALL_SECONDS:
            raise RebuildError("the consumer cannot join its group", is_fault=True)
        return not self._joining_since or bool(self.consumer._coordinator.ensure_active_group(1000))


def keep_running(
    session: Callable[[], None], stop: threading.Event, slot: Slot, on_failure: tuple[str, int]
) -> None:
    """Runs a session of Kafka clients again and again, and sets a column of the slot when one fails."""
    while not stop.is_set():
        try:
            session()
        except RebuildError as error:
            (log.error if error.is_fault else log.info)("Building the consumer anew", cause=str(error))
            slot["consumer_rebuilds"] += error.is_fault
        except UserError:
            raise
        except Exception as error:
            is_known = isinstance(error, KafkaError | UnavailableError)
            log.warning("Waiting for Kafka", cause=str(error), exc_info=not is_known)
            slot[on_failure[0]] = on_failure[1]
            stop.wait(0.5)
