"""What every part stands on: Apache Kafka, and for each program under test a Redis and topics of its own.

A rate is work per CPU second of the program (all its processes) and its Redis together, which is what one
core would do. Kafka and the load generator are left out. In the parts that have peers, the program and its
Redis are also pinned to one core, and everything else to the others. Redis runs without persistence.

The worker is reached only as its users reach it: through the topics, HTTP, the commands, Redis's own
statistics and the two documented hashes.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median

import confluent_kafka
import httpx
import psutil
import redis

from benchmarks.figures import Figure
from benchmarks.traffic import Counts, Traffic
from tests.support import Site, Worker, eventually
from worker.sandbox.process import HOST, Process, check, free_port
from worker.sandbox.servers import Kafka, Redis

CORES = sorted(os.sched_getaffinity(0))
EVENT_TOPICS = "impressions", "rewards"
_REDIS_CONFIG = "appendonly no\nlatency-tracking-info-percentiles 100\nslowlog-log-slower-than -1"
_SLOTS = 16384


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


def _family(process: Process) -> list[psutil.Process]:
    root = psutil.Process(process.child.pid)
    return [root, *root.children(recursive=True)]


def _cpu_clock(processes: list[Process]) -> Callable[[], float]:
    """Seconds so far, their children's included. Finding those is slow, and reading the clock is not."""
    # The clock that clock_getcpuclockid(3) names: /proc counts only in hundredths.
    clocks = [~each.pid << 3 | 2 for process in processes for each in _family(process)]
    return lambda: sum(map(time.clock_gettime, clocks))


def write(traffic: Traffic, writer: confluent_kafka.Producer, topics: dict[str, str]) -> None:
    """`topics` has the name of each topic by its role."""
    for written, topic, key, value, timestamp in traffic.records():
        if traffic.is_live and (early := written / 1000 - time.time()) > 0:
            time.sleep(early)
        if len(writer) > 20_000:
            writer.flush()
        writer.produce(topics[topic], value, key, timestamp=timestamp)
    writer.flush()


def _write_alone(traffic: Traffic, config: dict[str, object], topics: dict[str, str]) -> None:
    write(traffic, confluent_kafka.Producer(config), topics)


class Rig(Site):
    """One program under test. `options` are the worker's settings. Several primaries make a Cluster."""

    def __init__(self, bench: Bench, partitions: int = 4, primaries: int = 1, **options: object) -> None:
        kafka = bench.kafka.address
        bus_ports = [free_port() for _ in range(primaries)]
        cluster = "\ncluster-enabled yes\ncluster-port {}" * (primaries > 1)
        self._servers = [Redis(config=_REDIS_CONFIG + cluster.format(port)) for port in bus_ports]
        super().__init__(kafka, self._servers[0].url, **options)
        self.processes: list[Process] = [self.enter_context(server) for server in self._servers]
        self._nodes = [
            self.enter_context(redis.Redis.from_url(server.url, decode_responses=True))
            for server in self._servers
        ]
        self.redis, self.folder = self._nodes[0], self._servers[0].folder
        if cluster:
            self._form_cluster(bus_ports[0])
        self.partitions = partitions
        self.events, self.expected = 0, Counts()
        self._topics = {topic: self.topic(topic) for topic in EVENT_TOPICS}
        for topic in EVENT_TOPICS:
            self.create_topic(topic, partitions)

    def _form_cluster(self, first_bus_port: int) -> None:
        count = len(self._nodes)
        for number, node in enumerate(self._nodes):
            slots = number * _SLOTS // count, (number + 1) * _SLOTS // count - 1
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.execute_command("CLUSTER", "MEET", HOST, self._servers[0].port, first_bus_port)
        eventually(lambda: all(node.cluster("INFO")["cluster_state"] == "ok" for node in self._nodes))

    def start(self, *args: object, **options: object) -> Worker:
        self.processes.append(worker := self.serve(*args, **options))
        return worker

    def start_ingest(self) -> None:
        """Starts the program that counts: here the worker, and in `peer_rigs` a peer."""
        self.start(roles="ingest")

    def start_peer(self, module: str, *args: object, python: object = sys.executable) -> None:
        self.start_program(module, [python, "-m", f"benchmarks.peers.{module}", *args])

    def start_program(self, name: str, command: list[object]) -> None:
        env = self.env() | {"SCRATCH": str(self.folder)}
        self.processes.append(self.enter_context(Process(name, command, "ready", env)))

    def cpu(self) -> float:
        """Seconds so far, Redis included."""
        return _cpu_clock(self.processes)()

    def redis_cpu(self) -> float:
        return _cpu_clock(self._servers)()

    def resident_sizes(self, worker: Worker) -> list[int]:
        """Bytes of each of its processes."""
        return [each.memory_info().rss for each in _family(worker)]

    @contextlib.contextmanager
    def held_back(self) -> Iterator[confluent_kafka.Producer]:
        """What is written inside is one transaction: readers get all of it at once, as a backlog."""
        config = {"transactional.id": self.settings.namespace, "transaction.timeout.ms": 600_000}
        with self.writer(config) as writer:
            writer.init_transactions()
            writer.begin_transaction()
            yield writer
            writer.commit_transaction()

    def _writer_config(self) -> dict[str, object]:
        batching = {"batch.size": 1 << 16, "linger.ms": 20, "sticky.partitioning.linger.ms": 0}
        return {"bootstrap.servers": self.settings.kafka, "log_level": 3} | batching

    def writer(self, config: dict[str, object] | None = None) -> confluent_kafka.Producer:
        return confluent_kafka.Producer(self._writer_config() | (config or {}))

    def write(self, traffic: Traffic, writer: confluent_kafka.Producer) -> None:
        write(traffic, writer, self._topics)
        self.events += traffic.events
        self.expected.update(traffic.counts)

    @contextlib.contextmanager
    def in_background(self, traffic: Traffic) -> Iterator[None]:
        """Live traffic from another process, so that it delays no timer here. Its counts are not expected."""
        arguments = traffic, self._writer_config(), self._topics
        writing = multiprocessing.get_context("spawn").Process(
            target=_write_alone, args=arguments, daemon=True
        )
        writing.start()
        try:
            yield
            assert writing.is_alive(), "the background traffic has ended too soon"
        finally:
            writing.kill()
            writing.join()

    @functools.cached_property
    def onlooker(self) -> confluent_kafka.Consumer:
        """Reads nothing. It can ask for the offsets of a peer, whose group is the namespace."""
        config = {"bootstrap.servers": self.settings.kafka, "group.id": self.settings.namespace}
        return self.enter_context(confluent_kafka.Consumer(config | {"isolation.level": "read_uncommitted"}))

    def ends(self, *topics: str) -> dict[confluent_kafka.TopicPartition, int]:
        numbers = range(self.partitions)
        places = [confluent_kafka.TopicPartition(self.topic(topic), n) for topic in topics for n in numbers]
        return {place: self.onlooker.get_watermark_offsets(place)[1] for place in places}

    def _status(self, metric: str) -> float:
        """From `/v1/status`, which has the pipeline's metrics and costs far less than a scrape."""
        worker = self.workers[0]
        answer = eventually(lambda: worker.call("GET", "/v1/status"), ignoring=[httpx.TransportError])
        return answer.json()[metric]

    def counted(self) -> int:
        return int(self._status("events_read_total"))

    def decisions_held(self) -> float | None:
        return self._status("join_decisions")

    def has_read_all(self) -> bool:
        return self.counted() >= self.events

    def wait(self, condition: Callable[[], bool] | None = None) -> None:
        """By default, until all is read. Asking costs the worker CPU, so a busy one is seldom asked."""
        deadline, pause, asked_at = time.monotonic() + 900, 0.1, time.monotonic()
        cpu = _cpu_clock(self.processes)
        while time.monotonic() < deadline:
            check(self.processes)
            before = cpu()
            time.sleep(pause)
            if condition or cpu() - before < pause / 3 or time.monotonic() > asked_at + 1:
                if (condition or self.has_read_all)():
                    return
                asked_at = time.monotonic()
        raise self.processes[-1].failure("did not finish")

    def drain(self, traffic: Traffic) -> float:
        """Events a CPU second, from the moment that the backlog appears until all of it is counted."""
        with self.held_back() as writer:
            self.write(traffic, writer)
            before = self.cpu()
        self.wait()
        return traffic.events / (self.cpu() - before)

    def counts(self) -> Counts:
        """What the two documented hashes hold, of every experiment."""
        found, namespace = Counts(), self.settings.namespace
        for node, kind in itertools.product(self._nodes, EVENT_TOPICS):
            for key in node.scan_iter(f"{namespace}:{{*}}:{kind}:*", count=500):
                experiment = key.partition(f"}}:{kind}:")[2]
                for arm, value in node.hgetall(key).items():
                    found[kind, experiment, arm] = float(value)
        return found

    def check_counts(self) -> None:
        """Of the experiments that the traffic has named. The hashes may trail the offsets by 2 seconds."""
        experiments = {experiment for _, experiment, _ in self.expected}

        def wrong() -> int:
            found = Counts({key: value for key, value in self.counts().items() if key[1] in experiments})
            return len((found - self.expected) + (self.expected - found))

        eventually(lambda: f"{wrong()} wrong counts", "0 wrong counts", timeout=10)

    def memory(self) -> int:
        """`used_memory`, without the clients' buffers."""
        sections = (node.info("memory") for node in self._nodes)
        return sum(info["used_memory"] - info["mem_clients_normal"] for info in sections)

    def memory_at_rest(self) -> list[int]:
        """Samples of `memory`, until all is read and the last three seconds have changed it by under 0.5%."""
        samples = []

        def is_at_rest() -> bool:
            samples.append(self.memory())
            recent = samples[-30:]
            return len(recent) == 30 and max(recent) < 1.005 * min(recent) and self.has_read_all()

        self.wait(is_at_rest)
        return samples

    def bytes_sent(self) -> int:
        """By Redis, so far."""
        return sum(node.info("stats")["total_net_output_bytes"] for node in self._nodes)

    def longest_call(self, during: str) -> Figure:
        """So far, by `INFO latencystats`, which unlike the slow log has a whole transaction, as EXEC.

        It is good to 1%, and ends at a second. It is time by the clock, so a busy machine lengthens it.
        """
        microseconds, command = max(
            (percentiles["p100"], name.removeprefix("latency_percentiles_usec_").upper())
            for node in self._nodes
            for name, percentiles in node.info("latencystats").items()
        )
        return Figure(f"longest Redis call, {during} ({command})", microseconds / 1000, "ms", most=25)
