"""Counts hold when timestamps are unusable, when history ages, and when topics get ids."""

import os
import time
from datetime import UTC, datetime

import pytest

from tests.support import eventually

HOUR = 3600
# Kafka timestamps, which should be milliseconds, given the time in seconds.
STAMPS = {"-1": lambda now: -1, "0": lambda now: 0, "seconds": int}


def send_stamped(site, topic, value, timestamp):
    site.send(topic, value, at=timestamp / 1000)


@pytest.mark.parametrize("stamp", STAMPS)
def test_a_record_without_a_usable_timestamp_still_joins(shared_site, shared, name, stamp):
    odd, usual = STAMPS[stamp](time.time()), time.time() * 1000
    for arm, (shown_at, paid_at) in {"a": (odd, usual), "b": (usual, odd), "c": (odd, odd)}.items():
        event = {"experiment": name, "decision_id": arm, "arm": arm, "reward": 1}
        send_stamped(shared_site, "impressions", event, shown_at)
        send_stamped(shared_site, "rewards", event, paid_at)
    wanted = dict.fromkeys("abc", (1, 1))
    eventually(lambda: shared.counts(name), wanted, timeout=15)
    for arm, timestamp in (("a", usual), ("b", usual), ("c", odd)):  # repeats
        event = {"experiment": name, "decision_id": arm, "arm": arm}
        send_stamped(shared_site, "impressions", event, timestamp)
    for partition in range(4):  # once these are counted, so is every repeat
        shared_site.send("impressions", {"experiment": name, "arm": "last"}, partition=partition)
    eventually(lambda: shared.counts(name), wanted | {"last": (4, 0)}, timeout=15)


def test_a_short_cut_takes_no_more_once_its_hour_is_old(site, tmp_path, monkeypatch):
    nine = time.time() // HOUR * HOUR - 30 * HOUR

    def cut(start, end):
        start, end = (datetime.fromtimestamp(nine + 60 * minute, UTC).isoformat() for minute in (start, end))
        site.run("cut", "home", "--from", start, "--to", end, "--yes")

    # Every Python process started in this block believes that it is one minute past ten on that day.
    (tmp_path / "sitecustomize.py").write_text(
        f"import time\nreal = time.time\ntime.time = lambda: real() - {time.time() - nine - HOUR - 60}\n"
    )
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        worker = site.serve(roles="ingest")
        for minute in range(60):
            event = {"experiment": "home", "arm": "blue", "event_count": 100}
            site.send("impressions", event, at=nine + 60 * minute)
        eventually(lambda: worker.counts("home"), {"blue": (6000, 0)})
        cut(0, 5)
        eventually(lambda: worker.counts("home"), {"blue": (5500, 0)})
        worker.stop()

    cut(-120, -60)  # an empty hour; a cut goes over all of the experiment's history
    worker = site.serve(roles="ingest")
    assert worker.counts("home") == {"blue": (5500, 0)}
    cut(0, 60)
    eventually(lambda: worker.counts("home").get("blue", (0, 0)), (0, 0))


def test_a_topic_that_gains_or_loses_its_id_is_not_read_again(site):
    event = {"experiment": "home", "arm": "blue"}
    site.create_topic("impressions", partitions=1)
    site.send("rewards", event | {"reward": 40})  # refused, and retried at the end
    for round_, version in enumerate(("2.7", None, "2.7"), 1):
        site.send("impressions", *[event] * 10)
        worker = site.serve(roles="ingest", kafka_api_version=version)
        site.send("impressions", {"experiment": "home", "arm": f"end {round_}"})
        eventually(lambda worker=worker, end=f"end {round_}": end in worker.counts("home"))
        eventually(lambda worker=worker: worker.metrics().total("bandit_events_rejected_total"))
        assert worker.counts("home")["blue"] == (10 * round_, 0)
        if round_ < 3:
            worker.stop()
    worker.declare("home", ["blue"], reward_range=[0, 100])
    assert "Accepted: 1." in site.run("dead-letters", "--retry").stdout
    eventually(lambda: worker.counts("home")["blue"], (30, 40))
