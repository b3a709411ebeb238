"""Watches Kafka and Redis from outside ingest, so that lag still shows when ingest is stuck or gone."""

import math
import threading
from contextlib import closing, suppress

import structlog

from worker import kafka
from worker.errors import UnavailableError
from worker.schema.batch import Partition, Position, position_of
from worker.store.connection import memory, reaching
from worker.store.store import Store
from worker.telemetry.board import Slot

log = structlog.get_logger()
_INTERVAL = 1.0


def watch(store: Store, slot: Slot, stop: threading.Event) -> None:
    settings = store.settings
    positions: list[dict[str, Position]] = [{}]

    def look_at_redis() -> None:
        """No failure here is Kafka's. The snapshot tells of Redis's own, in `redis_up` and the log."""
        try:
            with suppress(UnavailableError), reaching(settings):
                positions[:] = [catalog.shard.positions() for catalog in store.catalogs]
                fullest = max(memory(store.client), key=lambda node: node.fullness)
                slot["redis_used"] = math.nan if fullest.used is None else fullest.used
                slot["redis_max"] = math.nan if fullest.limit is None else fullest.limit
        except Exception:
            log.exception("Looking at Redis failed unexpectedly")

    def counted_to(partition: Partition) -> int:
        return min(at.offset if (at := position_of(partition, shard)) else 0 for shard in positions)

    def session() -> None:
        look_at_redis()
        with closing(kafka.Topics(settings)) as topics:
            while not stop.is_set():
                ends = topics.readable_ends(topics.partitions(settings.event_topics))
                slot["kafka_up"] = 1
                look_at_redis()
                beginnings = topics.beginnings(each for each in ends if ends[each] and not counted_to(each))
                lags = {
                    each: max(end - (counted_to(each) or beginnings.get(each, 0)), 0)
                    for each, end in ends.items()
                }
                for role in ("impressions", "rewards"):
                    slot[f"lag:{role}"] = sum(
                        lag for each, lag in lags.items() if each.topic == settings.topic(role)
                    )
                stop.wait(_INTERVAL)

    kafka.keep_running(session, stop, slot, ("kafka_up", 0), only_for_kafka=True)
