"""What an event counts for does not depend on which replica or command reads it."""

import time

from tests.support import eventually

SHOWN = {"experiment": "home", "decision_id": "d1", "arm": "blue"}
PAID = {"experiment": "home", "decision_id": "d1", "reward": 1}


def send_decisions(site, worker, ids, delay):
    """Decisions whose rewards come `delay` seconds after them. Returns once all are read."""
    now, before = time.time(), worker.metrics().total("bandit_events_read_total")
    for number in ids:
        site.send("impressions", SHOWN | {"decision_id": number}, at=now - delay, partition=number % 4)
        site.send("rewards", PAID | {"decision_id": number}, at=now, partition=number % 4)
    eventually(lambda: worker.metrics().total("bandit_events_read_total"), before + 2 * len(ids))


def test_the_window_and_caps_last_given_hold_for_every_replica(site):
    first = site.serve(roles="ingest", attribution_window="1m")
    second = site.serve(roles="select", attribution_window="2h", max_segments=1)
    second.stop()
    third = site.serve(roles="select")  # names none, and so changes none
    send_decisions(site, first, range(8), delay=5400)
    assert first.counts("home") == {"blue": (8, 8)}
    assert '"attribution_window": {"from": 60.0, "to": 7200.0}' in second.log
    site.send("impressions", *({"experiment": "shop", "arm": "a", "segment": n} for n in range(3)))
    eventually(lambda: third.counts("shop"), {"a": (3, 0)})
    assert len(third.experiment("shop")["segments"]) == 1


def test_a_decision_keeps_the_window_under_which_it_was_made(site):
    worker, now = site.serve(attribution_window="1h"), time.time()
    site.send("impressions", SHOWN, at=now - 600)
    eventually(lambda: worker.counts("home"), {"blue": (1, 0)})
    site.serve(roles="select", attribution_window="5s").stop()
    now = time.time()
    site.send("impressions", SHOWN, SHOWN | {"decision_id": "d2", "arm": "green"}, at=now)
    site.send("rewards", PAID, PAID | {"decision_id": "d2"}, at=now + 60)
    eventually(lambda: worker.metrics().total("bandit_events_read_total"), 5)
    assert worker.counts("home") == {"blue": (1, 1), "green": (1, 0)}


def test_a_retry_reads_the_window_and_the_mapping_from_the_store(site, tmp_path):
    (mapping := tmp_path / "mapping.toml").write_text('[rewards]\nreward = "cents"')
    worker, now = site.serve(roles="ingest", attribution_window="3h", mapping=mapping), time.time()
    site.send("impressions", SHOWN, at=now - 7200)
    site.send("rewards", PAID | {"cents": 40}, at=now)
    eventually(lambda: worker.metrics().total("bandit_events_rejected_total"), 1)
    worker.declare("home", ["blue"], reward_range=[0, 100])
    site.run("dead-letters", "--retry", attribution_window="1m")
    eventually(lambda: worker.counts("home"), {"blue": (1, 40)}, timeout=10)


def test_replicas_that_read_events_differently_show_in_check_and_a_metric(site, tmp_path):
    (other := tmp_path / "other.toml").write_text('[impressions]\narm = "ad"')
    (same := tmp_path / "same.toml").write_text('# The default, spelt out.\n[impressions]\narm = "arm"')

    def differences(worker):
        found = worker.metrics().find("bandit_settings_differ")
        return {sample.labels["setting"] for sample in found if sample.value}

    first = site.serve(roles="ingest")
    refused = eventually(lambda: (done := site.run("check", check=False, mapping=other)).returncode and done)
    assert "another --mapping" in refused.stdout
    assert "another --rewards-topic" in site.run("check", check=False, rewards_topic="orders").stdout

    second = site.serve(roles="ingest", mapping=other)
    for worker in (first, second):
        eventually(lambda worker=worker: differences(worker), {"mapping"})
    assert "another --mapping" in site.run("check", check=False).stdout
    second.stop()
    eventually(lambda: differences(first), set(), timeout=10)
    site.run("check", mapping=same)


def test_a_reward_in_a_range_just_widened_is_counted_and_is_no_dead_letter(shared_site, shared, name):
    plain = {"experiment": name, "arm": "blue"}
    for rewards, top in enumerate((40, 400, 4000), 1):
        shared.declare(name, ["blue"], reward_range=[0, top])
        shared_site.send("rewards", plain | {"reward": top})
        total = sum((40, 400, 4000)[:rewards])
        eventually(lambda: shared.counts(name), {"blue": (0, total)})
    assert [letter for letter in shared_site.read("dead-letters") if name.encode() in letter.value] == []
