"""Keeping consumers at work through rebalances, stalls and outages."""

import threading
import time
from collections.abc import Callable
from typing import Any

import structlog
from kafka import ConsumerRebalanceListener
from kafka.errors import InvalidSessionTimeoutError

from worker.errors import UnavailableError, UserError
from worker.kafka import session_timeouts
from worker.kafka.clients import KafkaError, UnreachableError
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
        # A rebalance may have to wait for a dead member's session to end.
        longer_by = consumer.config["session_timeout_ms"] - session_timeouts.SHORTEST_MS
        self._patience = STALL_SECONDS + max(longer_by, 0) / 1000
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
        if self._joining_since and time.monotonic() - self._joining_since > self._patience:
            raise RebuildError("the consumer cannot join its group", is_fault=True)
        return not self._joining_since or bool(self.consumer._coordinator.ensure_active_group(1000))


def keep_running(
    session: Callable[[], None],
    stop: threading.Event,
    slot: Slot,
    on_failure: tuple[str, int],
    only_for_kafka: bool = False,
) -> None:
    """Runs a session of Kafka clients again and again, and sets a column of the slot when one fails.

    With `only_for_kafka` the column is set only if the failure is Kafka's.
    """
    while not stop.is_set():
        try:
            session()
        except RebuildError as error:
            (log.error if error.is_fault else log.info)("Building the consumer anew", cause=str(error))
            slot["consumer_rebuilds"] += error.is_fault
        except UserError:
            raise
        except Exception as error:
            _log_failure(error)
            if isinstance(error, KafkaError | UnreachableError) or not only_for_kafka:
                slot[on_failure[0]] = on_failure[1]
            if isinstance(error, InvalidSessionTimeoutError):
                session_timeouts.try_another()
            stop.wait(0.5)


def _log_failure(error: Exception) -> None:
    if isinstance(error, InvalidSessionTimeoutError):
        log.warning("Kafka refuses the session timeout", if_it_lasts=session_timeouts.ADVICE)
    elif isinstance(error, KafkaError | UnreachableError):
        log.warning("Waiting for Kafka", cause=str(error))
    elif isinstance(error, UnavailableError):
        log.warning("Waiting for a server", cause=str(error))
    else:
        log.error("Starting again after an unexpected error", cause=repr(error), exc_info=error)
