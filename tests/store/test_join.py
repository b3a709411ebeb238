import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import model
from tests.support.model import Sent
from worker.schema.batch import Partition, Position
from worker.schema.definitions import Definition

NOW, HOUR = int(time.time()) - 86400, 3600
PARTITION = Partition("events", 0, "id")


def shown(id, at=0, arm="a"):
    return Sent("impressions", NOW + at, {"experiment": "home", "decision_id": id, "arm": arm})


def paid(id, at=0, reward=1):
    return Sent("rewards", NOW + at, {"experiment": "home", "decision_id": id, "reward": reward})


def sweep_to(direct, clock):
    direct.shard.call("HSET", direct.shard.keys["offsets"], PARTITION.key, str(Position("id", 0, clock)))
    direct.shard.call("HDEL", direct.shard.keys["meta"], "backlog")
    (writer,) = direct.writers
    writer.partitions, writer.needs_sweep = [PARTITION], True
    while writer.needs_sweep:
        writer.note({})
    writer.partitions = []
    return int(direct.shard.read("meta")["join_decisions"])


# Times crowd the edges of the window.
moments = st.builds(lambda half, ms: half * HOUR / 2 + ms / 1000, st.integers(0, 6), st.integers(-1, 1))
reports = st.lists(st.tuples(moments, st.none() | st.sampled_from([-1, 0, 0.25, 1 + 2**-30, 2])), max_size=12)


@given(st.lists(reports, min_size=1, max_size=4), st.data())
@settings(derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))
def test_any_order_and_any_batching_give_the_models_counts(make_direct, decisions, data):
    direct = make_direct()
    direct.store.define("home", Definition(["a"], reward_range=(-1, 2)))
    sent = [
        shown(id, at, arm=f"arm{id % 2}") if reward is None else paid(id, at, reward)
        for id, some in enumerate(decisions)
        for at, reward in some
    ]
    left = data.draw(st.permutations(sent))
    while left:
        size = data.draw(st.integers(1, len(left)))
        direct.count(*left[:size])
        left = left[size:]
        if size % 2:
            direct.do()
    assert direct.cells("home") == model.expected(sent)


@pytest.mark.parametrize("shards", [1, 3])
def test_counts_hold_while_the_table_grows(make_direct, shards):
    direct, names = make_direct(shards=shards), ("home", "shop", "news", "mail")
    sent = model.traffic(20_000, seed=1, experiments=names, span=600)
    for start in range(0, len(sent), 3000):
        direct.count(*sent[start : start + 3000])
        if start % 2000:
            direct.do()
    assert {cell: sums for name in names for cell, sums in direct.cells(name).items()} == model.expected(sent)
    assert max(int(catalog.shard.read("meta")["join_size"]) for catalog in direct.store.catalogs) > 300


def test_the_documented_hashes_show_each_arms_counts(direct):
    direct.count(shown(1), shown(2), shown(3, arm="b {é}"), paid(1, reward=0.25))
    direct.do()
    client, prefix = direct.store.client, direct.store.settings.namespace
    assert client.hgetall(f"{prefix}:{{0}}:impressions:home") == {b"a": b"2", "b {é}".encode(): b"1"}
    assert client.hgetall(f"{prefix}:{{0}}:rewards:home") == {b"a": b"0.25", "b {é}".encode(): b"0"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("times", "winner"), [((10, 0), "b"), ((0, 10), "a"), ((0, 0), "a")])
def test_the_earlier_impression_wins_a_conflict_and_a_tie_goes_by_name(direct, order, times, winner):
    first, second = [shown(1, times[0], "a"), shown(1, times[1], "b")][::order]
    direct.count(first, paid(1))
    direct.count(second)
    assert direct.cells("home") == {("home", winner, "", ""): (1, 1)}
    assert (direct.counter("conflicts"), direct.counter("duplicates")) == (1, 0)


def test_a_reward_is_kept_to_its_last_digit(direct):
    direct.store.define("home", Definition(["a"], reward_range=(0, 100)))
    direct.count(paid(1, reward=19.99), paid(2, reward=0.1))
    direct.count(shown(1), shown(2, arm="b"))
    direct.count(paid(1, reward=19.99), paid(1, reward=3.3))
    assert direct.cells("home") == {("home", "a", "", ""): (1, 19.99), ("home", "b", "", ""): (1, 0.1)}


@pytest.mark.parametrize("days", [-400, 400])
def test_reports_far_from_their_arrival_keep_their_times_and_amounts(direct, days):
    at, now = days * 86400 + 0.123, int(time.time())
    direct.count(shown(1, at), shown(2, at, "b"), paid(3, at + HOUR, 0.1), clock=now)
    direct.count(paid(1, at + HOUR), paid(2, at + HOUR + 0.001), shown(3, at, "c"), clock=now)
    assert {cell[1]: sums for cell, sums in direct.cells("home").items()} == {
        "a": (1, 1),
        "b": (1, 0),
        "c": (1, 0.1),
    }


def test_one_id_in_two_experiments_is_two_decisions(direct):
    direct.count(
        shown(1), Sent("impressions", NOW, {"experiment": "shop", "decision_id": 1, "arm": "a"}), paid(1)
    )
    assert direct.cells("shop") == {("shop", "a", "", ""): (1, 0)}
    assert direct.cells("home") == {("home", "a", "", ""): (1, 1)}


def test_an_id_reported_without_end_takes_no_more_room(direct):
    direct.count(
        *(each for n in range(1000) for each in (shown("undefined", n), paid("undefined", n, n / 2000)))
    )
    assert direct.cells("home") == {("home", "a", "", ""): (1, 999 / 2000)}
    assert sum(map(len, direct.store.client.hvals(direct.shard.keys["joins"]))) <= 12 * 2 * 20


def test_a_reward_is_unmatched_once_its_window_has_closed(direct):
    direct.count(paid("early"), paid("orphan"))
    assert (direct.counter("waiting"), direct.counter("unmatched")) == (2, 0)
    direct.count(shown("early", at=5))
    assert sweep_to(direct, NOW + HOUR) == 2
    assert sweep_to(direct, NOW + 2 * HOUR) == 0
    assert (direct.counter("waiting"), direct.counter("unmatched")) == (0, 1)


def test_expiry_frees_the_old_and_keeps_the_rest_as_the_table_shrinks(direct):
    direct.count(*(shown(n, at=0 if n % 10 else 2 * HOUR) for n in range(20_000)))
    assert sweep_to(direct, NOW) == 20_000
    assert sweep_to(direct, NOW + 2 * HOUR) == 2000
    sweep_to(direct, NOW + 2 * HOUR)
    assert int(direct.shard.read("meta")["join_size"]) < 300
    direct.count(*(paid(n, at=2 * HOUR) for n in range(0, 20_000, 10)))
    assert direct.cells("home") == {("home", "a", "", ""): (20_000, 2000)}


def test_an_event_that_arrives_old_is_kept_a_full_window(direct):
    direct.count(shown(1, at=-10 * HOUR), clock=NOW)
    assert sweep_to(direct, NOW + HOUR) == 1
