import time
from collections import Counter

from tests.support.model import Sent
from worker.schema.definitions import Definition


def shown(experiment="home", arm="a", **fields):
    return Sent("impressions", time.time(), {"experiment": experiment, "arm": arm} | fields)


def reasons(direct):
    return Counter(problem.code for problem in direct.refused)


def test_a_flood_of_arms_stops_at_the_limit_and_declared_arms_still_count(direct):
    direct.store.define("home", Definition(["a"]))
    direct.count(*(shown(arm=f"user{n}") for n in range(10_500)), shown())
    assert reasons(direct) == {"too_many_arms": 500}
    assert "10000 arms" in direct.refused[0].message
    assert direct.cells("home")["home", "a", "", ""] == (1, 0)


def test_a_flood_of_experiments_stops_at_the_cap_and_declared_ones_still_count(make_direct):
    direct = make_direct(max_experiments=5)
    direct.store.define("home", Definition(["a"]))
    direct.count(*(shown(f"user{n}") for n in range(100)), shown(), shown(arm="new"), shown("user0"))
    assert reasons(direct) == {"too_many_experiments": 95}
    assert len(direct.cells("home")) == 2
    direct.store.purge("user0")
    direct.count(shown("another"))
    assert direct.cells("another") == {("another", "a", "", ""): (1, 0)}


def test_experiments_up_to_the_cap_count_on_many_shards(make_direct):
    direct = make_direct(shards=16)
    direct.count(*(shown(f"slot-{n}") for n in range(1000)))
    assert not direct.refused


def test_segments_past_the_cap_count_for_their_arm(make_direct):
    direct = make_direct(max_segments=2)
    direct.count(*(shown(segment=f"user{n}") for n in range(100)))
    assert {cell[2]: sums[0] for cell, sums in direct.cells("home").items()} == {
        "user0": 1,
        "user1": 1,
        "": 98,
    }
    assert direct.counter("unsegmented") == 98


def test_cells_are_capped_over_all_experiments(make_direct):
    direct = make_direct(max_cells=10)
    direct.store.define("home", Definition(["a"]))
    direct.count(*(shown(f"e{n % 5}", f"arm{n}") for n in range(30)), shown(segment="de"))
    assert reasons(direct) == {"too_many_cells": 20}
    assert direct.cells("home").keys() <= {("home", "a", "", ""), ("home", "a", "de", "")}
    assert sum(shown for shown, _ in direct.cells("home").values()) == 1
