"""Counts depend on the records' timestamps, and join state is freed by them."""

import time
from collections import defaultdict
from datetime import UTC, datetime

import pytest

from tests.faults.rig import metric, opened, read_counter, wait_for_metric
from tests.support import eventually

HOUR, DAY = 3600, 86400


@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_days_backlog_joins_as_live_traffic_would_in_bounded_memory(make_feed, replicas):
    feed = make_feed(roles="ingest", attribution_window="30m")
    site, records = feed.site, defaultdict(list)
    # Some rewards come too late. A record holds a minute's events, so that few records hold many.
    traffic = feed.traffic(200_000, start=time.time() - DAY, span=DAY - HOUR, delay=1900)
    feed.expect(traffic := [sent._replace(at=sent.at // 60 * 60) for sent in traffic])
    for topic, at, event in traffic:
        records[topic, at].append(event)
    feed.write(((topic, at, events) for (topic, at), events in records.items()), partitions=3)
    # One partition is slow to read, and join state can be freed only as it advances.
    for minute in range(0, DAY - HOUR, 60):
        at = round((traffic[0].at + minute) * 1000)
        feed.producer.produce(site.topic("rewards"), b"[]".ljust(50_000), partition=3, timestamp=at)
    feed.write([])
    workers, held = [site.serve(wait=False) for _ in range(replicas)], [0]
    while read_counter(site, "events") < feed.events:
        with opened(site) as shards:
            held.append(sum(int(shard.read("meta").get("join_decisions", 0)) for shard in shards))
        time.sleep(0.02)
    feed.check(*workers)
    assert 0 < max(held) < 100_000


def test_a_backfill_of_last_week_joins_beside_live_traffic(make_feed):
    feed = make_feed()
    site, worker = feed.site, feed.site.serve()
    feed.send()
    feed.check()
    feed.expect(backfill := feed.traffic(3000, start=time.time() - 7 * DAY, span=DAY, delay=4000))
    rewards = [sent for sent in backfill if sent.topic == "rewards"]
    feed.write(sent for sent in backfill if sent.topic == "impressions")
    eventually(lambda: read_counter(site, "events"), feed.events - len(rewards))
    wait_for_sweeps(worker)
    feed.write(rewards)
    feed.check(worker)


def wait_for_sweeps(worker):
    """Until join state has been looked over with every partition's clock past this moment."""
    now = time.time()
    eventually(lambda: metric(worker, "watermark_timestamp_seconds") > now)


def test_idle_partitions_do_not_hold_join_state(make_feed):
    feed = make_feed(attribution_window="2s")
    worker = feed.site.serve()
    feed.expect(traffic := feed.traffic(500, delay=0.5))
    feed.write(traffic, partitions=1)
    feed.check(worker)
    shown = {sent.event.get("decision_id") for sent in traffic if sent.topic == "impressions"}
    orphans = {sent.event.get("decision_id") for sent in traffic} - shown
    wait_for_metric(worker, "join_decisions", 0)
    assert metric(worker, "unmatched_rewards_total") == len(orphans) > 0
    assert metric(worker, "unmatched_rewards_waiting") == 0


def test_records_from_2099_expire_nothing(make_feed):
    feed, future = make_feed(), datetime(2099, 1, 1, tzinfo=UTC).timestamp()
    worker = feed.site.serve()
    feed.expect(traffic := feed.traffic(500))
    feed.write(sent for sent in traffic if sent.topic == "impressions")
    feed.send(1, start=future)
    feed.send(1000, start=future)  # enough to be most of every partition
    wait_for_sweeps(worker)
    assert metric(worker, "watermark_timestamp_seconds") < time.time()
    feed.write(sent for sent in traffic if sent.topic == "rewards")
    feed.check(worker)
