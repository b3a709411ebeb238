"""Creatives and campaigns come and go. Those that have gone stay in reports, and cost nothing else."""

import time

from tests.support import eventually
from worker.telemetry.catalogue import ARMS

DAY = 86400


def scraped(worker, experiment):
    series = worker.metrics().find("bandit_impressions_total", experiment=experiment)
    return {each.labels["arm"] for each in series}


def test_after_months_of_new_creatives_only_recent_ones_are_scraped_and_a_new_one_counts(site):
    def creatives(age):
        return [f"ad-{age}-{number}" for number in range(50)]

    now, days = time.time(), 210
    site.create_topic("impressions", 1)
    site.send("impressions", {"experiment": "ended", "arm": "old"}, at=now - days * DAY)
    site.send("impressions", {"experiment": "ads", "arm": "house"}, at=now - days * DAY)
    for age in reversed(range(days)):  # each is shown for three days
        shown = [arm for born in range(age, min(age + 3, days)) for arm in creatives(born)]
        events = [{"experiment": "ads", "arm": arm} for arm in shown]
        site.send("impressions", events, at=now - age * DAY - 3600)
    worker = site.serve()
    worker.declare("ads", ["house"])
    eventually(lambda: worker.experiment("ads")["impressions"], 1 + 50 * (3 * days - 3))

    arms, metrics = scraped(worker, "ads"), worker.metrics()
    assert {"house", *(arm for age in range(7) for arm in creatives(age))} <= arms
    assert arms <= {"house", *(arm for age in range(16) for arm in creatives(age))}
    assert metrics.total("bandit_scrape_omitted_arms") == 0
    assert 'experiment="ended"' not in metrics.text
    counts = worker.counts("ads")
    assert (len(counts), counts["ad-200-0"]) == (1 + 50 * days, (3, 0))
    assert worker.counts("ended") == {"old": (1, 0)}

    # The idle arm still has its three impressions, so the untried one goes first.
    assert [worker.select("ads", arms=["ad-200-0", "new"])["arm"] for _ in range(2)] == ["new"] * 2
    site.send("impressions", {"experiment": "ads", "arm": "new"}, {"experiment": "ended", "arm": "old"})
    eventually(lambda: scraped(worker, "ended"), {"old"})
    assert worker.counts("ads")["new"] == (1, 0)
    assert worker.select("ads", arms=["ad-150-0"])["arm"] == "ad-150-0"
    assert scraped(worker, "ads") == arms | {"new", "ad-150-0"}


def test_the_scrape_has_the_figures_of_the_api_whatever_the_names(shared_site, shared, name):
    arms = ['say "hi"', "back\\slash\\n", "größe {1}", "untried"]
    shared.declare(name, arms)
    shared.call("POST", f"/v1/experiments/{name}/arms/untried/pause")
    for clicks, arm in enumerate(arms[:3], 1):
        shared_site.send("impressions", {"experiment": name, "arm": arm, "event_count": 10**7})
        shared_site.send("rewards", {"experiment": name, "arm": arm, "reward": 1, "event_count": clicks})
    eventually(lambda: shared.experiment(name)["reward_sum"], 6)
    eventually(lambda: shared.experiment(name)["impressions"], 3 * 10**7)
    stats, metrics = shared.experiment(name)["stats"], shared.metrics()
    for field, metric in ARMS.items():
        found = {arm: metrics.total(metric.name, experiment=name, arm=arm) for arm in arms}
        assert found == {arm: stats[arm][field] for arm in arms}
    assert [each.labels["arm"] for each in metrics.find("bandit_arm_paused", experiment=name)] == ["untried"]
