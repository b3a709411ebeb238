from urllib.parse import quote

import pytest

from tests.support import eventually

ODD = ["a b", "é😀", "a:b/c", "{x}", 'say "hi"\\', "%2F?#", "line\nbreak", "<b>"]


def status(worker, method, path, body=None):
    return worker.http.request(method, path, json=body).status_code


def test_an_experiment_is_declared_changed_deleted_and_purged(shared_site, shared, name):
    path, event = f"/v1/experiments/{name}", {"experiment": name, "decision_id": 1, "arm": "a"}
    assert status(shared, "GET", path) == status(shared, "POST", "/v1/select", {"experiment": name}) == 404
    assert shared.declare(name, "ab")["policy"] == "ucb1"
    assert shared.metrics().total("bandit_impressions_total", experiment=name, arm="b") == 0
    shared_site.send("impressions", event)
    eventually(lambda: shared.counts(name), {"a": (1, 0), "b": (0, 0)})
    assert name in [each["name"] for each in shared.call("GET", "/v1/experiments").json()]
    shared.declare(name, "c", policy={"name": "ucb1", "c": 1.5})
    assert (shared.select(name)["arm"], shared.counts(name)) == ("c", {"a": (1, 0), "c": (0, 0)})
    shared.call("DELETE", path)
    assert status(shared, "POST", "/v1/select", {"experiment": name}) == 404
    assert shared.counts(name)["a"] == (1, 0)
    shared.call("DELETE", path, purge="true")
    assert status(shared, "GET", path) == status(shared, "DELETE", path) == 404
    assert not shared.metrics().find("bandit_impressions_total", experiment=name)
    shared_site.send("impressions", event | {"arm": "z"})
    eventually(lambda: shared.counts(name), {"z": (1, 0)})


def test_a_paused_arm_is_never_chosen_and_stays_paused(shared, name):
    path = f"/v1/experiments/{name}/arms"
    shared.declare(name, "ab", holdout=0.5, min_share=0.3)
    shared.select_many(5, name)
    assert shared.call("POST", f"{path}/a/pause").json()["paused"] == ["a"]
    shared.declare(name, "ba", min_share=None)
    for arms in (None, ["a", "b"]):
        assert {answer["arm"] for answer in shared.select_many(200, name, arms=arms)} == {"b"}
    assert status(shared, "POST", "/v1/rank", {"experiment": name, "k": 2}) == 409
    shared.call("POST", f"{path}/b/pause")
    assert status(shared, "POST", "/v1/select", {"experiment": name}) == 409
    assert status(shared, "POST", f"{path}/typo/resume") == 404
    shared.call("POST", f"{path}/a/resume")
    assert shared.select(name)["arm"] == "a"


def test_odd_names_stay_text_in_keys_urls_and_metrics(shared_site, shared, name):
    for odd in ODD:
        shared.declare(name + odd, [odd, "other"])
        shared.call("POST", f"/v1/experiments/{quote(name + odd, safe='')}/arms/{quote(odd, safe='')}/pause")
        shared_site.send("impressions", {"experiment": name + odd, "arm": odd, "segment": odd})
    for odd in ODD:
        eventually(lambda odd=odd: shared.counts(name + odd, segment=odd), {odd: (1, 0), "other": (0, 0)})
        assert shared.select(name + odd)["arm"] == "other"
    metrics = shared.metrics()
    assert [metrics.total("bandit_impressions_total", experiment=name + odd, arm=odd) for odd in ODD] == [
        1
    ] * len(ODD)


@pytest.mark.parametrize(
    ("definition", "field"),
    [
        ({"arms": []}, "arms"),
        ({"arms": [7, "7"]}, "arms"),
        ({"arms": list(range(10_001))}, "10000"),
        ({"polcy": "ucb1"}, "polcy"),
        ({"policy": "best"}, "policy"),
        ({"policy": {"name": "ucb1", "d": 1}}, "'d'"),
        ({"policy": {"name": "ucb1", "c": "high"}}, "policy"),
        ({"reward_range": [1, 2]}, "reward_range"),
        ({"holdout": 5}, "holdout"),
        ({"min_share": 0.6}, "min_share"),
        ({"max_share": 0.4}, "max_share"),
        ({"half_life": "soon"}, "half_life"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_definition_names_its_field(shared, name, definition, field):
    response = shared.http.put(f"/v1/experiments/{name}", json={"arms": ["a", "b"]} | definition)
    assert response.status_code == 400
    assert field in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "code", "words"),
    [
        ("select", {"experiment": "e", "arms": list(range(1001))}, 400, "1000"),
        ("select", {"experiment": "é" * 129, "arms": [1]}, 400, "256 bytes"),
        ("select", {"experiment": "e", "arms": ["é" * 129]}, 400, "256 bytes"),
        ("select", {"experiment": "e", "arms": [1], "k": 1}, 400, "`k`"),
        ("select", [{"experiment": "e"}] * 10_001, 400, "10000"),
        ("rank", [{"experiment": "e", "k": 1000}] * 11, 400, "10000"),
        ("select", {"experiment": "x" * (1 << 20)}, 413, "1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_past_a_limit_the_refusal_names_it(shared, path, body, code, words):
    response = shared.http.post(f"/v1/{path}", json=body)
    assert response.status_code == code
    assert words in response.json()["error"]["message"]


def test_a_client_that_asks_for_ever_new_names_is_answered_within_the_caps_and_declared_experiments_go_on(
    site,
):
    worker = site.serve(max_experiments=10, max_segments=10, max_scrape_arms=50)
    worker.declare("zoo", "ab")

    def codes(requests):
        replies = worker.call("POST", "/v1/select", list(requests)).json()
        return [reply.get("error", {}).get("code") for reply in replies]

    assert codes({"experiment": n, "arms": ["a"]} for n in range(100)) == [None] * 100
    eventually(lambda: worker.metrics().total("bandit_selections_dropped_total"), 90)
    kept = [each["name"] for each in worker.call("GET", "/v1/experiments").json() if not each["declared"]]
    assert len(kept) == 10
    assert codes({"experiment": kept[0], "arms": [f"x{n}"]} for n in range(10_000)) == [None] * 10_000
    eventually(lambda: worker.metrics().total("bandit_selections_dropped_total"), 91)
    assert codes({"experiment": "zoo", "segment": n} for n in range(1000)) == [None] * 1000
    eventually(lambda: worker.metrics().total("bandit_selections_total", experiment="zoo"), 1000)
    assert len(worker.experiment("zoo")["segments"]) == 10
    assert len(worker.metrics().find("bandit_selections_total")) == 50


def test_lift_and_verdict_are_in_the_api_and_the_metrics(shared_site, shared, name):
    shared.declare(name, "ab", holdout=0.1)
    counts = [("a", None, 80_000, 3200), ("a", "holdout", 5000, 200), ("b", "holdout", 5000, 100)]
    for arm, group, shown, clicks in counts:
        event = {"experiment": name, "arm": arm, "group": group, "reward": 1}
        shared_site.send("impressions", event | {"event_count": shown})
        shared_site.send("rewards", event | {"event_count": clicks})
    eventually(lambda: shared.counts(name), {"a": (85_000, 3400), "b": (5000, 100)})
    report, metrics = shared.experiment(name), shared.metrics()
    assert 0 < report["lift"]["lower"] < report["lift"]["estimate"] == pytest.approx(0.01)
    assert report["lift"]["relative"]["estimate"] == pytest.approx(1 / 3)
    assert report["verdict"] == {"winner": "a"}
    assert report["regret"]["lower"] < 100 < report["regret"]["upper"]
    assert metrics.total("bandit_lift_estimate", experiment=name) == report["lift"]["estimate"]
    assert metrics.total("bandit_regret_estimate", experiment=name) == report["regret"]["estimate"]
    assert metrics.total("bandit_arm_winner", experiment=name, arm="a") == 1
    shared.select(name, arms=["never shown"])
    assert shared.experiment(name)["verdict"] == {"winner": "a"}
