"""`dead-letters`, `export`, `import` and `check`."""

import json
import time

import pytest
import redis

from tests.support import eventually, model
from tests.support.direct import Direct
from worker.sandbox.process import free_port
from worker.sandbox.servers import Redis


@pytest.mark.parametrize("shards", [1, 3])
def test_a_retried_event_counts_once_also_after_a_rebuild(make_site, shards):
    with Redis() as server:
        site = make_site(redis=server.url, shards=shards)
        worker, sale = site.serve(), {"experiment": "shop", "arm": "a", "reward": 50}
        site.send("rewards", sale, [sale | {"reward": 1}, sale, sale | {"reward": 500}], b"rubbish")
        eventually(lambda: worker.metrics().total("bandit_events_rejected_total"), 4)
        listed = site.run("dead-letters").stdout
        assert [line.split()[:2] for line in listed.splitlines()[2:]] == [
            ["reward_out_of_range", "3"],
            ["invalid_json", "1"],
        ]
        worker.declare("shop", "a", reward_range=[0, 100])
        assert "Accepted: 2. Still refused: 2." in site.run("dead-letters", "--retry").stdout
        assert "Accepted: 0." in site.run("dead-letters", "--retry").stdout
        assert worker.counts("shop") == {"a": (0, 101)}

        redis.Redis.from_url(server.url).flushall()
        site.send("impressions", sale)
        eventually(lambda: worker.counts("shop"), {"a": (1, 101)})
        assert "Accepted: 0. Still refused: 2." in site.run("dead-letters", "--retry").stdout
        (left,) = site.run("dead-letters", "--json", "--reason", "reward_out_of_range").stdout.splitlines()
        assert json.loads(json.loads(left)["event"])["reward"] == 500
        assert worker.counts("shop") == {"a": (1, 101)}


def test_events_refused_for_want_of_a_mapping_count_once_it_is_there(make_site, tmp_path):
    site = make_site(shards=4)
    worker = site.serve()
    site.send("impressions", *({"campaign": name, "arm": "a"} for name in "uvwxyz"))
    eventually(lambda: worker.metrics().total("bandit_events_rejected_total"), 6)
    (path := tmp_path / "mapping.toml").write_text('[impressions]\nexperiment = "campaign"')
    assert "would go to the dead letters" in site.run("peek", check=False).stderr
    assert site.run("peek", mapping=path).stdout.count("impression ") == 6
    assert "Accepted: 6." in site.run("dead-letters", "--retry", mapping=path).stdout
    assert "No refused event" in site.run("dead-letters").stdout
    assert [worker.counts(name) for name in "uvwxyz"] == [{"a": (1, 0)}] * 6
    site.send("rewards", {"experiment": "u", "arm": "a", "reward": 50})
    assert "50 counts only if" in site.run("peek", mapping=path).stdout


def test_an_export_under_traffic_goes_on_exactly_in_another_redis(make_site, tmp_path):
    site, file, names = make_site(shards=2), tmp_path / "store.gz", ("home", "shop", "news")
    worker, sent = site.serve(), model.traffic(6000, seed=3, experiments=names)
    worker.declare("home", "abcde", policy="thompson")
    worker.call("POST", "/v1/experiments/home/arms/a/pause")

    def send(topic, events):
        site.send(topic, *(each.event for each in events if each.topic == topic))

    send("impressions", sent)
    eventually(lambda: worker.experiment("shop")["impressions"])
    site.run("export", file)
    send("rewards", sent)  # these need the exported join state
    with Redis() as other:
        site.run("import", file, redis=other.url, shards=None)
        copy = site.serve(redis=other.url)
        for each in (worker, copy):
            for name in names:
                eventually(
                    lambda each=each, name=name: each.counts(name), model.by_arm(model.expected(sent), name)
                )
        assert (copy.experiment("home")["policy"], copy.experiment("home")["paused"]) == ("thompson", ["a"])


def test_an_import_replaces_the_store_under_a_running_worker_only_when_told(site, worker, tmp_path):
    file, event = tmp_path / "store.gz", {"experiment": "home", "arm": "a"}
    worker.declare("home", "a")
    site.send("impressions", event)
    eventually(lambda: worker.counts("home"), {"a": (1, 0)})
    site.run("export", file)
    worker.declare("later", "x")
    site.send("impressions", event)
    eventually(lambda: worker.counts("home"), {"a": (2, 0)})
    assert "--replace" in site.run("import", file, check=False).stderr
    (cut_short := tmp_path / "short.gz").write_bytes(file.read_bytes()[:-20])
    assert "not a whole export" in site.run("import", cut_short, "--replace", check=False).stderr
    assert "shards" in site.run("import", file, namespace="another", shards=2, check=False).stderr
    site.run("import", file, "--replace")
    site.send("impressions", event)
    eventually(lambda: worker.counts("home"), {"a": (3, 0)})
    assert [each["name"] for each in worker.call("GET", "/v1/experiments").json()] == ["home"]


def test_a_store_of_a_newer_format_is_refused_untouched(site, tmp_path):
    direct = Direct(site.settings)
    direct.count(("impressions", time.time(), {"experiment": "home", "arm": "a"}))
    client = direct.store.client
    client.hset(direct.shard.keys.marker, "format", 3)

    def dump():
        return {key: client.dump(key) for key in client.keys(f"{site.settings.namespace}:*")}

    before = dump()
    for command in (["serve", f"--listen=127.0.0.1:{free_port()}"], ["stats"], ["export", tmp_path / "f"]):
        refused = site.run(*command, check=False)
        assert refused.returncode == 1
        assert "format version 3" in refused.stderr
    assert dump() == before


def test_check_says_what_to_mend_and_changes_nothing(site):
    assert "MEND" not in site.run("check").stdout
    assert site.topic("impressions") not in site.admin.list_topics()
    assert "no store" in site.run("stats", check=False).stderr
    with Redis() as server:
        client = redis.Redis.from_url(server.url)
        client.execute_command("ACL", "SETUSER", "w", "on", ">hunter2", "~*", "+@all", "-xadd")
        url = server.url.replace("//", "//w:hunter2@")
        found = site.run("check", redis=url, rewards_topic="clicks", check=False)
        assert found.returncode == 1
        assert [line.split()[-1] for line in found.stdout.splitlines() if "MEND" in line] == [
            "XADD",
            "--rewards-topic",
        ]
        client.config_set("maxmemory-policy", "allkeys-lru")
        found = site.run("check", redis=url, kafka=f"127.0.0.1:{free_port()}", check=False)
        assert "noeviction" in found.stdout
        assert "check --kafka" in found.stdout
        assert "hunter2" not in found.stdout + found.stderr
