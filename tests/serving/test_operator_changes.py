"""What an operator has changed stays changed."""

import json

import pytest

from tests.support import eventually

REVENUE = {"policy": "thompson", "reward_range": [0, 500], "holdout": 0.1, "half_life": "7d"}


def put(worker, name, body):
    return worker.http.put(f"/v1/experiments/{name}", json=body)


def test_put_keeps_what_it_leaves_out_and_resets_what_is_null(shared, name):
    shared.declare(name, "ab", **REVENUE)
    assert REVENUE.items() <= shared.declare(name, "abc").items()
    put(shared, name, {"holdout": None, "policy": {"name": "ucb1", "c": 1.5}})
    put(shared, name, {"policy": {"name": "ucb1"}})
    wanted = REVENUE | {"arms": ["a", "b", "c"], "holdout": 0, "policy": {"name": "ucb1"}}
    assert wanted.items() <= shared.experiment(name).items()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"arms": None}, "arms"),
        ({"polcy": None}, "polcy"),
        ({"arms": [1, 2, 3]}, "min_share"),
        ([], "object"),
    ],
    ids=str,
)
def test_a_put_that_would_leave_a_bad_definition_changes_nothing(shared, name, body, words):
    assert "arms" in put(shared, name, {"holdout": 0.1}).json()["error"]["message"]
    before = shared.declare(name, "ab", min_share=0.4)
    response = put(shared, name, body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
    assert before.items() <= shared.experiment(name).items()


def test_the_experiments_file_is_applied_only_where_it_has_changed(site, tmp_path):
    file = tmp_path / "experiments.toml"
    others = "[experiments.deleted]\narms = [1]\n[experiments.purged]\narms = [1]\n"

    def start(home, wait=True):
        file.write_text(f"{others}[experiments.home]\n{home}")
        return site.serve(roles="select", experiments=file, wait=wait)

    def state(worker):
        listed = worker.call("GET", "/v1/experiments").json()
        return {each["name"]: (each["arms"], each["policy"], each["holdout"]) for each in listed}

    first = start('arms = ["a", "b", "c"]')
    first.declare("home", ["a", "c", "x"], policy="auto")
    first.call("DELETE", "/v1/experiments/deleted")
    first.call("DELETE", "/v1/experiments/purged", purge="true")
    assert state(start('arms = ["a", "b", "c"]')) == {"home": (["a", "c", "x"], "auto", 0)}

    third = start('arms = ["a", "b", "d"]\nholdout = 0.1')
    assert state(third) == {"home": (["a", "x", "d"], "auto", 0.1)}
    (line,) = (json.loads(line) for line in third.log.splitlines() if '"changes"' in line)
    assert line["changes"] == {"home": ["+ arm d", "- arm c", "holdout: 0.0 -> 0.1"]}

    first.declare("home", ["a", "x", "d", "y"])
    clash = start('arms = ["a", "b", "d"]\nholdout = 0.1\nmin_share = 0.3', wait=False)
    eventually(lambda: "min_share" in clash.log and "bandit-worker apply" in clash.log)
    assert first.experiment("home")["min_share"] == 0


def test_an_arm_can_be_paused_before_it_is_first_seen(shared_site, shared, name):
    shared.select(name, arms=["old"])
    assert shared.call("POST", f"/v1/experiments/{name}/arms/new/pause").json()["paused"] == ["new"]
    assert "not been seen" in shared_site.run("pause", name, "newer").stdout
    eventually(lambda: shared.experiment(name)["paused"], ["new", "newer"])
    assert {each["arm"] for each in shared.select_many(50, name, arms=["old", "new", "newer"])} == {"old"}
    shared.call("POST", f"/v1/experiments/{name}/arms/new/resume")
    assert shared.select(name, arms=["new"])["arm"] == "new"
    assert shared.http.post(f"/v1/experiments/{name}/arms/nwe/resume").status_code == 404
    assert shared.http.post(f"/v1/experiments/{name}x/arms/new/pause").status_code == 404
    assert "256 bytes" in shared_site.run("pause", name, "é" * 129, check=False).stderr
