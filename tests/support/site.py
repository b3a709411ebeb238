import contextlib
import functools
import secrets
import subprocess
from typing import get_args

import msgspec
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

from tests.support.waiting import eventually
from tests.support.worker import Worker
from worker.sandbox.options import CLI, environment, parse
from worker.settings import Topic


class Site(contextlib.ExitStack):
    """One installation: a namespace of its own on a Kafka and a Redis. `with` ends all that it started.

        with Kafka() as kafka, Redis() as redis, Site(kafka.address, redis.url) as site:
            worker = site.serve(attribution_window="10m")
            site.send("impressions", {"experiment": "home", "arm": "blue"})
            eventually(lambda: worker.counts("home"), {"blue": (1, 0)})

    Keyword `options` are settings, written as on the command line. A `topic` is a role ("rewards") or a name.
    The site's own clients always speak plaintext to the first argument.
    """

    def __init__(self, kafka, redis, /, **options):
        super().__init__()
        self.options = {"kafka": kafka, "redis": redis, "namespace": f"t{secrets.token_hex(5)}", **options}
        self.workers = []
        self._client = {"bootstrap_servers": kafka}

    @property
    def settings(self):
        return parse(self.options)

    def env(self, **options):
        return environment(self.options | options)

    def serve(self, *args, wait=True, **options):
        worker = self.enter_context(Worker(self.env(**options), *args))
        self.workers.append(worker)
        return worker.wait_ready() if wait else worker

    def run(self, *args, check=True, input=None, timeout=120, **options):
        """Runs a `bandit-worker` command to its end; the result has `stdout`, `stderr` and `returncode`."""
        command, env = [*CLI, *map(str, args)], self.env(**options)
        done = subprocess.run(command, env=env, input=input, timeout=timeout, capture_output=True, text=True)
        assert not (check and done.returncode), f"{args} ended with {done.returncode}:\n{done.stderr}"
        return done

    def topic(self, topic):
        return self.settings.topic(topic) if topic in get_args(Topic) else topic

    @functools.cached_property
    def admin(self):
        return self.enter_context(contextlib.closing(KafkaAdminClient(**self._client)))

    @functools.cached_property
    def producer(self):
        # Not idempotent: its sequence numbers would not survive a topic that is created again.
        producer = KafkaProducer(
            **self._client,
            enable_idempotence=False,
            batch_size=1 << 18,
            linger_ms=5,
            max_in_flight_requests_per_connection=1,
            max_request_size=1 << 24,
        )
        self.callback(producer.close, timeout=1)
        return producer

    def create_topic(self, topic, partitions=4, configs=None):
        spec = {"num_partitions": partitions, "replication_factor": 1, "configs": configs or {}}
        self.admin.create_topics({self.topic(topic): spec}, wait_for_metadata=True)

    def send(self, topic, *values, at=None, partition=None, key=None, headers=None):
        """Writes a record for each value and waits for Kafka. A missing topic is created, with 4 partitions.

        Bytes and None go as they are, anything else as JSON. `at` is the timestamp in seconds.
        """
        name, timestamp = self.topic(topic), None if at is None else round(at * 1000)
        records = (v if v is None or isinstance(v, bytes) else msgspec.json.encode(v) for v in values)
        # The producer wants a key or a value.
        sent = [
            self.producer.send(
                name, v, b"" if v is None and key is None else key, headers, partition, timestamp
            )
            for v in records
        ]
        self.producer.flush()
        return [future.get() for future in sent]

    def read(self, topic):
        """Every record that the topic holds now."""
        name, records = self.topic(topic), []
        with contextlib.closing(
            KafkaConsumer(**self._client, allow_auto_create_topics=False, fetch_max_wait_ms=20)
        ) as consumer:
            partitions = [TopicPartition(name, n) for n in consumer.partitions_for_topic(name) or ()]
            if not partitions:
                return []
            consumer.assign(partitions)
            consumer.seek_to_beginning()
            ends = consumer.end_offsets(partitions)

            def read_all():
                for batch in consumer.poll(timeout_ms=50, max_records=1_000_000).values():
                    records.extend(batch)
                return all(consumer.position(partition) >= end for partition, end in ends.items())

            eventually(read_all)
        return records
