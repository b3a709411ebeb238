"""The store goes on, and stays exact, when Redis is emptied, full or rolled back, or a clock is wrong."""

import threading
import time

import pytest

from tests.support import Site
from tests.support.direct import Direct
from tests.support.model import Sent
from tests.support.waiting import eventually
from worker.sandbox.servers import Redis
from worker.schema.definitions import Definition
from worker.schema.store_settings import Revised
from worker.store import recount, removal, upkeep
from worker.store.history import DAY, HOUR


def shown(experiment="home", arm="a", ago=0):
    return Sent("impressions", time.time() - ago, {"experiment": experiment, "arm": arm})


def keys_of(direct):
    return direct.store.client.keys(f"{direct.store.settings.namespace}:*")


@pytest.fixture
def stand_in(monkeypatch):
    """Starts a serving process's stand-in for the chores, with little patience."""
    monkeypatch.setattr(upkeep, "_NEGLECTED_SECONDS", 0.1)
    stop, threads = threading.Event(), []

    def start(direct):
        threads.append(threading.Thread(target=upkeep.stand_in, args=(direct.store.catalogs, stop)))
        threads[-1].start()

    yield start
    stop.set()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("chore", [upkeep.publish, upkeep.fold])
def test_a_chore_may_be_the_first_to_find_redis_emptied(direct, chore):
    direct.count(shown())
    direct.store.client.delete(*keys_of(direct))
    direct.do(chore)
    direct.count(shown())
    direct.do()
    assert direct.by_arm("home")[0] == {b"a": b"1"}


def test_a_window_that_grows_while_minutes_become_hours_loses_no_history(direct, monkeypatch):
    direct.count(shown())
    direct.do()
    other, later = Direct(direct.store.settings), time.time() + 4 * HOUR
    other.store.configure({"attribution_window": Revised(1, DAY)})
    monkeypatch.setattr(time, "time", lambda: later)
    direct.do(upkeep.age)
    direct.store.define(
        "home", Definition(arms=("a",), half_life="7d")
    )  # the totals are worked out from the history
    direct.do()
    assert direct.cells("home") == {("home", "a", "", ""): (1, 0)}


def test_a_purge_that_stopped_halfway_is_finished_on_a_full_redis(stand_in, monkeypatch):
    with Redis() as server:
        direct = Direct(Site("unused:1", server.url).settings)
        direct.count(shown(), *(shown("junk", str(n)) for n in range(100)))
        direct.store.client.config_set("maxmemory", 1)
        with monkeypatch.context() as patch:
            patch.setattr(recount, "_SECONDS_A_STEP", 0)
            direct.store.purge("junk")
        stand_in(direct)
        eventually(lambda: direct.shard.call("HLEN", direct.shard.keys["names"]), 1, timeout=5)


def test_the_journal_is_folded_and_trimmed_after_rediss_clock_has_gone_back(direct, stand_in):
    ahead = int(time.time() + DAY)
    for _ in range(5):
        direct.count(shown())
    direct.do()
    folded = direct.shard.read("meta")["folded"]
    direct.shard.call(
        "HSET", direct.shard.keys["meta"], "trim_to", folded, "trim_at", ahead, "folded_at", ahead
    )
    stand_in(direct)
    eventually(lambda: direct.shard.call("XLEN", direct.shard.keys["journal"]), 1, timeout=5)


def test_names_that_redis_lost_are_dropped_though_a_writers_clock_was_ahead(direct, monkeypatch):
    client, other = direct.store.client, Direct(direct.store.settings)
    with monkeypatch.context() as patch:
        ahead = time.time_ns() + 60 * 10**9
        patch.setattr(time, "time_ns", lambda: ahead)
        direct.count(shown(arm="a"))
    replica = {key: client.dump(key) for key in keys_of(direct)}
    direct.count(shown(arm="lost"))
    client.delete(*keys_of(direct))
    for key, value in replica.items():
        client.restore(key, 0, value)
    other.count(shown(arm="b"))
    direct.count(shown(arm="lost"))
    direct.do()
    assert {cell[1]: sums[0] for cell, sums in direct.cells("home").items()} == {"a": 1, "b": 1, "lost": 1}


def test_the_journal_goes_on_however_long_rediss_clock_is_behind_it(direct):
    def last_sequence():
        ((entry_id, _),) = direct.shard.call("XREVRANGE", key, "+", "-", "COUNT", 1)
        return entry_id.decode().split("-")

    key = direct.shard.keys["journal"]
    direct.shard.call("XSETID", key, f"{int((time.time() + DAY) * 1000)}-0")
    for _ in range(3):
        direct.count(shown())
        direct.do()
        milliseconds, sequence = last_sequence()
        direct.shard.call("XSETID", key, f"{milliseconds}-{int(sequence) + 600_000}")  # as if written
    assert direct.by_arm("home")[0] == {b"a": b"3"}


def test_a_forgotten_arm_that_is_declared_keeps_its_new_counts_when_it_leaves_the_definition(direct):
    direct.count(shown())
    removal.apply_forget(direct.catalog, "home", removal.plan_forget(direct.catalog, "home", "arm", "a"))
    direct.store.define("home", Definition(arms=("a", "b")))
    direct.count(shown(), shown())
    direct.store.define("home", Definition(arms=("b",), half_life="7d"))
    direct.do()
    assert direct.cells("home") == {("home", "a", "", ""): (2, 0)}
