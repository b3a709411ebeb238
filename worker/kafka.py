"""Kafka clients, set up for this job, and what they say of topics."""

import functools
import logging
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import structlog
from kafka import ConsumerRebalanceListener, KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka import errors as kafka_errors
from kafka.net.sasl.oauth import AbstractTokenProvider
from kafka.protocol.consumer import IsolationLevel, OffsetSpec

from worker.errors import UnavailableError, UserError
from worker.schema.batch import Partition
from worker.schema.limits import RECORD_BYTES
from worker.settings import Settings, Topic
from worker.telemetry.board import Slot

log = structlog.get_logger()
KafkaError: type[Exception] = kafka_errors.KafkaError
TIMEOUT_MS = 10_000
# A consumer that has lag and makes no progress for this long is built anew.
STALL_SECONDS = 20


class _TokenFile(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, path: Path) -> None:
        self._path = path

    def token(self) -> str:
        return self._path.read_text(encoding="utf-8-sig").strip()


def _tls(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ssl_ca)
        if settings.kafka_ssl_cert:
            # Without a password to try, OpenSSL would ask for one on the terminal.
            password = settings.kafka_ssl_key_password or ""
            context.load_cert_chain(settings.kafka_ssl_cert, settings.kafka_ssl_key, password)
    except OSError as error:
        raise UserError(f"the --kafka-ssl-* files or the key's password are wrong: {error}") from None
    return context


def client_config(settings: Settings) -> dict[str, Any]:
    """Raises UserError if the security settings do not fit together."""
    config: dict[str, Any] = {
        "bootstrap_servers": [server.strip() for server in settings.kafka.split(",")],
        "client_id": "bandit-worker",
        "api_version": settings.kafka_api_version,
        "security_protocol": settings.kafka_security_protocol,
        "bootstrap_timeout_ms": 3_000,
        "request_timeout_ms": TIMEOUT_MS,
        "reconnect_backoff_max_ms": 1_000,
    }
    if settings.kafka_security_protocol.endswith("SSL"):
        config["ssl_context"] = _tls(settings)
    if settings.kafka_security_protocol.startswith("SASL"):
        config["sasl_mechanism"] = settings.kafka_sasl_mechanism
        if settings.kafka_sasl_mechanism == "OAUTHBEARER":
            if not settings.kafka_oauth_token_file:
                raise UserError("OAUTHBEARER needs --kafka-oauth-token-file")
            config["sasl_oauth_token_provider"] = _TokenFile(settings.kafka_oauth_token_file)
        elif settings.kafka_sasl_username and settings.kafka_sasl_password:
            config["sasl_plain_username"] = settings.kafka_sasl_username
            config["sasl_plain_password"] = settings.kafka_sasl_password
        else:
            raise UserError("SASL needs --kafka-sasl-username and --kafka-sasl-password")
    elif settings.kafka_sasl_password or settings.kafka_oauth_token_file:
        raise UserError("SASL credentials need --kafka-security-protocol SASL_SSL or SASL_PLAINTEXT")
    return config


def _note_cause(record: logging.LogRecord) -> bool:
    """Why a connection failed (a certificate, a password) is only in the library's log, not in its error."""
    if (
        str(record.msg).startswith("Bootstrap connection") and not _causes
    ):  # the last try only runs out of time
        _causes.extend(each for each in record.args or () if isinstance(each, Exception))
    return logging.getLogger("kafka").isEnabledFor(record.levelno)


_causes: list[Exception] = []
logging.getLogger("kafka.net.manager").setLevel(logging.WARNING)
logging.getLogger("kafka.net.manager").addFilter(_note_cause)


def _client(kind: Any, settings: Settings, **config: Any) -> Any:
    # A client that fails to connect leaves its I/O thread running, unless its transport is closed for it.
    transports = []
    _causes.clear()

    def transport(**options: Any) -> Any:
        transports.append(kind.DEFAULT_CONFIG["kafka_client"](**options))
        return transports[-1]

    try:
        return kind(**client_config(settings) | config, kafka_client=transport)
    except KafkaError as error:
        for each in transports:
            each.close()
        if "disconnected" in (cause := str(next(iter(_causes), error))):
            cause += " (a broker hangs up on a wrong password, certificate or --kafka-security-protocol)"
        raise UnavailableError(f"Kafka at {settings.kafka}: {cause}") from error


def admin(settings: Settings) -> Any:
    return _client(KafkaAdminClient, settings)


def producer(settings: Settings, **overrides: Any) -> Any:
    config = {
        "linger_ms": 5,
        "batch_size": 1 << 18,
        "max_block_ms": TIMEOUT_MS,
        "delivery_timeout_ms": 2 * TIMEOUT_MS,
        "max_request_size": RECORD_BYTES,
        "allow_auto_create_topics": False,
        "metrics_enabled": False,
        # What the worker writes is written at least once anyway, and this needs one right fewer.
        "enable_idempotence": False,
    }
    return _client(KafkaProducer, settings, **config | overrides)


def consumer(settings: Settings, **overrides: Any) -> Any:
    config = {
        "auto_offset_reset": "none",
        "enable_auto_commit": False,
        "isolation_level": "read_committed",
        "allow_auto_create_topics": False,
        # The shortest session that brokers allow by default: a dead member's partitions wait for it.
        "session_timeout_ms": 6_000,
        "heartbeat_interval_ms": 1_000,
        "max_poll_interval_ms": 60_000,
        "fetch_max_bytes": 4 << 20,
        "max_poll_records": 50_000,
        "metrics_enabled": False,
    }
    return _client(KafkaConsumer, settings, **config | overrides)


def close(client: Any) -> None:
    """Closes a client, without waiting long for a broker that may be gone."""
    thread = threading.Thread(target=client.close, daemon=True)
    thread.start()
    thread.join(2)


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
            configs = {"max.message.bytes": str(RECORD_BYTES)} if names[name] == "decisions" else {}
            try:
                with suppress(kafka_errors.TopicAlreadyExistsError):
                    self.admin.create_topics(
                        {name: {"num_partitions": self._settings.partitions, "configs": configs}}
                    )
                self.admin.wait_for_topics([name])
            except KafkaError as error:
                log.warning(
                    "Waiting for a topic that could not be created", topic=name, cause=type(error).__name__
                )
        return self.partitions(names)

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


def read_to_end(
    settings: Settings, topics: list[str], newest: int | None = None
) -> Iterator[dict[Partition, list[Any]]]:
    """What the topics hold now, or each partition's `newest` records, poll by poll. Joins no group."""
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(closing(Topics(settings)))
            ends = cluster.readable_ends(cluster.partitions(topics))
            stack.callback(close, reader := consumer(settings, auto_offset_reset="earliest"))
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
            raise UnavailableError(f"Kafka at {settings.kafka}: {error}") from error
