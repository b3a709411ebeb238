"""A process may stop between any two commits, or go on after another has taken its place."""

import random
import time

import pytest
from msgspec.structs import replace

from tests.support import model
from tests.support.direct import Direct
from tests.support.model import Sent
from worker.errors import UnavailableError
from worker.store import fold, publish, removal, upkeep
from worker.store.history import DAY
from worker.store.lease import BusyError, leased
from worker.store.selections import Flusher, Selected
from worker.store.session import StaleError

NAMES = [f"e{n}" for n in range(6)]


def published(direct, name):
    shown, paid = direct.by_arm(name)
    return {arm.decode(): (int(shown[arm]), float(paid[arm])) for arm in shown.keys() | paid.keys()}


def shown(experiment="home", arm="a", **fields):
    return Sent("impressions", time.time(), {"experiment": experiment, "arm": arm} | fields)


@pytest.mark.parametrize("seed", range(3))
def test_chores_that_stop_halfway_or_overlap_count_everything_once(direct, monkeypatch, seed):
    monkeypatch.setattr(fold, "_WORK_A_STEP", 1)
    monkeypatch.setattr(fold, "_MOST_ROWS", 150)
    monkeypatch.setattr(publish, "_ARMS_A_STEP", 20)
    rng, other, begun = random.Random(seed), Direct(direct.store.settings), []
    sent = model.traffic(2000, seed, NAMES, span=4 * 3600)
    for start in range(0, len(sent), 100):
        rng.choice([direct, other]).count(*sent[start : start + 100])
        begun += [chore(rng.choice([direct, other]).catalog) for chore in (upkeep.publish, upkeep.fold)]
        for steps in rng.choices(begun[-6:], k=8):
            try:
                next(steps, None)
            except StaleError:
                continue
        if start % 700 == 0:  # a reader that loads blocks of different moments
            assert direct.cells("e0") == {
                c: n for c, n in model.expected(sent[: start + 100]).items() if c[0] == "e0"
            }
    wanted = model.expected(sent)
    for _ in range(2):
        direct.do()
    assert {name: published(direct, name) for name in NAMES} == {n: model.by_arm(wanted, n) for n in NAMES}
    for name in NAMES:  # this has the totals worked out again from the history
        direct.store.edit(name, lambda old: replace(old, cuts=((60, 120),)))
    direct.do()
    assert {cell: sums for name in NAMES for cell, sums in direct.cells(name).items()} == wanted


@pytest.mark.parametrize("meanwhile", ["taken over", "purged", "emptied"])
def test_a_commit_is_refused_if_the_lease_was_lost_meanwhile(direct, meanwhile):
    other, client, key = Direct(direct.store.settings), direct.store.client, direct.shard.keys["counters"]
    with leased(direct.shard, term=0) as lease:
        lease.writes.append(("HSET", key, "late", 1))
        if meanwhile == "taken over":
            other.count(shown())
        elif meanwhile == "purged":
            other.store.purge("home")
        else:
            client.delete(*client.keys(f"{direct.store.settings.namespace}:*"))
        with pytest.raises(StaleError):
            lease.commit()
    assert not client.hexists(key, "late")


def test_a_live_holder_keeps_the_lease(direct):
    other = Direct(direct.store.settings)
    with leased(direct.shard), pytest.raises(BusyError), leased(other.shard, patience=0.1):
        pass


def test_a_writer_that_a_full_redis_refuses_gives_the_lease_back(direct):
    other, client = Direct(direct.store.settings), direct.store.client
    client.config_set("maxmemory", 1)
    try:
        with pytest.raises(UnavailableError, match="maxmemory"):
            direct.count(shown())
        with leased(other.shard, patience=0):
            pass
    finally:
        client.config_set("maxmemory", 0)


def test_a_purged_experiments_blocks_go_to_the_next_with_nothing_left_in_them(direct):
    direct.count(shown("old", event_count=7), shown("old", decision_id=1))
    direct.store.purge("old")
    direct.count(
        shown("new"), Sent("rewards", time.time(), {"experiment": "old", "decision_id": 1, "reward": 1})
    )
    direct.do()
    assert list(direct.catalog.names.pages) == [0]
    assert (direct.cells("old"), direct.by_arm("old")) == ({}, [{}, {}])
    direct.store.edit("new", lambda old: replace(old, cuts=((60, 120),)))
    direct.do()
    assert direct.cells("new") == {("new", "a", "", ""): (1, 0)}


def test_names_that_were_only_selected_or_are_forgotten_give_their_numbers_back(direct, monkeypatch):
    direct.count(shown(), shown(arm="junk", event_count=9))
    removal.apply_forget(direct.catalog, "home", removal.plan_forget(direct.catalog, "home", "arm", "junk"))
    flusher = Flusher(direct.catalog)
    flusher.waiting = [Selected((name, "typo", "", ""), 0, 1, (0, 0, 0)) for name in ("home", "hoem")]
    flusher.send(time.time())

    def cells_after(days):
        later = time.time() + days * DAY
        monkeypatch.setattr(time, "time", lambda: later)
        direct.shard.call("HSET", direct.shard.keys["meta"], "watermark", int(time.time()))
        direct.do(upkeep.age)
        return [cell.arm for page in direct.catalog.names.pages.values() for cell in page.cells if cell]

    assert cells_after(0) == ["a", "", "typo", "typo"]
    assert cells_after(2) == ["a", ""]
    assert cells_after(40) == ["a"]
    direct.count(shown(arm="b"), shown(arm="c"))
    direct.store.edit("home", lambda old: replace(old, cuts=((60, 120),)))
    direct.do()
    tally = direct.experiment("home").tally
    assert (tally.totals[:, 0].tolist(), tally.selections.any()) == ([1, 1, 1], False)
