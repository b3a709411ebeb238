"""The store goes on, and stays exact, when Redis is emptied, full or rolled back, or a clock is wrong."""

import threading
import time

import pytest

from tests.support.direct import Direct
from tests.support.model import Sent
from worker.schema.definitions import Definition
from worker.schema.store_settings import Revised
from worker.store import removal, upkeep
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


def test_a_forgotten_arm_that_is_declared_keeps_its_new_counts_when_it_leaves_the_definition(direct):
    direct.count(shown())
    removal.apply_forget(direct.catalog, "home", removal.plan_forget(direct.catalog, "home", "arm", "a"))
    direct.store.define("home", Definition(arms=("a", "b")))
    direct.count(shown(), shown())
    direct.store.define("home", Definition(arms=("b",), half_life="7d"))
    direct.do()
    assert direct.cells("home") == {("home", "a", "", ""): (2, 0)}
