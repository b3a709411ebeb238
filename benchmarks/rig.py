"""What every part stands on: Apache Kafka, and for each program under test a Redis and topics of its own.

A rate is work per CPU second of the program (all its processes) and its Redis together, which is what one
core would do. Kafka and the load generator are left out. In the parts that have peers, the program and its
Redis are also pinned to one core, and everything else to the others. Redis runs without persistence.
"""

import contextlib
import functools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.resources import files
from statistics import median

import confluent_kafka
import psutil
import redis

from benchmarks.figures import Figure
from benchmarks.traffic import Counts, Traffic
from tests.support import Site, Worker, eventually
from worker.sandbox.process import Process, check
from worker.sandbox.servers import Kafka, Redis
from worker.store.keys import Keys, shard_of
from worker.store.scripts import script

CORES = sorted(os.sched_getaffinity(0))
_TOPICS = "impressions", "rewards"


@contextlib.contextmanager
def pinned(cores: list[int]) -> Iterator[None]:
    """This thread, and the processes that it starts meanwhile."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or CORES)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def one_core() -> contextlib.AbstractContextManager[None]:
    return pinned(CORES[-1:])


def other_cores() -> contextlib.AbstractContextManager[None]:
    return pinned(CORES[:-1])


class Bench(contextlib.ExitStack):
    def __init__(self, is_quick: bool) -> None:
        super().__init__()
        self.is_quick = is_quick

    @functools.cached_property
    def kafka(self) -> Kafka:
        with other_cores():
            return self.enter_context(Kafka())

    def size(self, full: int) -> int:
        return max(full // 5, 1) if self.is_quick else full

    def medians(self, rounds: int, **trials: Callable[[int], float]) -> dict[str, float]:
        """The trials take turns, so that a slow minute of the machine is slow for all."""
        turns = [[trial(turn) for trial in trials.values()] for turn in range(1 if self.is_quick else rounds)]
        return dict(zip(trials, map(median, zip(*turns, strict=True)), strict=True))


class Rig(Site):
    """One program under test. `options` are the worker's settings."""

    def __init__(self, bench: Bench, partitions: int = 4, **options: object) -> None:
        kafka = bench.kafka.address
        server = Redis(config="appendonly no\nslowlog-log-slower-than 1000\nslowlog-max-len 100000")
        super().__init__(kafka, server.url, **options)
        self.processes: list[Process] = [self.enter_context(server)]
        self.redis = self.enter_context(redis.Redis.from_url(server.url, decode_responses=True))
        self._raw_redis = self.enter_context(redis.Redis.from_url(server.url))
        self.keys = [Keys(self.settings.namespace, shard) for shard in range(self.settings.shards or 1)]
        self.partitions = partitions
        self.folder = server.folder
        self.events, self.expected = 0, Counts()
        self._longest = 0, "none over 1 ms"
        for topic in _TOPICS:
            self.create_topic(topic, partitions)

    def start(self, *args: object, **options: object) -> Worker:
        self.processes.append(worker := self.serve(*args, **options))
        return worker

    def start_peer(self, module: str, *args: object, python: object = sys.executable) -> Process:
        command = [python, "-m", f"benchmarks.peers.{module}", *args]
        env = self.env() | {"SCRATCH": str(self.folder)}
        self.processes.append(peer := self.enter_context(Process(module, command, "ready", env)))
        return peer

    def cpu(self, processes: slice = slice(None)) -> float:
        """Seconds so far. Redis is the first process."""
        roots = [psutil.Process(each.child.pid) for each in self.processes[processes]]
        pids = [each.pid for root in roots for each in (root, *root.children(recursive=True))]
        # The clock that clock_getcpuclockid(3) names: /proc counts only in hundredths.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    @contextlib.contextmanager
    def held_back(self) -> Iterator[confluent_kafka.Producer]:
        """What is written inside is one transaction: readers get all of it at once, as a backlog."""
        config = {"transactional.id": self.settings.namespace, "transaction.timeout.ms": 600_000}
        with self.writer(config) as writer:
            writer.init_transactions()
            writer.begin_transaction()
            yield writer
            writer.commit_transaction()

    def writer(self, config: dict[str, object] | None = None) -> confluent_kafka.Producer:
        common = {"batch.size": 1 << 16, "linger.ms": 20, "sticky.partitioning.linger.ms": 0, "log_level": 3}
        return confluent_kafka.Producer({"bootstrap.servers": self.settings.kafka} | common | (config or {}))

    def write(self, traffic: Traffic, writer: confluent_kafka.Producer) -> None:
        topics = {topic: self.topic(topic) for topic in _TOPICS}
        for written, topic, key, value, timestamp in traffic.records():
            if traffic.is_live:
                time.sleep(max(written / 1000 - time.time(), 0))
            if len(writer) > 20_000:
                writer.flush()
            writer.produce(topics[topic], value, key, timestamp=timestamp)
        writer.flush()
        self.events += traffic.events
        self.expected.update(traffic.counts)

    @functools.cached_property
    def onlooker(self) -> confluent_kafka.Consumer:
        """Reads nothing. It can ask for the offsets of a peer, whose group is the namespace."""
        config = {"bootstrap.servers": self.settings.kafka, "group.id": self.settings.namespace}
        return self.enter_context(confluent_kafka.Consumer(config | {"isolation.level": "read_uncommitted"}))

    def ends(self, *topics: str) -> dict[confluent_kafka.TopicPartition, int]:
        numbers = range(self.partitions)
        places = [confluent_kafka.TopicPartition(self.topic(topic), n) for topic in topics for n in numbers]
        return {place: self.onlooker.get_watermark_offsets(place)[1] for place in places}

    def counted(self) -> int:
        return sum(int(self.redis.hget(keys["counters"], "events") or 0) for keys in self.keys)

    def has_read_all(self) -> bool:
        return self.counted() >= self.events

    def wait(self, condition: Callable[[], bool] | None = None) -> None:
        deadline = time.monotonic() + 900
        while not (condition or self.has_read_all)():
            check(self.processes)
            if time.monotonic() > deadline:
                raise self.processes[-1].failure("did not finish")
            time.sleep(0.02)

    def drain(self, traffic: Traffic) -> float:
        """Events a CPU second, from the moment that the backlog appears until all of it is counted."""
        with self.held_back() as writer:
            self.write(traffic, writer)
            before = self.cpu()
        self.wait()
        return traffic.events / (self.cpu() - before)

    def check_counts(self) -> None:
        def wrong() -> int:
            found: Counts = Counter()
            for kind, experiment in {key[:2] for key in self.expected}:
                keys = self.keys[shard_of(experiment, len(self.keys))].of_experiment(experiment)
                for arm, value in self.redis.hgetall(keys[kind]).items():
                    found[kind, experiment, arm] = float(value)
            return len((found - self.expected) + (self.expected - found))

        eventually(lambda: f"{wrong()} wrong counts", "0 wrong counts", timeout=5)

    def memory(self) -> int:
        """`used_memory`, without the slow log and the clients' buffers."""
        self.longest_call("")
        info = self.redis.info("memory")
        return info["used_memory"] - info["mem_clients_normal"]

    def longest_call(self, during: str) -> Figure:
        """So far, by SLOWLOG. That is wall time, so a busy machine lengthens it."""
        lua = [file.name.removesuffix(".lua") for file in files("worker.store").joinpath("lua").iterdir()]
        scripts = {script(name)[0]: name for name in lua if name != "lib"}
        for entry in self._raw_redis.slowlog_get(-1):
            command, first, *_ = *entry["command"].decode(errors="replace").split(), ""
            if command != "SLOWLOG":
                self._longest = max(self._longest, (entry["duration"], scripts.get(first, command)))
        self.redis.slowlog_reset()
        return Figure(
            f"longest Redis call, {during} ({self._longest[1]})", self._longest[0] / 1000, "ms", most=50
        )
