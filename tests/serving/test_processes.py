from collections import Counter

import httpx

from tests.support import Metrics, eventually


def anew(worker, method, path, body=None):
    """On a connection of its own, which any of the processes may accept."""
    return httpx.request(method, worker.url + path, json=body, trust_env=False, verify=False)


def test_a_scrape_is_whole_whichever_process_answers(site):
    worker = site.serve(processes=3)
    worker.declare("home", "abc")
    answers = [anew(worker, "POST", "/v1/select", {"experiment": "home"}).json() for _ in range(90)]
    site.send("impressions", *answers)
    names = ("bandit_selections_total", "bandit_impressions_total", "bandit_selection_duration_seconds_count")

    def totals():
        scrapes = [Metrics(anew(worker, "GET", "/metrics").text) for _ in range(12)]
        return {tuple(map(scrape.total, names)) for scrape in scrapes}

    eventually(totals, {(90, 90, 90)})
    stats = worker.experiment("home")["stats"]
    assert {arm: of["selections"] for arm, of in stats.items()} == Counter(each["arm"] for each in answers)


def test_roles_run_apart_and_a_pause_reaches_every_replica(site):
    ingest, select = site.serve(roles="ingest"), site.serve(roles="select")
    assert ingest.http.post("/v1/select", json={"experiment": "home"}).status_code == 404
    ingest.declare("home", "ab")
    site.send("impressions", eventually(lambda: select.select("home")))
    eventually(lambda: select.experiment("home")["impressions"], 1)
    ingest.call("POST", "/v1/experiments/home/arms/a/pause")
    eventually(lambda: {answer["arm"] for answer in select.select_many(100, "home")}, {"b"}, timeout=5)


def test_lag_shows_while_nothing_ingests(site):
    site.send("impressions", *[{"experiment": "home", "arm": "a"}] * 7)
    worker = site.serve(roles="select")
    eventually(lambda: worker.metrics().total("bandit_consumer_lag_records"), 7)
    site.serve(roles="ingest")
    eventually(lambda: worker.metrics().total("bandit_consumer_lag_records"), 0)


def test_the_experiments_file_is_applied_before_anything_is_read(site, tmp_path):
    (path := tmp_path / "experiments.toml").write_text(
        '[experiments.shop]\narms = ["a"]\nreward_range = [0, 100]'
    )
    site.send("rewards", {"experiment": "shop", "arm": "a", "reward": 50})
    worker = site.serve(experiments=path)
    assert worker.select("shop")["arm"] == "a"
    eventually(lambda: worker.counts("shop"), {"a": (0, 50)})
