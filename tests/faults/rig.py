"""Traffic whose right counts are known, and the checks that a store and a worker have exactly those."""

import contextlib
import functools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from confluent_kafka import Producer
from kafka.errors import KafkaError
from msgspec.json import decode, encode
from redis import Redis

from tests.support import eventually, model
from tests.support.direct import stored_counts
from worker.errors import UnavailableError
from worker.store.connection import connect
from worker.store.keys import shard_of
from worker.store.session import text_hash
from worker.store.store import shards_of, stored_meta

EXPERIMENTS = ("home", "cart", "mail", "feed")
MANUAL = (Path(__file__).parents[2] / "docs" / "operations.md").read_text(encoding="utf-8")


@contextlib.contextmanager
def repeating(action, pause):
    """Does the action again and again in a thread during the block. If it fails, so does the block."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(pause):
            action()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


class Feed:
    """Sends the model's traffic to a site, and remembers what it must count for."""

    def __init__(self, site, experiments=EXPERIMENTS, seed=0):
        self.site, self.experiments = site, experiments
        self.counts, self.events, self._seed = {}, 0, seed << 32

    def traffic(self, decisions, **shape):
        self._seed += 1
        return model.traffic(decisions, self._seed, self.experiments, **shape)

    def send(self, decisions=500, **shape):
        traffic = self.traffic(decisions, **shape)
        self.expect(traffic)
        self.write(traffic)

    def expect(self, traffic):
        """All of a decision's events must be in one call."""
        self.events += len(traffic)
        window = self.site.settings.store_defaults()["attribution_window"]
        for cell, (shown, paid) in model.expected(traffic, window).items():
            before = self.counts.get(cell, (0, 0))
            self.counts[cell] = (before[0] + shown, before[1] + paid)

    @functools.cached_property
    def producer(self):
        """Idempotent, so it writes each record once. Delete it after a topic has changed."""
        config = {"bootstrap.servers": self.site.options["kafka"], "enable.idempotence": True, "log_level": 0}
        return Producer(config | {"queue.buffering.max.messages": 0, "reconnect.backoff.max.ms": 200})

    def write(self, traffic, partitions=4):
        """A record for each event, dealt over the partitions."""
        names, errors = {topic: self.site.topic(topic) for topic in ("impressions", "rewards")}, set()
        for number, (topic, at, event) in enumerate(traffic):
            self.producer.produce(
                names[topic],
                encode(event),
                partition=number % partitions,
                timestamp=round(at * 1000),
                on_delivery=lambda error, _: errors.add(error and str(error)),
            )
        assert self.producer.flush(120) == 0
        assert errors <= {None}

    @contextlib.contextmanager
    def flowing(self):
        """Traffic comes without a break, from before the block until after it."""
        self.send()
        with repeating(lambda: self.send(20), 0.05):
            yield
        self.send()

    def check(self, *workers, timeout=60, asked=None):
        """Redis has read every event once and has each cell's counts, and so says each worker.

        The workers are asked about every experiment, or about those in `asked`.
        """
        __tracebackhide__ = True
        wanted = {cell: sums for cell, sums in self.counts.items() if any(sums)}

        def is_stored():
            with opened(self.site) as shards:
                assert counter(shards, "events") == self.events
                assert stored_counts(shards) == wanted
                for name in self.experiments:
                    assert published_counts(shards, name) == model.by_arm(wanted, name)
            return True

        def is_served(worker):
            for name in asked or {cell[0] for cell in wanted}:
                for segment in ({}, {"segment": "de"}):
                    served = {arm: sums for arm, sums in worker.counts(name, **segment).items() if any(sums)}
                    assert served == model.by_arm(wanted, name, **segment)
            return True

        eventually(is_stored, ignoring=[UnavailableError], timeout=timeout)
        for worker in workers:
            eventually(lambda worker=worker: is_served(worker), ignoring=[httpx.TransportError])

    def wait_for_progress(self, timeout=60):
        """Until more events are counted than when this began."""
        before = read_counter(self.site, "events")
        eventually(lambda: read_counter(self.site, "events") > before, timeout=timeout)


@contextlib.contextmanager
def opened(site):
    """The shards of the site's store, to be read."""
    settings = site.settings
    with contextlib.closing(connect(settings)) as client:
        meta = stored_meta(client, settings)
        yield shards_of(client, settings, meta) if meta else []


def counter(shards, name):
    return sum(int(shard.read("counters").get(name, 0)) for shard in shards)


def read_counter(site, name):
    def read():
        with opened(site) as shards:
            return [counter(shards, name)]

    return eventually(read, ignoring=[UnavailableError])[0]


def published_counts(shards, experiment):
    """`{arm: (impressions, reward_sum)}` from the two documented hashes."""
    shard = shards[shard_of(experiment, len(shards))]
    shown, paid = (text_hash(shard.call("HGETALL", key)) for key in shard.keys.by_arm(experiment))
    found = {
        arm: (int(shown.get(arm, -1)), float(paid.get(arm, "nan"))) for arm in shown.keys() | paid.keys()
    }
    return {arm: sums for arm, sums in found.items() if any(sums)}


def command(server, *words):
    with Redis.from_url(server.url, protocol=2, decode_responses=True) as client:
        return client.execute_command(*words)


def ask(site, name):
    """Waits for a request on the topic to be answered."""
    site.send("requests", {"experiment": "home", "arms": ["a"], "decision_id": name})
    eventually(lambda: name in [decode(record.value)["decision_id"] for record in site.read("decisions")])


def documented_redis_user(namespace, password, on_cluster=False):
    """The words of the manual's ACL SETUSER, from the user's name on."""
    rules = re.search(r"ACL SETUSER (.*)", MANUAL)[1].replace("~bandit:", f"~{namespace}:")
    more = re.search(r"On a Cluster add `(.*?)`", MANUAL)[1] if on_cluster else ""
    return f"{rules.replace('PASSWORD', password)} {more}".split()


def metric(worker, name, **labels):
    return worker.metrics().total(f"bandit_{name}", **labels)


def wait_for_metric(worker, name, value, **labels):
    __tracebackhide__ = True
    eventually(lambda: metric(worker, name, **labels), value, ignoring=[httpx.TransportError])


def members(site):
    """How many partitions each member of ingest's group has, once the group has settled."""
    with opened(site) as shards:
        assert shards
        group = f"{site.settings.namespace}.{shards[0].read('meta')['id']}"
    found = eventually(lambda: site.admin.describe_groups([group])[group], ignoring=[KafkaError])
    assert found["group_state"] in ("Stable", "Empty")
    assignments = (member["member_assignment"]["assigned_partitions"] for member in found["members"])
    return sorted(sum(len(topic["partitions"]) for topic in topics) for topics in assignments)


def children(worker):
    """The worker's living processes."""
    found = []
    for child in psutil.Process(worker.child.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if child.status() != psutil.STATUS_ZOMBIE else []
    return found
