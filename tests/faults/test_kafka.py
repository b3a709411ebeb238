"""Topics that come, go, grow and lose records; transactions; brokers that restart or stall."""

import json
import random
import re
import shutil
import time

import pytest
from confluent_kafka import Producer
from kafka import TopicPartition
from kafka.errors import KafkaError

from tests.faults.harms import frozen, killed, stopped
from tests.faults.proxy import Proxy
from tests.faults.rig import ask, children, command, metric, read_counter, wait_for_metric
from tests.support import eventually
from worker.sandbox.process import HOST, Process, free_port
from worker.sandbox.servers import Kafka


def test_added_partitions_are_read_from_their_beginning(make_feed):
    feed = make_feed(start_from="latest")
    site, workers = feed.site, [feed.site.serve(), feed.site.serve(roles="ingest")]
    feed.send(start=time.time() + 1)
    feed.check()
    site.admin.create_partitions({site.topic("impressions"): 7, site.topic("rewards"): 7})
    eventually(
        lambda: [len(each["partitions"]) for each in site.admin.describe_topics(site.settings.event_topics)],
        [7, 7],
    )
    del feed.producer
    feed.expect(traffic := feed.traffic(500, start=time.time() + 1))
    feed.write(traffic, partitions=7)
    feed.check(*workers)


def test_topics_that_appear_late_are_waited_for_and_read(make_feed):
    feed = make_feed(topics=())
    site = feed.site
    site.options |= {
        f"{role}_topic": f"{site.settings.namespace}-{role}" for role in ("impressions", "rewards")
    }
    worker = site.serve()
    eventually(lambda: site.topic("rewards") in worker.log and "Waiting for a topic" in worker.log)
    feed.expect(traffic := feed.traffic(500))
    for topic in ("impressions", "rewards"):
        site.create_topic(topic)
        feed.write([sent for sent in traffic if sent.topic == topic])
        eventually(lambda: read_counter(site, "events"))
    feed.check(worker)


@pytest.mark.parametrize("is_running", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_topic_that_is_created_again_is_read_from_its_beginning(make_feed, is_running):
    feed = make_feed()
    site, worker = feed.site, feed.site.serve()
    for decisions in (300, 1000, 50):  # the new topic is longer than the old, and then shorter
        feed.send(decisions)
        if not worker.running:
            worker.start()
        feed.check(worker)
        if decisions == 50:
            break
        if not is_running:
            worker.stop()
        old = site.admin.describe_topics([name := site.topic("impressions")])[0]["topic_id"]
        site.admin.delete_topics([name])
        eventually(lambda name=name, old=old: site.admin.describe_topics([name])[0]["topic_id"] != old)
        if not is_running:
            site.create_topic("impressions")
        site.admin.wait_for_topics([name])  # a running worker makes it
        del feed.producer
    assert metric(worker, "store_rebuilding") == metric(worker, "skipped_offsets_total") == 0


def expire(site):
    """Kafka drops all that the event topics hold, as retention would."""
    partitions = [TopicPartition(topic, n) for topic in site.settings.event_topics for n in range(4)]
    site.admin.delete_records(dict.fromkeys(partitions, -1))


@pytest.mark.parametrize("away", ["stop", "freeze"])
def test_expired_offsets_are_reported_and_reading_goes_on(make_feed, away):
    feed = make_feed(shards=2)
    worker = feed.site.serve()
    feed.send()
    feed.check()
    getattr(worker, away)()
    time.sleep(1.5)  # Kafka holds a fetch for 500 ms, and would answer it with what is to be lost
    feed.write(lost := feed.traffic(300))
    expire(feed.site)
    feed.send()
    worker.start() if away == "stop" else worker.thaw()
    feed.check(worker)
    assert metric(worker, "skipped_offsets_total") == len(lost)
    assert "Kafka no longer holds unread records" in worker.log


def test_a_rebuild_reports_what_kafka_no_longer_holds(make_feed, redis):
    feed = make_feed(redis=redis.url)
    worker = feed.site.serve()
    feed.send()
    feed.check(worker)
    expire(feed.site)
    gone, feed.counts, feed.events = feed.events, {}, 0
    feed.send()
    command(redis, "FLUSHALL")
    feed.check(worker)
    wait_for_metric(worker, "skipped_offsets_total", gone)


def test_only_committed_transactions_count(make_feed):
    feed = make_feed()
    site, worker = feed.site, feed.site.serve()
    producer = Producer(
        {"bootstrap.servers": site.settings.kafka, "transactional.id": site.settings.namespace}
    )
    producer.init_transactions(60)
    for commits in (True, False, True, False):
        producer.begin_transaction()
        for topic, at, event in (traffic := feed.traffic(200)):
            producer.produce(site.topic(topic), json.dumps(event), timestamp=round(at * 1000))
        producer.flush(60)
        feed.send(100)  # these wait behind the open transaction
        if commits:
            feed.expect(traffic)
        (producer.commit_transaction if commits else producer.abort_transaction)(60)
        feed.check(worker)
    wait_for_metric(worker, "consumer_lag_records", 0)


def test_null_empty_and_rubbish_records_are_passed_with_their_reason(make_feed):
    feed = make_feed(topics=["rewards"])
    feed.site.create_topic("impressions", configs={"max.message.bytes": "2000000"})
    site, worker = feed.site, feed.site.serve()
    with feed.flowing():
        site.send("impressions", None, b"", random.Random(0).randbytes(1 << 20), partition=0)
    feed.events += 3
    feed.check(worker)
    reasons = [dict(letter.headers)["reason"] for letter in site.read("dead-letters")]
    assert sorted(reasons) == [b"empty", b"empty", b"invalid_json"]
    assert metric(worker, "events_rejected_total") == 3


def test_started_first_the_worker_waits_and_later_outlives_both_servers(make_feed, own, redis):
    """One test, because each start of a broker is slow."""
    kafka = own(Kafka())
    feed = make_feed(kafka.address, redis.url)
    site = feed.site
    feed.send()
    kafka.kill()
    redis.kill()
    worker = site.serve(wait=False).wait_ready("/healthz")
    eventually(lambda: "Waiting for Redis" in worker.log)
    assert worker.http.get("/readyz").status_code == 503
    redis.start()
    worker.wait_ready().declare("home", "abcde")
    eventually(lambda: "Waiting for Kafka" in worker.log)
    kafka.start()
    feed.check(worker)
    ask(site, "before")

    feed.send()
    for harm in ("freeze", "kill"):  # servers that say nothing, and servers that refuse
        for server in (kafka, redis):
            getattr(server, harm)()
        while (status := worker.call("GET", "/v1/status").json())["redis_up"] or (
            harm == "kill" and status["kafka_up"]
        ):
            # One that waited for a server would take its timeout, of seconds.
            assert worker.call("POST", "/v1/select", {"experiment": "home"}).elapsed.total_seconds() < 1
    assert len(worker.select_many(100, "home")) == 100
    assert worker.http.get("/readyz").status_code == worker.http.get("/healthz").status_code == 200
    redis.start()
    kafka.start()
    feed.send()
    feed.check(worker)
    ask(site, "after")
    for name in ("ingest_blocked", "responder_blocked", "process_restarts_total"):
        wait_for_metric(worker, name, 0)


@pytest.mark.slow
def test_records_written_in_place_of_a_tail_that_kafka_lost_count(make_feed, own):
    kafka = own(Kafka())
    feed, data, backup = make_feed(kafka.address), kafka.folder / "data", kafka.folder / "backup"
    worker = feed.site.serve()
    feed.send()
    kafka.stop()
    shutil.copytree(data, backup)
    kafka.start()
    feed.send()
    feed.check(worker)
    kafka.kill()
    shutil.rmtree(data)
    backup.rename(data)
    kafka.start()
    eventually(lambda: "Kafka has lost records that were counted" in worker.log)
    del feed.producer
    feed.send()
    feed.check(worker)


def configure(kafka, key, value):
    """For what depends on the addresses that it has chosen."""
    with (kafka.folder / "server.properties").open("a") as properties:
        print(f"{key}={value}", file=properties)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_leaders_move_between_three_brokers_under_traffic(make_feed, own):
    replicated = {"offsets.topic.replication.factor": 3}
    first = own(Kafka(replicated | {"min.insync.replicas": 2}))
    cluster_id = re.search(r"cluster.id=(.*)", (first.folder / "data" / "meta.properties").read_text())[1]
    joining = {"process.roles": "broker", "controller.quorum.voters": f"1@{first.addresses['CONTROLLER']}"}
    others = [Kafka(replicated | joining | {"node.id": number}) for number in (2, 3)]
    for broker in others:
        configure(broker, "listeners", f"PLAINTEXT://{broker.address}")
        Process("Formatting", [*broker._format, f"--cluster-id={cluster_id}"]).run()
        own(broker)
    feed = make_feed(first.address, topics=())
    site, workers = feed.site, [feed.site.serve(), feed.site.serve()]

    def in_sync():
        topics = site.admin.describe_topics(site.settings.event_topics)
        return [len(each["isr_nodes"]) for topic in topics for each in topic["partitions"]]

    eventually(in_sync, [3] * 8)
    with feed.flowing():
        for harm, broker in zip((stopped, killed, frozen), (*others, others[0]), strict=True):
            feed.wait_for_progress()
            mend = harm(broker)
            eventually(in_sync, [2] * 8, ignoring=[KafkaError])
            sent = feed.events + 500
            eventually(lambda sent=sent: read_counter(site, "events") >= sent)
            ask(site, harm.__name__)
            mend()
            eventually(in_sync, [3] * 8, ignoring=[KafkaError])
    feed.check(*workers)


@pytest.mark.slow
def test_a_long_outage_leaves_no_sockets_open(make_site):
    worker = make_site(kafka=f"{HOST}:{free_port()}").serve()

    def most_files():
        counts = []
        for _ in range(24):
            counts.append(sum(child.num_fds() for child in children(worker)))
            time.sleep(0.5)
        return max(counts)

    first, _, last = most_files(), most_files(), most_files()
    assert last < first + 25  # some 120 connections are refused between the two


def has_fetch(piece):
    """Several requests may come together. Each has its length, and then its kind: 1 is Fetch."""
    return bool(piece) and (piece[4:6] == b"\0\1" or has_fetch(piece[4 + int.from_bytes(piece[:4]) :]))


@pytest.mark.slow
def test_consumers_that_stall_are_built_anew(make_feed, own):
    port = free_port()
    proxy, kafka = own(Proxy(port)), Kafka(listeners={"PROXIED": "PLAINTEXT"})
    listeners = ",".join(f"{name}://{address}" for name, address in kafka.addresses.items())
    for key, at in (("listeners", port), ("advertised.listeners", proxy.port)):
        configure(kafka, key, listeners.replace(kafka.addresses["PROXIED"], f"{HOST}:{at}"))
    feed = make_feed(own(kafka).address)
    worker = feed.site.serve(kafka=f"{HOST}:{proxy.port}")
    ask(feed.site, "before")
    with feed.flowing():
        feed.wait_for_progress()
        proxy.fate = lambda piece: "swallow" if has_fetch(piece) else None  # heartbeats and metadata pass
        time.sleep(1)  # Kafka may hold a fetch that has passed
        feed.site.send("requests", {"experiment": "home", "arms": ["a"]})
        eventually(lambda: "requests has lag and makes no progress" in worker.log)
        assert metric(worker, "consumer_lag_records") > 0
        eventually(lambda: metric(worker, "consumer_rebuilds_total") >= 2)  # ingest's too
        proxy.fate = lambda request: None
    feed.check(worker)
    ask(feed.site, "after")
