import json
import subprocess
import time

import pytest

from tests.support import eventually


def headers(record):
    return {name: value.decode() for name, value in record.headers}


def test_repeated_clicks_count_once_and_an_orphan_earns_nothing(site):
    worker = site.serve(attribution_window="2s")
    click, now = {"experiment": "home", "decision_id": "d1", "reward": 1}, time.time()
    site.send("impressions", {"experiment": "home", "decision_id": "d1", "arm": "blue"}, at=now)
    site.send("rewards", click, click, click, click | {"decision_id": "unknown"}, at=now)
    eventually(lambda: worker.metrics().total("bandit_unmatched_rewards_total"), 1)
    assert worker.counts("home") == {"blue": (1, 1)}
    assert worker.metrics().total("bandit_duplicates_total") == 2


def test_bad_rewards_become_dead_letters_and_the_mean_stays_in_range(site, worker):
    rewards = [b"1", b"NaN", b"1e999", b"-1", b"50", b'"high"', b'"nan"', b"0.5"]
    events = [b'{"experiment": "home", "arm": "a", "reward": %s}' % reward for reward in rewards]
    site.send("impressions", {"experiment": "home", "arm": "a", "event_count": 3})
    (sent,) = site.send("rewards", b"[" + b", ".join(events) + b"]")
    site.send("rewards", b"x" * 100_000)
    eventually(lambda: worker.metrics().total("bandit_events_rejected_total"), 7)
    eventually(lambda: worker.experiment("home")["stats"]["a"]["mean"], 0.5)
    *letters, large = sorted(site.read("dead-letters"), key=lambda letter: len(letter.value))
    assert sorted(letter.value for letter in letters) == sorted(events[1:-1])
    said = headers(next(letter for letter in letters if letter.value == events[4]))
    assert said["reason"] == "reward_out_of_range"
    assert "50" in said["message"]
    place = [said[part] for part in ("topic", "partition", "offset", "index")]
    assert place == [sent.topic, str(sent.partition), str(sent.offset), "4"]
    assert (len(large.value), headers(large)["truncated_from"]) == (65536, "100000")


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_records_from_kcat_count(shared_site, shared, name, codec):
    eventually(lambda: shared_site.topic("impressions") in shared_site.admin.list_topics())
    lines = [json.dumps({"experiment": name, "decision_id": n, "arm": "blue"}) for n in range(200)]
    command = [
        "kcat",
        "-P",
        "-b",
        shared_site.settings.kafka,
        "-t",
        shared_site.topic("impressions"),
        "-z",
        codec,
    ]
    subprocess.run(command, input="\n".join(lines), text=True, check=True, timeout=60)
    eventually(lambda: shared.counts(name), {"blue": (200, 0)})


def test_an_array_larger_than_one_script_call_counts_whole(shared_site, shared, name):
    shared_site.send("impressions", [{"experiment": name, "arm": n % 2} for n in range(15_001)], [])
    eventually(lambda: shared.counts(name), {"0": (7501, 0), "1": (7500, 0)})


def test_one_topic_can_carry_both_kinds_and_is_never_created(make_site, name):
    site = make_site(impressions_topic=name, rewards_topic=name)
    worker = site.serve()
    eventually(lambda: "Waiting for a topic" in worker.log)
    assert name not in site.admin.list_topics()
    event = {"experiment": "home", "decision_id": 1, "arm": "a", "reward": 1}
    site.send(name, *(event | {"type": kind} for kind in ("reward", "hover", "impression")))
    eventually(lambda: worker.counts("home"), {"a": (1, 1)})
    eventually(lambda: worker.metrics().total("bandit_events_ignored_total"), 1)


def test_start_from_counts_for_the_first_start_only(site):
    event = {"experiment": "home", "arm": "a"}
    site.send("impressions", event | {"event_count": 100}, at=time.time() - 60)
    worker = site.serve(start_from="latest")
    site.send("impressions", event)
    eventually(lambda: worker.counts("home"), {"a": (1, 0)})
    worker.stop()
    site.send("impressions", *[event] * 8)
    worker = site.serve(start_from="latest")
    eventually(lambda: worker.counts("home"), {"a": (9, 0)})


def test_a_flood_of_bad_events_does_not_flood_the_log(site, worker):
    for _ in range(10):
        site.send("impressions", [1] * 2100)
    eventually(lambda: worker.metrics().total("bandit_events_rejected_total"), 21_000)
    assert len(worker.log.splitlines()) < 12
    assert all("event" in json.loads(line) for line in worker.log.splitlines())
