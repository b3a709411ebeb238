"""One thread of each worker keeps the store and the experiments topic level, and tells of what is at risk."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import structlog
from kafka.errors import TopicAuthorizationFailedError

from worker import kafka
from worker.backup.exchange import Exchange
from worker.backup.topic import ExperimentsTopic, MissingTopicError
from worker.errors import UnavailableError, UserError
from worker.schema.definitions import Definition
from worker.settings import Settings
from worker.store.startup import apply_file
from worker.store.store import Store
from worker.telemetry.board import RISKS, Slot

log = structlog.get_logger()
# How long selection waits for the topic at the start. An empty store has surely lost whatever the topic
# holds, so it sits out a broker's failover. Any other has at most lost its newest changes.
_EMPTY_PATIENCE, _PATIENCE = 15.0, 5.0
_TICK, _LOOK_SECONDS, _CONFIG_SECONDS, _RETRY_SECONDS, _LAST_COPY_SECONDS = 0.1, 5.0, 60.0, 0.5, 3.0


class Keeper:
    def __init__(self, slot: Slot, stop: threading.Event, definitions: dict[str, Definition]) -> None:
        self._slot, self._stop, self._definitions = slot, stop, definitions
        self._may_select, self._is_closing = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._has_read = False

    def start(self, store: Store) -> None:
        """Returns once the store has got back what it lacked, or there is no use in waiting for that."""
        self._store, self._exchange = store, Exchange(store)
        self._exchange.look_at_store()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        deadline = time.monotonic() + (_EMPTY_PATIENCE if self._exchange.is_unread else _PATIENCE)
        while not self._may_select.wait(_TICK) and not self._stop.is_set():
            if time.monotonic() > deadline:
                log.warning("Starting without the experiments topic: a paused arm may be served")
                self._may_select.set()

    def close(self) -> None:
        """Gives the last changes a moment to reach the topic."""
        self._is_closing.set()
        if self._thread and not self._slot["at_risk:unreachable"]:
            self._thread.join(_LAST_COPY_SECONDS)

    def _run(self) -> None:
        while not self._is_closing.is_set():
            pause = _LOOK_SECONDS
            try:
                with closing(ExperimentsTopic(self._store.settings)) as topic:
                    self._follow(topic)
            except (TopicAuthorizationFailedError, MissingTopicError) as error:
                self._tell("missing" if isinstance(error, MissingTopicError) else "refused", error)
                self._release()
            except (kafka.KafkaError, UnavailableError, UserError) as error:
                self._tell("unreachable", error)
                pause = _RETRY_SECONDS
                if not self._exchange.is_unread:
                    self._may_select.set()
            except Exception as error:
                log.exception("Copying to the experiments topic failed unexpectedly")
                self._tell("unreachable", error)
                self._release()
            self._is_closing.wait(pause)

    def _follow(self, topic: ExperimentsTopic) -> None:
        exchange, config_due, may_lose = self._exchange, 0.0, False
        while True:
            is_late = not self._has_read and exchange.is_unread and self._may_select.is_set()
            exchange.restore(topic)
            if is_late:
                self._apply_file_again()
            self._has_read = True
            self._release()
            may_write = exchange.copy(topic)
            if time.monotonic() > config_due or may_lose:
                config_due, may_lose = time.monotonic() + _CONFIG_SECONDS, topic.may_lose_records()
            self._tell("not_owner" if not may_write else "not_compacted" if may_lose else None)
            if not self._wait_for_news(topic.rest):
                return

    def _wait_for_news(self, if_idle: Callable[[], None]) -> bool:
        """False if the worker is stopping, and nothing is left to copy."""
        due = time.monotonic() + _LOOK_SECONDS
        while not self._is_closing.wait(_TICK):
            if self._exchange.has_news():
                return True
            if time.monotonic() > due:
                if_idle()
                return True
        with suppress(UnavailableError):  # another process may have made the last change
            for catalog in self._store.catalogs:
                catalog.sync()
        return self._exchange.has_news()

    def _apply_file_again(self) -> None:
        """It was applied to an empty store, where it gives way to all that the topic has now brought back."""
        try:
            apply_file(self._store, self._definitions)
        except UserError as error:
            log.error("The experiments file was not applied", cause=str(error))

    def _release(self) -> None:
        self._slot["restored"] = True
        self._may_select.set()

    def _tell(self, risk: str | None, error: Exception | None = None) -> None:
        if risk and (error or not self._slot[f"at_risk:{risk}"]):
            cause = {"cause": str(error)} if error else {}
            log.warning(
                "Changes to experiments would not survive the loss of Redis", why=RISKS[risk], **cause
            )
        for each in RISKS:
            self._slot[f"at_risk:{each}"] = each == risk


def after_restoring(
    job: Callable[[Settings, Slot, threading.Event], None],
    settings: Settings,
    slot: Slot,
    stop: threading.Event,
) -> None:
    """Holds ingest back until the topic has been read, or Kafka has refused that. It needs Kafka anyway."""
    while not slot.board.total("restored"):
        slot.beat()
        slot["ingest_blocked"] = slot.board.total("at_risk:unreachable")
        if stop.wait(0.02):
            return
    job(settings, slot, stop)
