"""One Redis server that loses replies, refuses writes, restarts, or loses data."""

import itertools
import threading
import time
from datetime import UTC, datetime

import pytest

from tests.faults.harms import OUTAGES, emptied, full, rolled_back
from tests.faults.proxy import Proxy
from tests.faults.rig import command, metric, read_counter, wait_for_metric
from tests.support import eventually, model
from worker.sandbox.process import HOST, free_port


@pytest.mark.parametrize("shards", [1, 3])
def test_a_call_whose_reply_is_lost_counts_once(make_feed, own, redis, shards):
    proxy = own(Proxy(redis.port))
    feed = make_feed(redis=redis.url, shards=shards)
    worker = feed.site.serve(redis=f"redis://{HOST}:{proxy.port}")
    fates = {  # by what only a commit of events says, a flush of selections, and a fold or a publishing
        b"\r\ncommits\r\n": itertools.cycle([None] * 3 + ["lose reply", None, "lose reply"]),
        b":flushes\r\n": itertools.cycle(["lose reply", None, None]),
        b"\r\nfolded\r\n": itertools.cycle(["lose reply", None]),
        b"\r\npublished\r\n": itertools.cycle(["lose reply", None]),
    }
    proxy.fate = lambda request: next((next(fates[word]) for word in fates if word in request), None)
    selections = 0
    with feed.flowing():
        while proxy.lost_replies < 30:
            selections += len(worker.select_many(7, "home", arms=["a", "b"]))
            feed.wait_for_progress()
    feed.check(worker)
    wait_for_metric(worker, "selections_total", selections)


def test_a_commit_that_reaches_redis_after_it_was_given_up_and_made_again_is_refused(make_feed, own, redis):
    proxy, may_pass = own(Proxy(redis.port)), threading.Event()
    feed = make_feed(redis=redis.url)
    worker = feed.site.serve(redis=f"redis://{HOST}:{proxy.port}")
    feed.send(30)
    feed.check()

    def hold_back_one_commit(request):
        if b"\r\ncommits\r\n" in request and b"EXEC" in request:
            proxy.fate = lambda _: None
            may_pass.wait()
            return "lose reply"
        return None

    proxy.fate = hold_back_one_commit
    feed.send(30)  # few enough for a commit to come in one piece
    feed.check()
    may_pass.set()
    eventually(lambda: proxy.lost_replies)
    feed.check(worker)
    assert metric(worker, "commit_retries_total") == 1


def test_flushed_scripts_are_no_error(make_feed, redis):
    feed = make_feed(redis=redis.url)
    worker = feed.site.serve()
    with feed.flowing():
        for _ in range(5):
            command(redis, "SCRIPT", "FLUSH")
            feed.wait_for_progress()
    feed.check(worker)
    assert '"warning"' not in worker.log
    assert '"error"' not in worker.log


@pytest.mark.parametrize(
    ("outage", "seconds"),
    [*((outage, 0) for outage in OUTAGES), pytest.param(full, 70, marks=pytest.mark.slow)],
)
def test_while_redis_cannot_write_selection_goes_on_and_ingest_waits(make_feed, redis, outage, seconds):
    feed = make_feed(redis=redis.url)
    worker = feed.site.serve()
    worker.declare("home", "abcde")
    with feed.flowing():
        feed.wait_for_progress()
        mend = outage(redis)
        wait_for_metric(worker, "ingest_blocked", 1)
        selections, until = len(worker.select_many(50, "home")), time.monotonic() + seconds
        eventually(lambda: metric(worker, "consumer_lag_records") and time.monotonic() > until, timeout=120)
        mend()
    feed.check(worker)
    for name, value in [("selections_total", selections), ("ingest_blocked", 0), ("consumer_lag_records", 0)]:
        wait_for_metric(worker, name, value)


@pytest.mark.parametrize(
    ("loss", "shards"),
    [
        (emptied, 3),
        (rolled_back, 1),
        *(pytest.param(*more, marks=pytest.mark.slow) for more in [(emptied, 1), (rolled_back, 3)]),
    ],
)
def test_what_redis_loses_is_put_back_and_the_last_snapshot_serves_meanwhile(make_feed, redis, loss, shards):
    feed = make_feed(redis=redis.url, shards=shards)
    site, hour = feed.site, (time.time() // 3600 - 5) * 3600
    selector, ingest = site.serve(roles="select"), site.serve(roles="ingest")
    selector.declare("home", "abcde")
    feed.write(bad_hour := model.traffic(200, "bad hour", ["home"], start=hour + 600, span=600))
    feed.events += len(bad_hour)
    feed.send()
    eventually(lambda: read_counter(site, "events"), feed.events)
    lose = loss(redis)

    span = [datetime.fromtimestamp(moment, UTC).isoformat() for moment in (hour, hour + 3600)]
    site.run("cut", "home", "--from", span[0], "--to", span[1], "--yes")
    feed.send()
    feed.check(selector)
    selector.call("DELETE", "/v1/experiments/cart", purge="true")
    feed.counts = {cell: sums for cell, sums in feed.counts.items() if cell[0] != "cart"}
    selector.declare("home", "ab", policy="thompson")
    selector.call("POST", "/v1/experiments/home/arms/a/pause")
    feed.send()
    feed.check(selector)
    impressions = metric(selector, "impressions_total")

    ingest.stop()
    lose()
    wait_for_metric(selector, "store_rebuilding", 1)
    assert {answer["arm"] for answer in selector.select_many(50, "home")} == {"b"}
    assert metric(selector, "impressions_total") == impressions
    ingest.start()  # it remembers nothing

    exported = set()

    def is_rebuilt():
        exported.add((scrape := selector.metrics()).total("bandit_impressions_total"))
        return not scrape.total("bandit_store_rebuilding")

    eventually(is_rebuilt)
    assert exported == {impressions}
    feed.send()
    feed.check(selector, ingest.wait_ready())
    home = ingest.experiment("home")
    assert (home["arms"], home["paused"], home["policy"]) == (["a", "b"], ["a"], "thompson")


@pytest.mark.parametrize("loss", [emptied, rolled_back])
def test_a_running_ingest_reads_again_what_redis_loses(make_feed, redis, loss):
    feed = make_feed(redis=redis.url)
    worker = feed.site.serve()
    with feed.flowing():
        feed.wait_for_progress()
        lose = loss(redis)
        feed.wait_for_progress()
        lose()
    feed.check(worker)
    command(redis, "FLUSHALL")  # with no traffic to show it
    feed.check(worker)


def test_a_redis_that_may_evict_keys_is_refused(make_site, redis):
    command(redis, "CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    done = make_site(redis=redis.url).run("serve", check=False, listen=f"{HOST}:{free_port()}")
    assert done.returncode == 1
    assert "noeviction" in done.stderr
    assert command(redis, "DBSIZE") == 0
