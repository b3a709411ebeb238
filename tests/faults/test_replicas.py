"""Workers that are killed, frozen, added and stopped."""

import json
import random
import socket
import time

import httpx
import pytest

from tests.faults.rig import children, members, metric, read_counter, wait_for_metric
from tests.support import eventually
from worker.sandbox.process import HOST


@pytest.mark.parametrize("shards", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_100_000_decisions_count_once_under_sigkill_at_random_moments(make_feed, shards):
    feed, rng = make_feed(shards=shards), random.Random(shards)
    feed.send(100_000, span=600)
    kills = 0
    while read_counter(feed.site, "events") < feed.events:
        # A new group each time, so as not to wait for the dead member's session to end.
        worker = feed.site.serve(roles="ingest", group=f"{feed.site.settings.namespace}-{kills}", wait=False)
        goal = min(read_counter(feed.site, "events") + rng.randint(1, 30_000), feed.events)
        while read_counter(feed.site, "events") < goal:
            assert worker.running
            time.sleep(rng.uniform(0, 0.05))
        worker.kill()
        kills += 1
    assert kills >= 3
    feed.check(feed.site.serve())


def test_a_killed_worker_counts_again_within_10_seconds(make_feed):
    feed = make_feed()
    worker = feed.site.serve()
    with feed.flowing():
        feed.wait_for_progress()
        worker.kill()
        worker.start()
        worker.wait_ready("/healthz")  # from here, so that a busy machine's slow start is left out
        feed.wait_for_progress(timeout=10)
    feed.check(worker)


@pytest.mark.parametrize("shards", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_replicas_join_freeze_and_leave_under_traffic(make_feed, shards):
    feed = make_feed(shards=shards, roles="ingest")
    site = feed.site
    with feed.flowing():
        first, second = site.serve(wait=False), site.serve(wait=False)  # they race to make the store
        eventually(lambda: members(site), [4, 4])
        third = site.serve(processes=2)
        eventually(lambda: members(site), [2, 2, 2, 2])
        first.freeze()
        eventually(lambda: members(site), [2, 2, 4])
        feed.wait_for_progress()
        first.thaw()
        eventually(lambda: members(site), [2, 2, 2, 2])
        assert third.stop() == 0
        eventually(lambda: members(site), [4, 4])
    feed.check(first, second)
    assert metric(first, "consumer_rebuilds_total") == metric(second, "consumer_rebuilds_total") == 0


def test_two_consumers_of_the_same_partitions_count_once(make_feed):
    """The worst that a zombie can do, all the time."""
    feed = make_feed(shards=2, roles="ingest")
    workers = [feed.site.serve(group=f"{feed.site.settings.namespace}-{number}") for number in range(2)]
    with feed.flowing():
        eventually(lambda: all("Resuming from where Redis stands" in worker.log for worker in workers))
    feed.check(*workers)


def test_each_process_that_dies_is_replaced(make_feed):
    feed = make_feed()
    worker = feed.site.serve()
    worker.declare("home", "abcde")
    with feed.flowing():
        feed.wait_for_progress()
        for child in (dead := children(worker)):
            child.kill()
        wait_for_metric(worker, "process_restarts_total", len(dead))
    assert worker.wait_ready().select("home")["arm"] in "abcde"
    feed.site.send("requests", {"experiment": "home"})
    eventually(lambda: feed.site.read("decisions"))
    feed.check(worker)


@pytest.mark.slow
def test_a_process_that_hangs_is_replaced(make_feed):
    feed = make_feed()
    worker = feed.site.serve(roles="ingest")
    max(children(worker), key=lambda child: (child.create_time(), child.pid)).suspend()  # ingest starts last
    feed.send()
    eventually(lambda: metric(worker, "process_restarts_total"), 1, timeout=180)
    feed.check(worker)


def test_the_processes_end_with_a_supervisor_that_is_killed(worker):
    worker.child.kill()

    def is_listening():
        try:
            return bool(worker.http.get("/healthz"))
        except httpx.TransportError:
            return False

    eventually(is_listening, False)


def test_sigterm_finishes_the_request_in_hand_flushes_and_leaves_the_group(make_feed):
    feed = make_feed()
    site, worker = feed.site, feed.site.serve()
    body = json.dumps({"experiment": "home", "arms": ["a"]}).encode()
    head = f"POST /v1/select HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n"
    with feed.flowing(), socket.create_connection((HOST, worker.http.base_url.port), 30) as client:
        feed.wait_for_progress()
        client.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert client.recv(1000).startswith(b"HTTP/1.1 100")
        worker.child.terminate()
        eventually(lambda: len(children(worker)), 1)
        client.sendall(body)
        assert client.recv(1000).startswith(b"HTTP/1.1 200")
        assert worker.child.wait(15) == 0
        assert members(site) == []
    worker.start()
    feed.check(worker.wait_ready())
    assert metric(worker, "selections_total") == 1
