"""What operators said comes back from Kafka, and only the store that owns the topic can change it there."""

import json
import time
from datetime import UTC, datetime

import pytest
from redis import Redis as RedisClient

from tests.faults.proxy import Proxy
from tests.faults.rig import command
from tests.support import eventually
from worker.sandbox.process import HOST, free_port
from worker.sandbox.servers import Redis

slow = pytest.mark.slow


@pytest.fixture
def site(make_site, redis):
    return make_site(redis=redis.url)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "experiments.toml").write_text('[experiments.home]\narms = ["a", "b"]')
    return path


def compacted(site):
    """What compaction would leave: `{(experiment, kind, item): the last value}`."""
    last = {tuple(json.loads(record.key)): record.value for record in site.read("experiments")}
    return {key: value if key[1] == "part" else json.loads(value) for key, value in last.items() if value}


def said(site, *key):
    return compacted(site).get(key, {}).get("value")


def served(worker, experiment="home"):
    return {answer["arm"] for answer in worker.select_many(100, experiment)}


def risks(worker):
    return {
        each.labels["reason"] for each in worker.metrics().find("bandit_experiments_at_risk") if each.value
    }


def pause(worker, arm, verb="pause"):
    worker.call("POST", f"/v1/experiments/home/arms/{arm}/{verb}")


def lose_all(redis, *workers):
    for worker in workers:
        worker.kill()
    command(redis, "FLUSHALL")


def shown(experiment, *arms):
    return [{"experiment": experiment, "arm": arm} for arm in arms]


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def test_all_that_was_said_comes_back_when_redis_and_the_only_worker_are_lost(make_site, redis):
    site, now = make_site(redis=redis.url, shards=3), time.time()
    site.send("impressions", *shown("home", "a"), at=now - 9000)
    worker = site.serve(start_from=moment(now - 8000), attribution_window="2h")
    worker.declare("home", "ab", reward_range=[0, 50])
    site.send("impressions", *shown("home", "a", "b"), at=now - 1800)
    site.send("impressions", *shown("home", "b", "junk"), *shown("old", "x"))
    site.send("rewards", {"experiment": "home", "arm": "b", "reward": 40})
    eventually(lambda: worker.metrics().total("bandit_events_read_total"), 6)
    worker.declare("old", "xy")
    eventually(lambda: said(site, "old", "definition", ""))
    worker.call("DELETE", "/v1/experiments/old", purge="true")
    assert worker.stop() == 0
    assert [kind for name, kind, _ in compacted(site) if name == "old"] == ["purge"]

    assert not site.run("pause", "home", "b").stderr
    site.run("cut", "home", "--from", moment(now - 1900), "--to", moment(now - 1700), "--yes")
    site.run("forget", "home", "--arm", "ju*", "--yes")
    lose_all(redis)
    worker = site.serve()
    assert served(worker) == {"a"}
    eventually(lambda: worker.metrics().total("bandit_events_read_total"), 6)
    assert worker.counts("home") == {"a": (0, 0), "b": (1, 40)}
    assert worker.http.get("/v1/experiments/old").status_code == 404
    # The window is still two hours.
    site.send("impressions", {"experiment": "home", "arm": "a", "decision_id": "d"}, at=now - 5400)
    site.send("rewards", {"experiment": "home", "decision_id": "d", "reward": 1}, at=now)
    eventually(lambda: worker.counts("home")["a"], (1, 1))


def test_a_staging_copy_reads_the_topic_and_writes_it_only_once_it_is_claimed(site, own, file):
    site.run("apply", file)
    site.run("pause", "home", "a")
    before, staging = len(site.read("experiments")), {"redis": own(Redis()).url}
    worker = site.serve(**staging)
    assert served(worker) == {"b"}
    pause(worker, "a", "resume")
    assert "does not own the topic" in site.run("pause", "home", "b", **staging).stderr
    assert "Add --yes" in site.run("claim", **staging).stdout
    found = site.run("check", check=False, **staging)
    assert found.returncode == 1
    assert "belongs to another store" in found.stdout
    assert risks(worker) == {"not_owner"}
    assert len(site.read("experiments")) == before

    site.run("claim", "--yes", **staging)
    assert (said(site, "home", "paused", "a"), said(site, "home", "paused", "b")) == (None, True)
    pause(worker, "c")
    eventually(lambda: risks(worker), set())
    assert "does not own the topic" in site.run("pause", "home", "d").stderr


@pytest.mark.parametrize("has_kafka", [True, pytest.param(False, marks=slow)])
def test_a_pause_holds_when_a_replica_restarts_first_on_an_empty_redis(site, redis, file, has_kafka):
    a = site.serve(experiments=file)
    pause(a, "a")
    first = eventually(lambda: compacted(site).get(("home", "paused", "a")))["store"]
    a.freeze()
    lose_all(redis)
    b = site.serve(experiments=file, **{} if has_kafka else {"kafka": f"{HOST}:{free_port()}"})
    assert served(b) == ({"b"} if has_kafka else {"a", "b"})
    a.thaw()
    # The store has a new id now, and gets the topic because a running worker remembers the old one.
    eventually(lambda: compacted(site)["home", "paused", "a"]["store"] != first)
    eventually(lambda: (served(a), served(b)), ({"b"}, {"b"}))
    assert said(site, "home", "paused", "a") is True


@slow
def test_names_keep_their_places_in_a_rebuild_that_no_worker_outlived(site, redis):
    def segments(prefix):
        return [{"experiment": "home", "arm": "a", "segment": f"{prefix}{n}"} for n in range(3)]

    site.create_topic("impressions", 1)
    worker = site.serve(max_segments=3)
    site.send("impressions", *segments("real"))
    eventually(lambda: worker.metrics().total("bandit_events_read_total"), 3)
    # A rebuild reads both in one batch, and admits the names of an earlier day first.
    site.send("impressions", *segments("junk"), at=time.time() - 2 * 86400)
    eventually(lambda: worker.metrics().total("bandit_events_unsegmented_total"), 3)
    eventually(lambda: any(kind == "reserved" for _, kind, _ in compacted(site)))
    lose_all(redis, worker)
    worker = site.serve(max_segments=3)
    eventually(lambda: worker.metrics().total("bandit_events_read_total"), 6)
    assert [worker.counts("home", segment=f"real{n}") for n in range(3)] == [{"a": (1, 0)}] * 3


@slow
def test_a_store_that_was_rolled_back_gets_its_newest_changes_again(site, redis, file):
    def roll_back():
        command(redis, "FLUSHALL")
        for key, dump in backup.items():
            client.restore(key, 0, dump)

    site.run("apply", file)
    with RedisClient.from_url(redis.url) as client:
        backup = {key: client.dump(key) for key in client.scan_iter()}
        site.run("pause", "home", "a")
        roll_back()
        worker = site.serve()
        assert served(worker) == {"b"}
        assert worker.stop() == 0
        roll_back()
    site.run("resume", "home", "a")  # Redis knows of no pause, and the topic does
    assert served(site.serve()) == {"a", "b"}


@slow
def test_the_latest_fact_is_written_again_after_an_outdated_one_and_rubbish_is_passed_over(site, redis):
    worker, key = site.serve(), ("home", "paused", "a")
    worker.declare("home", "ab")
    pause(worker, "a")
    latest = eventually(lambda: compacted(site).get(key))
    outdated = {"store": latest["store"], "revision": latest["revision"] - 1}
    site.send("experiments", outdated, key=b'["home","paused","a"]')
    site.send(
        "experiments", latest | {"revision": 2**60, "value": {"arms": 5}}, key=b'["home","definition",""]'
    )
    eventually(
        lambda: compacted(site)[key] == latest and said(site, "home", "definition", "")["arms"], ["a", "b"]
    )
    site.send("experiments", b"rubbish", key=b"rubbish")
    lose_all(redis, worker)
    assert served(site.serve()) == {"b"}


@slow
def test_a_definition_larger_than_a_record_comes_back_and_leaves_no_parts_behind(site, redis, tmp_path):
    arms = [f"{n:é>120}" for n in range(10_000)]
    (path := tmp_path / "large.toml").write_text(f"[experiments.home]\narms = {json.dumps(arms)}")
    assert not site.run("apply", path).stderr
    lose_all(redis)
    worker = site.serve()
    assert worker.counts("home").keys() == set(arms)
    site.run("claim", "--yes")
    worker.declare("home", "ab")
    eventually(lambda: [kind for name, kind, _ in compacted(site) if name == "home"], ["definition"])


@slow
@pytest.mark.parametrize("is_running", [False, True])
def test_what_an_import_has_replaced_does_not_come_back(site, redis, file, tmp_path, is_running):
    site.run("apply", file)
    site.run("pause", "home", "a")
    site.run("export", tmp_path / "store")
    site.run("resume", "home", "a")
    site.run("pause", "home", "b")
    workers = [site.serve()] if is_running else []
    assert not site.run("import", tmp_path / "store", "--replace").stderr
    for worker in workers:
        eventually(lambda worker=worker: served(worker), {"b"})
    assert ("home", "paused", "b") not in compacted(site)
    lose_all(redis, *workers)
    assert served(site.serve()) == {"b"}


@slow
def test_an_import_into_another_redis_neither_reads_nor_writes_the_topic(site, own, file, tmp_path):
    site.run("apply", file)
    site.run("export", tmp_path / "store")
    site.run("pause", "home", "a")
    before, staging = compacted(site), {"redis": own(Redis()).url}
    assert "does not own the topic" in site.run("import", tmp_path / "store", **staging).stderr
    worker = site.serve(**staging)
    eventually(lambda: risks(worker), {"not_owner"})
    assert served(worker) == {"a", "b"}
    assert compacted(site) == before


@slow
def test_a_pause_does_not_wait_for_kafka_and_an_empty_store_does_only_for_a_while(
    site, redis, own, file, kafka_address
):
    worker = site.serve(experiments=file)
    site.send("impressions", *shown("home", "a"))
    assert worker.stop() == 0
    proxy = own(Proxy(free_port()))
    down = {"kafka": f"{HOST}:{proxy.port}"}
    assert "The change is in force" in site.run("pause", "home", "a", **down).stderr
    assert site.serve().stop() == 0  # the next worker copies it
    assert said(site, "home", "paused", "a") is True

    lose_all(redis)
    file.write_text('[experiments.home]\narms = ["a", "b", "c"]')
    worker = site.serve(experiments=file, **down)
    assert "Starting without the experiments topic" in worker.log
    assert risks(worker) == {"unreachable"}
    proxy.target = int(kafka_address.rpartition(":")[2])
    eventually(lambda: worker.counts("home")["a"], (1, 0))
    assert served(worker) == {"b", "c"}


@slow
def test_a_topic_that_is_missing_or_not_compacted_is_told_of_and_a_new_one_is_filled(make_site):
    site = make_site()
    site.options["experiments_topic"] = f"{site.settings.namespace}.said"
    worker = site.serve()
    worker.declare("home", "ab")
    eventually(lambda: risks(worker), {"missing"})
    site.create_topic("experiments", configs={"cleanup.policy": "compact,delete"})
    eventually(lambda: risks(worker), {"not_compacted"})
    found = site.run("check", check=False)
    assert found.returncode == 1
    assert "set it to compact" in found.stdout

    site.admin.delete_topics([site.topic("experiments")])
    eventually(lambda: risks(worker), {"missing"})
    site.create_topic("experiments", configs={"cleanup.policy": "compact"})
    eventually(lambda: risks(worker), set())
    assert said(site, "home", "definition", "")["arms"] == ["a", "b"]
    site.run("check")
