"""Corners of the conversion from format 1, on stores that release 0.1.0's own code has filled."""

import threading
import time

import numpy as np
import pytest

from tests.support import eventually
from tests.support.direct import Direct
from tests.support.release import fill_old
from worker.schema.definitions import Definition
from worker.store import history, removal
from worker.store.counts import FADED, RECENCY, Counts
from worker.store.follower import Follower
from worker.store.migration import retirement, steps

HOUR, DAY = 3600, 86400


def upgraded(site):
    steps.open_upgraded(site.settings, lambda: None, threading.Event())
    return Direct(site.settings)


def shown(at, arm="a", **more):
    return "impressions", at, {"experiment": "e", "arm": arm, **more}


def paid(at, decision_id, reward=1):
    return "rewards", at, {"experiment": "e", "decision_id": decision_id, "reward": reward}


def blocks(direct):
    counts = Counts()
    with direct.shard.session() as session:
        counts.load(session, sorted(direct.catalog.names.pages))
    return counts.blocks


def test_a_cut_that_was_not_finished_holds_and_takes_no_more_than_its_span(site):
    now = time.time()
    minute, hour = int(now - 600) // 60 * 60, int(now - 2 * DAY) // HOUR * HOUR
    times = [now - 50 * DAY, hour + 5, hour + HOUR + 1800, minute + 5, minute + 65]
    cuts = [(hour, hour + HOUR), (hour + HOUR, hour + HOUR + 120), (minute, minute + 60)]
    fill_old(site, [shown(at) for at in times], cuts={"e": cuts})
    direct = upgraded(site)
    assert direct.cells("e") == {("e", "a", "", ""): (3, 0)}
    assert direct.by_arm("e") == [{b"a": b"3"}, {b"a": b"0"}]

    removal.apply_cut(
        direct.catalog, "e", removal.plan_cut(direct.catalog, "e", minute + 60, minute + 120, now)
    )
    assert direct.cells("e") == {("e", "a", "", ""): (2, 0)}


def test_a_converted_store_is_as_if_it_had_counted_the_events_itself(make_site):
    now, rng, records = time.time(), np.random.default_rng(1), []
    for number in range(6000):  # enough cells and buckets for several transactions
        at, name = now - 900 - rng.uniform(0, rng.choice([1800, 25 * DAY, 60 * DAY])), f"d{number}"
        records.append(shown(at, f"arm{number % 70}", segment=f"s{number % 3}", decision_id=name))
        if number % 4 == 0:
            records.append(paid(at + rng.uniform(0, 600), name, rng.choice([1, 0.5, 0.1]).item()))
    records = [(topic, float(at), event) for topic, at, event in records]
    old, fresh = make_site(), Direct(make_site().settings)
    fill_old(old, records, definitions={"e": {"arms": ["arm0"], "half_life": "1d"}})
    converted = upgraded(old)
    fresh.store.define("e", Definition(["arm0"], half_life="1d"))
    fresh.count(*records)
    # Larger rewards replace the old ones, in the cells and buckets of their impressions.
    late = [paid(at + 1, event["decision_id"]) for topic, at, event in records if topic == "impressions"][::7]
    for direct in (converted, fresh):
        direct.count(*late)
        direct.do()
        direct.catalog.sync()

    assert converted.cells("e") == {cell: pytest.approx(sums) for cell, sums in fresh.cells("e").items()}
    assert converted.counter("duplicates") == fresh.counter("duplicates") > 0
    for field in ("join_rows", "join_decisions"):
        assert converted.shard.read("meta")[field] == fresh.shard.read("meta")[field]
    mine, theirs = blocks(converted), blocks(fresh)
    assert mine["delays"].sum(0).tolist() == theirs["delays"].sum(0).tolist()
    faded, recency = (
        [each["sums"][..., part].sum((0, 1)) for each in (mine, theirs)] for part in (FADED, RECENCY)
    )
    assert faded[0] == pytest.approx(faded[1], rel=0.01)
    assert recency[0][6:] == pytest.approx(recency[1][6:], rel=0.02)  # from a quarter of an hour up
    with converted.shard.session() as session:
        found = history.read(session, sorted(converted.catalog.names.pages))
        in_history = sum(rows["sums"][:, :3].sum(0) for _, rows in found)
    assert in_history == pytest.approx(mine["sums"][..., :3].sum((0, 1)))


def test_records_with_odd_timestamps_find_their_partners_after_the_upgrade(site):
    now = time.time()
    stamps = {"none": -0.001, "seconds": now / 1000, "microseconds": now * 1000}
    fill_old(site, [shown(at, name, decision_id=name) for name, at in stamps.items()])
    direct = upgraded(site)
    direct.count(*(paid(now, name) for name in stamps))
    assert direct.cells("e") == {("e", name, "", ""): (1, 1) for name in stamps}


def test_retirement_leaves_only_format_2_and_mends_the_documented_hashes(site, monkeypatch):
    fill_old(site, [shown(time.time(), decision_id="1")], definitions={"e": {"arms": ["a"]}})
    direct, stop = upgraded(site), threading.Event()
    client, keys = direct.store.client, direct.shard.keys
    direct.count(paid(time.time(), "1"))
    direct.do()
    client.unlink(*keys.by_arm("e"))  # as an old replica does that puts back a purge
    monkeypatch.setattr(retirement, "SILENT_ROUNDS", 1)
    threading.Thread(target=steps.see_through, args=(direct.store, stop), daemon=True).start()
    try:
        eventually(lambda: client.hgetall(keys.marker), {b"format": b"2"})
    finally:
        stop.set()
    left = {key.decode() for key in client.keys(f"{site.settings.namespace}:*")}
    assert {key for key in left if ":v2:" not in key} == {keys.marker, *keys.by_arm("e")}
    assert direct.by_arm("e") == [{b"a": b"1"}, {b"a": b"1"}]


def test_a_reader_of_a_converted_store_notices_that_redis_is_emptied_at_once(site):
    fill_old(site, [shown(time.time())])
    time.sleep(1 - time.time() % 1)  # so that all which follows is in one second
    direct = upgraded(site)
    follower = Follower(direct.catalog)
    follower.poll()
    direct.store.client.unlink(*direct.store.client.keys(f"{site.settings.namespace}:*"))
    direct.count(shown(time.time()))
    assert follower.poll().counts.blocks["sums"][..., 0].sum() == 1
