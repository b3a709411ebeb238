"""Kafka and Redis on free loopback ports, without root or Docker."""

import contextlib
import re
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from worker.errors import UnavailableError
from worker.sandbox.options import variables
from worker.sandbox.process import HOST, Process, free_port
from worker.sandbox.programs import KAFKA_VERSION, find_java, find_redis, kafka_jars
from worker.settings import Settings, Topic

# For a quick start and a small footprint. Java's own temporary files go with the scratch folder.
_JAVA_OPTIONS = ["-Xms256m", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
_LOG4J = """
appender.out.type=Console
appender.out.name=out
appender.out.layout.type=PatternLayout
appender.out.layout.pattern=%d %p %m%n
rootLogger=WARN, out
logger.ready=INFO
logger.ready.name=kafka.server.KafkaRaftServer
"""
_KAFKA = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "num.partitions": Settings.partitions,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "broker.heartbeat.interval.ms": 250,  # a starting broker serves only after a few heartbeats
    "broker.session.timeout.ms": 3000,  # and a killed one only after its session has ended
    "log.cleaner.dedupe.buffer.size": 2 << 20,
    # Records may carry any timestamp, and none is deleted for its age.
    "log.message.timestamp.after.max.ms": 2**63 - 1,
    "log.retention.ms": -1,
}


class Kafka(Process):
    """One Apache Kafka node in KRaft mode. `address` is its plaintext listener."""

    def __init__(
        self,
        properties: Mapping[str, object] | None = None,
        listeners: Mapping[str, str] | None = None,
        format_args: Sequence[str] = (),
    ) -> None:
        """`listeners` gives the security protocol of each further listener; `addresses` then has them all."""
        java, jars = find_java(), kafka_jars()
        super().__init__(f"Apache Kafka {KAFKA_VERSION}", ready="Kafka Server started")
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.addresses = {name: f"{HOST}:{free_port()}" for name in protocols}
        self.address = self.addresses["PLAINTEXT"]
        lines = {
            **_KAFKA,
            "log.dirs": self.folder / "data",
            "listeners": ",".join(f"{name}://{address}" for name, address in self.addresses.items()),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            **(properties or {}),
        }
        config, logging = self.folder / "server.properties", self.folder / "log4j2.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in lines.items()))
        logging.write_text(_LOG4J)
        jvm = [java, *_JAVA_OPTIONS, f"-Djava.io.tmpdir={self.folder}", "-cp", jars / "*"]
        jvm += [f"-Dlog4j2.configurationFile={logging}"]
        self.command = [*jvm, "kafka.Kafka", config]
        self._format = [*jvm, "kafka.tools.StorageTool", "format", "-c", config, *format_args]

    def start(self, timeout: float = 120) -> None:
        if not (self.folder / "data").exists():
            Process("Formatting Kafka's storage", [*self._format, "-t", secrets.token_hex(11)]).run()
        super().start(timeout)


class Redis(Process):
    """One Redis server. Its append-only file keeps what it has acknowledged through a kill."""

    def __init__(self, *args: object, program: Path | None = None, config: str = "") -> None:
        """`args` follow the command, and `config` ends the configuration file; both override the defaults."""
        program = program or find_redis()
        super().__init__("Redis", ready="Ready to accept connections")
        self.port = free_port()
        self.url = f"redis://{HOST}:{self.port}"
        file = self.folder / "redis.conf"
        storage = f'dir "{self.folder}"\nsave ""\nappendonly yes\nappendfsync no'
        file.write_text(f"bind {HOST}\nport {self.port}\n{storage}\n{config}\n")
        self.command = [program, file, *args]

    @property
    def version(self) -> str:
        """Such as `Redis 7.0.15`, once it has started."""
        return " ".join(re.findall(r"(\w+) version=([\d.]+)", self.log)[0])


@contextlib.contextmanager
def memory_broker(topics: Iterable[str]) -> Iterator[str]:
    """librdkafka's in-memory broker, inside this process. Its clients cannot create topics, so this does."""
    import confluent_kafka

    with confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0}) as owner:
        for topic in topics:
            owner.list_topics(topic, timeout=10)
        (broker,) = owner.list_topics(timeout=10).brokers.values()
        yield f"{broker.host}:{broker.port}"


@dataclass(frozen=True)
class Sandbox:
    title: str
    options: dict[str, str]
    processes: list[Process]

    @property
    def exports(self) -> str:
        return "\n".join(f"export {name}={value}" for name, value in variables(self.options).items())


@contextlib.contextmanager
def sandbox(settings: Settings | None = None) -> Iterator[Sandbox]:
    """Redis and Apache Kafka or, where its jars cannot be had, the in-memory broker."""
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis())
        try:
            kafka = Kafka()
        except UnavailableError as error:
            print(f"{error}\nUsing an in-memory broker: enough for a demo, not for tests.", file=sys.stderr)
            address = stack.enter_context(memory_broker(map((settings or Settings()).topic, get_args(Topic))))
            broker, processes = "librdkafka's in-memory broker", list[Process]()
            options = {"kafka": address, "kafka_api_version": "2.3"}
        else:
            stack.enter_context(kafka)
            broker, processes, options = kafka.name, [kafka], {"kafka": kafka.address}
        yield Sandbox(f"{broker}, {redis.version}", options | {"redis": redis.url}, [*processes, redis])
