"""Upgrading from release 0.1.0, with stores that it has made and beside replicas of it."""

import contextlib
import re
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from redis import Redis as Client

from tests.faults.rig import Feed, command, counter, documented_redis_user, metric, opened, repeating
from tests.faults.test_failover import start_cluster
from tests.support import eventually, model
from tests.support.model import Sent
from tests.support.release import run_old, serve_old
from worker.sandbox.process import HOST, free_port
from worker.sandbox.servers import Redis
from worker.store.keys import shard_of

HOUR, DAY = 3600, 86400
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
NEW_KEY = re.compile(r"\w+:\{\d+\}:(v2:.*|meta|impressions:.*|rewards:.*)")


def counted(worker, name):
    return {arm: sums for arm, sums in worker.counts(name).items() if any(sums)}


def wait_for_old(feed, old):
    for name in feed.experiments:
        eventually(lambda name=name: counted(old, name), model.by_arm(feed.counts, name))
    eventually(lambda: metric(old, "consumer_lag_records"), 0)


def read_by(worker):
    return metric(worker, "events_read_total")


def chosen(worker, name):
    return {each["arm"] for each in worker.select_many(200, name)}


def paused(worker, name):
    return set(worker.experiment(name)["paused"])


def pause(worker, name, arm, verb="pause"):
    worker.call("POST", f"/v1/experiments/{name}/arms/{arm}/{verb}")


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def old_keys(*servers):
    keys = [key for server in servers for key in command(server, "KEYS", "*")]
    return [key for key in keys if not NEW_KEY.fullmatch(key)]


def contents(server):
    return command(server, "DEBUG", "DIGEST")


def send_impressions(feed, decisions, experiment="home"):
    """Writes the impressions now, and returns a function that writes their clicks."""
    now, ids = time.time(), [{"experiment": experiment, "decision_id": f"d{n}"} for n in range(decisions)]
    shown = [Sent("impressions", now, each | {"arm": f"late{n % 40}"}) for n, each in enumerate(ids)]
    clicks = [Sent("rewards", now + 1, each | {"reward": 1}) for each in ids[::3]]
    feed.expect(shown)
    feed.write(shown)

    def click():
        feed.events += len(clicks)
        for cell, (_, earned) in model.expected(shown + clicks).items():
            feed.counts[cell] = (feed.counts[cell][0], feed.counts[cell][1] + earned)
        feed.write(clicks)

    return click


@contextlib.contextmanager
def selecting(worker, name):
    """Every selection in the block succeeds."""
    with repeating(lambda: worker.select(name), 0.02):
        yield


def test_a_store_is_upgraded_whole_and_so_is_its_export(make_feed, make_site, redis, tmp_path):
    feed = make_feed(redis=redis.url, shards=3)
    site, now = feed.site, time.time()
    feed.experiments = (*feed.experiments, "a{b}", "a%7Bb%7D")
    for age in (40 * DAY, 3 * DAY, 600):  # totals only, hours, and minutes
        feed.send(400, start=now - age, span=300)
    old = serve_old(site)
    old.declare("home", "abcde", policy="thompson", half_life="1d")
    old.declare("idle", "xyz", reward_range=[0, 5])
    pause(old, "idle", "y")
    old.select_many(30, "idle")
    click = send_impressions(feed, 300)

    def send(topic, experiment, at=None, **event):
        site.send(topic, {"experiment": experiment, **event}, at=at)
        feed.events += 1

    send("rewards", "early", decision_id="1", reward=0.1)  # more digits than a 32-bit float has
    send("impressions", "early", decision_id="2", arm="a", at=now - 100)
    send("rewards", "early", decision_id="2", reward=0.3, at=now - 40)
    send("rewards", "early", arm="a", reward=3)  # refused
    send("impressions", "gone", decision_id="1", arm="a")
    for at in (now - 1800, now - 1200, now):
        send("impressions", "spoilt", arm="a", at=at)
    wait_for_old(feed, old)
    eventually(lambda: counted(old, "spoilt"), {"a": (3, 0)})
    eventually(lambda: read_by(old), feed.events)
    old.call("DELETE", "/v1/experiments/gone", purge="true")
    run_old(site, "cut", "spoilt", "--from", moment(now - 1900), "--to", moment(now - 1700), "--yes")
    before = {name: old.experiment(name) for name in ("home", "idle", "early")}
    old.stop()
    run_old(site, "export", tmp_path / "old")

    assert "`bandit-worker serve` does that" in site.run("stats", check=False).stderr
    assert "the store has format 1; `serve` will upgrade it" in site.run("check").stdout
    topics = {f"{role}_topic": site.topic(role) for role in ("impressions", "rewards")}
    copy = make_site(redis=redis.url, **topics)
    copy.run("import", tmp_path / "old")
    workers = [site.serve(wait=False), copy.serve(wait=False)]
    for worker in workers:
        worker.wait_ready()
        for name, was in before.items():
            found = worker.experiment(name)
            for field in ("arms", "policy", "reward_range", "half_life", "paused"):
                assert found[field] == was[field]
            for arm, stats in was["stats"].items():
                for figure in ("impressions", "reward_sum", "selections"):
                    assert found["stats"][arm][figure] == stats[figure]
        assert chosen(worker, "idle") == {"x", "z"}

    click()
    send("impressions", "early", decision_id="1", arm="b")
    send("rewards", "early", decision_id="2", reward=0.3, at=now - 40)  # a duplicate
    send("rewards", "gone", decision_id="1", reward=1)
    send("impressions", "spoilt", arm="a", at=now - 1800)
    feed.counts |= {("early", "a", "", ""): (1, 0.3), ("early", "b", "", ""): (1, 0.1)}
    feed.counts[("spoilt", "a", "", "")] = (2, 0)
    feed.send()
    for feed.site, worker in zip((copy, site), reversed(workers), strict=True):
        feed.check(worker)

    # The history is whole: counting anew from it takes away the cut, and nothing else.
    site.run("cut", "spoilt", "--from", moment(now - 1300), "--to", moment(now - 1100), "--yes")
    feed.counts[("spoilt", "a", "", "")] = (1, 0)
    workers[0].declare("home", "abcde", half_life="2d")
    workers[0].declare("early", "ab", reward_range=[0, 5])
    site.run("dead-letters", "--retry")
    feed.counts[("early", "a", "", "")] = (1, 3.3)
    feed.check(workers[0])


def test_a_rolling_upgrade_keeps_selecting_and_loses_no_pause(make_feed, redis):
    feed = make_feed(redis=redis.url)
    site = feed.site
    old = serve_old(site)
    old.declare("menu", "abcd")
    old.declare("gone", "ab")
    feed.send()
    wait_for_old(feed, old)
    with feed.flowing(), selecting(old, "menu"):
        new = site.serve(wait=False)
        pause(old, "menu", "a")
        new.wait_ready()
        pause(new, "menu", "b")
        pause(old, "menu", "c")
        for worker in (old, new):
            eventually(lambda worker=worker: chosen(worker, "menu"), {"d"})
        pause(new, "menu", "a", "resume")
        pause(old, "menu", "b", "resume")
        new.call("DELETE", "/v1/experiments/gone", purge="true")
        for worker in (old, new):
            eventually(lambda worker=worker: paused(worker, "menu"), {"c"})
        eventually(lambda: old.http.get("/v1/experiments/gone").status_code, 404)
    feed.check(new)

    # The purge also takes what only the new replica has counted, and so does a rebuild.
    old.call("DELETE", "/v1/experiments/cart", purge="true")
    feed.counts = {cell: sums for cell, sums in feed.counts.items() if cell[0] != "cart"}
    feed.check(new)
    new.declare("cart", "abcde")
    eventually(lambda: old.http.get("/v1/experiments/cart").status_code, 200)
    # Whichever of them is the first to find Redis empty, both go on and nothing counts twice.
    for second in (new, old):
        second.freeze()
        command(redis, "FLUSHALL")
        eventually(lambda: command(redis, "KEYS", "*:impressions:*"))
        second.thaw()
        feed.check(new)
        assert old.running
    pause(old, "menu", "d")
    eventually(lambda: paused(new, "menu"), {"c", "d"})


@pytest.mark.slow
def test_without_rights_or_room_nothing_changes(make_feed, own):
    redis = own(Redis(config="enable-debug-command yes"))
    feed = make_feed(redis=redis.url)
    site = feed.site
    feed.send()
    old = serve_old(site)
    wait_for_old(feed, old)
    old.stop()
    user = documented_redis_user(site.settings.namespace, "secret")
    command(redis, "ACL", "SETUSER", *user, "-xadd")
    url, before = f"redis://worker:secret@{HOST}:{redis.port}", contents(redis)

    def is_refused(advice):
        refused = site.run("serve", check=False, redis=url, listen=f"{HOST}:{free_port()}")
        check = site.run("check", check=False, redis=url)
        assert (refused.returncode, check.returncode) == (1, 1)
        assert advice in refused.stdout + refused.stderr
        assert advice in check.stdout
        assert contents(redis) == before
        return check.stdout

    is_refused("XADD, ZSCAN, ZADD")
    command(redis, "ACL", "SETUSER", *user, *re.search(r"keep `(\+.*?)`", CHANGELOG)[1].split())
    command(redis, "CONFIG", "SET", "maxmemory", int(command(redis, "INFO", "memory")["used_memory"] * 1.12))
    wanted = re.search(r"raise maxmemory to ([\d,]+)", is_refused("raise maxmemory to"))[1]
    command(redis, "CONFIG", "SET", "maxmemory", int(wanted.replace(",", "")) + 2_000_000)  # for the clients
    feed.check(site.serve(redis=url))


@pytest.mark.slow
def test_the_old_keys_go_only_after_the_last_old_replica(make_feed, redis):
    feed = make_feed(redis=redis.url, shards=2)
    site = feed.site
    feed.send()
    first = serve_old(site)
    first.declare("menu", "abc")
    wait_for_old(feed, first)
    last, new = serve_old(site, roles="select"), site.serve()
    first.stop()
    start = (int(time.time()) // HOUR - 5) * HOUR
    cuts = [[start, start + HOUR], [start + 2 * HOUR, start + 3 * HOUR]]
    old_cut, new_cut = (["cut", "menu", "--from", moment(a), "--to", moment(b), "--yes"] for a, b in cuts)
    assert "HELD" in run_old(site, *old_cut, check=False).stderr
    site.run(*new_cut)
    for worker in (last, new):
        eventually(lambda worker=worker: worker.experiment("menu")["cuts"], cuts)
    with selecting(last, "menu"):
        time.sleep(45)  # longer than the roll call waits
    pause(last, "menu", "a")
    last.kill()
    assert old_keys(redis)
    with feed.flowing():
        eventually(lambda: old_keys(redis), [], timeout=90)
    feed.check(new)
    assert paused(new, "menu") == {"a"}
    assert "format version 2" in run_old(site, "pause", "menu", "b", check=False).stderr
    eventually(lambda: "upgraded" not in site.run("check").stdout)


@pytest.mark.slow
def test_an_upgrade_outlives_kills_and_replicas_that_start_together(make_feed, redis):
    feed = make_feed(redis=redis.url, shards=4)
    site = feed.site
    feed.experiments = [f"e{number}" for number in range(300)]
    feed.send(20_000, span=600)
    click = send_impressions(feed, 100_000, next(n for n in feed.experiments if shard_of(n, 4) == 0))
    old = serve_old(site)
    eventually(lambda: read_by(old), feed.events, timeout=120)
    old.stop()
    prefix = site.settings.namespace
    # Once it has held a shard; among a shard's counts; between two shards; and among the join state.
    for words in (
        ("HGET", f"{prefix}:{{3}}:meta", "holder"),
        ("HLEN", f"{prefix}:{{2}}:v2:counts"),
        ("HGET", f"{prefix}:{{1}}:v2:meta", "id"),
        ("HLEN", f"{prefix}:{{0}}:v2:joins"),
    ):
        worker = site.serve(wait=False)
        with Client.from_url(redis.url) as client:
            deadline = time.monotonic() + 60
            while not client.execute_command(*words):
                assert time.monotonic() < deadline
        worker.kill()
        assert not command(redis, "HGET", f"{prefix}:{{0}}:v2:meta", "id")
    workers = [site.serve(wait=False) for _ in range(3)]
    click()
    feed.check(workers[0].wait_ready())
    assert all(worker.wait_ready().running for worker in workers)
    with opened(site) as shards:
        assert len({shard.read("meta")["id"] for shard in shards}) == 1
        assert counter(shards, "waiting") == sum(int(each) for each in old_waiting(redis, prefix, 4))


def old_waiting(redis, namespace, shards):
    return (command(redis, "HGET", f"{namespace}:{{{n}}}:counters", "waiting") or 0 for n in range(shards))


@pytest.mark.slow
def test_a_cluster_is_upgraded_with_the_rights_that_the_changelog_gives(make_feed, own):
    nodes = start_cluster(own)
    site = make_feed(redis=nodes[0].url, group="both-releases").site
    user = documented_redis_user(site.settings.namespace, "secret", on_cluster=True)
    for node in nodes:
        command(node, "ACL", "SETUSER", *user, *re.search(r"keep `(\+.*?)`", CHANGELOG)[1].split())
    url = f"redis://worker:secret@{HOST}:{nodes[0].port}"
    feed = Feed(site, [f"slot-{number}" for number in range(12)])
    feed.send()
    click = send_impressions(feed, 300, "slot-0")
    old = serve_old(site, redis=url)
    old.declare("menu", "abc")
    wait_for_old(feed, old)
    with feed.flowing(), selecting(old, "menu"):
        new = site.serve(redis=url)
        pause(old, "menu", "a")
        pause(new, "menu", "b")
        eventually(lambda: chosen(old, "menu") | chosen(new, "menu"), {"c"})
    old.stop()
    click()
    eventually(lambda: old_keys(*nodes), [], timeout=90)
    feed.check(new)


@pytest.mark.slow
def test_the_way_back_and_a_second_upgrade(make_feed, redis, tmp_path):
    feed = make_feed(redis=redis.url)
    site = feed.site
    feed.send()
    old = serve_old(site)
    wait_for_old(feed, old)
    run_old(site, "export", tmp_path / "old")
    new = site.serve()
    feed.send()
    feed.check(new)
    new.stop()

    run_old(site, "import", tmp_path / "old", "--replace")
    feed.send()
    wait_for_old(feed, old)
    new = site.serve()
    feed.send()
    feed.check(new)
