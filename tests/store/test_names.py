"""Names that come and go, through the topics, HTTP and the commands."""

import pytest
import redis
from redis.crc import key_slot

from tests.support import eventually
from worker.sandbox.servers import Redis
from worker.store.keys import spread_tag

REAL = {"a": (500, 0), "b": (500, 0)}


@pytest.fixture
def own_site(make_site):
    with Redis() as server:
        yield make_site(redis=server.url)


def show(site, arms, partition=None, **fields):
    site.send(
        "impressions", [{"experiment": "home", "arm": arm} | fields for arm in arms], partition=partition
    )


def read(worker, events):
    eventually(lambda: worker.metrics().total("bandit_events_read_total"), events)


def rebuild(site, worker, events):
    client = redis.Redis.from_url(site.settings.redis)
    client.flushall()
    eventually(lambda: client.hget(f"{site.settings.namespace}:{{0}}:v2:counters", "events"), b"%d" % events)
    eventually(lambda: worker.metrics().total("bandit_store_rebuilding"), 0)


def test_junk_arms_refuse_no_request_take_no_place_in_a_rebuild_and_can_be_forgotten(own_site):
    site, worker = own_site, own_site.serve()
    show(site, "ab", partition=3, event_count=500)
    read(worker, 2)
    for partition in range(3):  # a rebuild reads these first
        show(site, (f"junk-{partition}-{n}" for n in range(3400)), partition)
    read(worker, 10_202)  # or "early" might be read before the cap is reached
    show(site, ["early"], partition=2)
    read(worker, 10_203)
    assert worker.select("home", arms=["new"])["arm"] == "new"
    before = {arm: sums for arm, sums in worker.counts("home").items() if any(sums)}
    assert len(before) == 10_000

    rebuild(site, worker, 10_203)
    assert {arm: sums for arm, sums in worker.counts("home").items() if any(sums)} == before

    preview = site.run("forget", "home", "--arm", "junk-*").stdout
    assert "9,998 arms match, with 9,998 impressions" in preview
    assert "Nothing was changed" in preview
    assert len(worker.counts("home")) >= 10_000
    site.run("forget", "home", "--arm", "junk-*", "--yes")
    site.run("dead-letters", "--retry")
    show(site, ["new", next(arm for arm in before if arm not in REAL)])
    wanted = REAL | {"early": (1, 0), "new": (1, 0)}
    eventually(lambda: worker.counts("home"), wanted)
    client, key = (
        redis.Redis.from_url(site.settings.redis),
        f"{site.settings.namespace}:{{0}}:impressions:home",
    )
    eventually(lambda: client.hgetall(key), {b"a": b"500", b"b": b"500", b"early": b"1", b"new": b"1"})

    rebuild(site, worker, 10_205)
    assert worker.counts("home") == wanted


def test_forgotten_segments_free_their_places_and_leave_their_counts_with_their_arms(own_site):
    site, worker = own_site, own_site.serve(max_segments=5)
    for segment in (*(f"user-{n}" for n in range(8)), "de"):
        show(site, "a", partition=0, segment=segment, decision_id=segment)
    read(worker, 9)
    assert worker.counts("home", segment="de") == {}
    site.run("forget", "home", "--segment", "user-*", "--yes")
    show(site, "a", partition=0, segment="fr")
    show(site, "a", partition=0, segment="user-0")
    site.send("rewards", {"experiment": "home", "decision_id": "user-1", "reward": 1})
    eventually(lambda: worker.counts("home"), {"a": (11, 1)})
    assert worker.experiment("home")["segments"] == ["fr"]

    rebuild(site, worker, 12)
    assert worker.counts("home") == {"a": (11, 1)}
    assert worker.counts("home", segment="fr") == {"a": (1, 0)}
    assert not [name for name in worker.experiment("home")["segments"] if name.startswith("user")]


def test_forget_spares_declared_arms_and_says_when_nothing_matches(shared_site, shared, name):
    shared.declare(name, ["ad-1"])
    show(shared_site, ["ad-1", "ad-2"], experiment=name)
    eventually(lambda: shared.counts(name), {"ad-1": (1, 0), "ad-2": (1, 0)})
    assert "no arm" in shared_site.run("forget", name, "--arm", "Ad-*", check=False).stderr
    assert "1 that match will stay" in shared_site.run("forget", name, "--arm", "*", "--yes").stdout
    show(shared_site, ["ad-2", "ad-3"], experiment=name)
    eventually(lambda: shared.counts(name), {"ad-1": (1, 0), "ad-3": (1, 0)})


def test_requests_with_junk_experiments_take_no_place_from_a_real_one(site, worker):
    worker.call("POST", "/v1/select", [{"experiment": f"junk-{n}", "arms": ["a"]} for n in range(1100)])
    eventually(lambda: worker.metrics().total("bandit_selections_dropped_total"), 100)
    site.send("impressions", worker.select("home", arms=["a"]))
    eventually(lambda: worker.counts("home"), {"a": (1, 0)})


def test_no_name_can_move_a_keys_slot(shared_site, shared, name):
    names = {
        f"{name}${{CAMPAIGN}}": f"{name}$%7BCAMPAIGN%7D",
        f"{name}%7B": f"{name}%257B",
        f"{name} 5%": f"{name} 5%",
    }
    shared_site.send("impressions", *({"experiment": each, "arm": "a"} for each in names))
    client, prefix = (
        redis.Redis.from_url(shared_site.settings.redis),
        f"{shared_site.settings.namespace}:{{0}}:",
    )
    for escaped in names.values():
        eventually(lambda escaped=escaped: client.hgetall(f"{prefix}impressions:{escaped}"), {b"a": b"1"})
    assert {
        key.count(b"{") + key.count(b"}") for key in client.keys(f"{shared_site.settings.namespace}:*")
    } == {2}


@pytest.mark.parametrize(("shards", "primaries"), [(16, 8), (16, 16), (16, 3), (64, 32), (5, 5)])
def test_a_clusters_shards_fall_evenly_on_its_primaries(shards, primaries):
    homes = [key_slot(spread_tag(shard, shards).encode()) * primaries // 16384 for shard in range(shards)]
    loads = [homes.count(primary) for primary in range(primaries)]
    assert max(loads) - min(loads) == (shards % primaries > 0)


@pytest.mark.slow
def test_a_worker_that_only_selects_folds_its_own_journal(site):
    worker = site.serve(roles="select")
    worker.select_many(5, "home", arms=["a"])
    client = redis.Redis.from_url(site.settings.redis)
    eventually(lambda: client.exists(f"{site.settings.namespace}:{{0}}:v2:counts"))
    assert worker.experiment("home")["stats"]["a"]["selections"] == 5
