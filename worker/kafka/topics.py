"""What the cluster says of topics, and what they hold now."""

import functools
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import structlog
from kafka import TopicPartition
from kafka import errors as kafka_errors
from kafka.admin import ConfigResource
from kafka.protocol.consumer import IsolationLevel, OffsetSpec

from worker.kafka.clients import TIMEOUT_MS, KafkaError, UnreachableError, admin, close, consumer
from worker.kafka.sessions import STALL_SECONDS
from worker.schema.batch import Partition
from worker.schema.limits import RECORD_BYTES
from worker.settings import Settings, Topic

log = structlog.get_logger()
_REPLICAS = 3
# The largest record to ask for on the decisions topic. Managed clusters cap it; None leaves it to them.
_ANSWER_BYTES = (RECORD_BYTES, 8 << 20, 2 << 20, None)
_COMPACT = {"cleanup.policy": "compact"}
# The settings to create a topic with. The first that the cluster accepts are used.
_CONFIGS: dict[Topic, list[dict[str, str]]] = {
    "decisions": [{"max.message.bytes": str(size)} if size else {} for size in _ANSWER_BYTES],
    # If a slow writer puts an outdated fact after a later one, there is a day in which to notice.
    "experiments": [_COMPACT | {"min.compaction.lag.ms": "86400000"}, _COMPACT],
}


def address_of(partition: Partition) -> Any:
    return TopicPartition(partition.topic, partition.number)


class Topics:
    """What the cluster says of its topics. Raises KafkaError."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.admin = admin(settings)

    def close(self) -> None:
        close(self.admin)

    @functools.cached_property
    def _cluster_id(self) -> str:
        return str(self.admin.describe_cluster()["cluster_id"]).replace(" ", "_")

    def partitions(self, topics: Iterable[str]) -> list[Partition]:
        """Of those topics that exist."""
        found = []
        for topic in self.admin.describe_topics(list(topics)):
            error = kafka_errors.for_code(topic["error_code"])
            if error not in (kafka_errors.NoError, kafka_errors.UnknownTopicOrPartitionError):
                raise error(topic["name"])
            topic_id = f"{self._cluster_id}/{topic.get('topic_id')}"
            found += [
                Partition(topic["name"], each["partition_index"], topic_id) for each in topic["partitions"]
            ]
        return sorted(found)

    def ensure(self, *roles: Topic) -> list[Partition]:
        """Creates the missing topics that have default names. Returns the partitions of all that exist."""
        names = {self._settings.topic(role): role for role in roles}
        for name in names.keys() - {partition.topic for partition in self.partitions(names)}:
            if name != self._settings.default_topic(names[name]):
                log.warning("Waiting for a topic to be created", topic=name)
                continue
            if refusal := self.create(names[name]):
                log.warning("Waiting for a topic that could not be created", topic=name, cause=refusal)
            else:
                self.admin.wait_for_topics([name])
        return self.partitions(names)

    def create(self, role: Topic, dry_run: bool = False) -> str | None:
        """Returns the cluster's reason, if it refuses."""
        factor = self._settings.replication_factor
        if not factor and len(self.admin.describe_cluster()["brokers"]) >= _REPLICAS:
            factor = _REPLICAS
        partitions = 1 if role == "experiments" else self._settings.partitions
        spec = {"num_partitions": partitions, "replication_factor": factor or -1}
        for configs in _CONFIGS.get(role, [{}]):
            topic = {self._settings.topic(role): spec | {"configs": configs}}
            try:
                (result,) = self.admin.create_topics(topic, validate_only=dry_run, raise_errors=False)[
                    "topics"
                ]
            except kafka_errors.IncompatibleBrokerVersion as error:
                return str(error)
            kind = kafka_errors.for_code(result["error_code"])
            if kind in (kafka_errors.NoError, kafka_errors.TopicAlreadyExistsError):
                return None
        return f"{kind.__name__}: {result.get('error_message') or 'no reason is given'}"

    def configs(self, topic: str) -> dict[str, str]:
        """The topic's settings. There are none if this user may not see them."""
        with suppress(KafkaError):
            found = self.admin.describe_configs([ConfigResource("TOPIC", topic)], config_filter="all")
            return {name: each["value"] for name, each in found.get("topic", {}).get(topic, {}).items()}
        return {}

    def beginnings(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, OffsetSpec.EARLIEST, IsolationLevel.READ_UNCOMMITTED)

    def ends(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, OffsetSpec.LATEST, IsolationLevel.READ_UNCOMMITTED)

    def readable_ends(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """The ends, or where a transaction is still open."""
        return self._offsets(partitions, OffsetSpec.LATEST, IsolationLevel.READ_COMMITTED)

    def _offsets(self, partitions: Iterable[Partition], spec: Any, isolation: Any) -> dict[Partition, int]:
        asked = {address_of(partition): partition for partition in partitions}
        found = (
            self.admin.list_partition_offsets(dict.fromkeys(asked, spec), isolation, TIMEOUT_MS)
            if asked
            else {}
        )
        return {partition: found[address].offset for address, partition in asked.items()}


def read_to_end(
    settings: Settings, topics: list[str], newest: int | None = None, raw: bool = False
) -> Iterator[dict[Partition, list[Any]]]:
    """What the topics hold now, or each partition's `newest` records, poll by poll. Joins no group."""
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(closing(Topics(settings)))
            ends = cluster.readable_ends(cluster.partitions(topics))
            stack.callback(close, reader := consumer(settings, raw, auto_offset_reset="earliest"))
            unread = {address_of(partition): partition for partition in ends}
            reader.assign(list(unread))
            for partition, beginning in cluster.beginnings(ends).items():
                reader.seek(
                    address_of(partition), max(beginning, ends[partition] - newest) if newest else beginning
                )
            deadline = time.monotonic() + STALL_SECONDS
            while unread:
                if records := reader.poll(timeout_ms=200):
                    yield {unread[address]: some for address, some in records.items()}
                    deadline = time.monotonic() + STALL_SECONDS
                elif time.monotonic() > deadline:
                    raise kafka_errors.KafkaTimeoutError("no records came")
                for address in [each for each in unread if reader.position(each) >= ends[unread[each]]]:
                    reader.pause(address)
                    del unread[address]
        except KafkaError as error:
            raise UnreachableError(f"Kafka at {settings.kafka}: {error}") from error
