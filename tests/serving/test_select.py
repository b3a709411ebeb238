import math
import random
import time
from collections import Counter

import pytest

from tests.support import eventually
from worker.bandit.policies import POLICIES


@pytest.fixture
def given(shared_site, shared, name):
    """Gives the experiment plain counts, `arm=(impressions, clicks)`, and waits until they show."""

    def send(segment=None, **arms):
        for topic, column in (("impressions", 0), ("rewards", 1)):
            event = {"experiment": name, "segment": segment, "reward": 1}
            shared_site.send(
                topic, *(event | {"arm": arm, "event_count": n[column]} for arm, n in arms.items())
            )
        eventually(lambda: arms.items() <= shared.counts(name, segment=segment or "").items())

    return send


def shares(answers):
    return {arm: times / len(answers) for arm, times in Counter(answer["arm"] for answer in answers).items()}


@pytest.mark.parametrize("arms", [None, ["a", "b"], ["b", "a"]])
def test_equal_arms_get_half_each_in_any_order(shared, name, given, arms):
    shared.declare(name, "ab")
    given(a=(100, 10), b=(100, 10))
    assert shares(shared.select_many(10_000, name, arms=arms)) == pytest.approx(
        {"a": 0.5, "b": 0.5}, abs=0.03
    )


def test_a_tie_is_broken_at_random(shared, name):
    firsts = [shared.select(f"{name}-{n}", arms=["a", "b"]) for n in range(200)]
    assert shares(firsts) == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.18)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("listed", [False, True])
def test_new_arms_share_the_traffic_before_any_feedback(shared, name, policy, listed):
    arms = list("abcdefghij")
    shared.declare(name, arms, policy=policy)
    answers = [
        each for _ in range(20) for each in shared.select_many(50, name, arms=arms if listed else None)
    ]
    assert shares(answers) == pytest.approx(dict.fromkeys(arms, 0.1), abs=0.05)


def test_the_larger_bound_wins_and_not_the_larger_mean(shared, name, given):
    shared.declare(name, "ab")
    given(a=(900, 540), b=(100, 40))
    assert [arm["bound"] for arm in shared.experiment(name)["stats"].values()] == pytest.approx(
        [0.724, 0.772], abs=1e-3
    )
    assert shared.select(name)["arm"] == "b"


def test_only_the_candidates_play_a_part(shared, name, given):
    # With c's impressions in t, b's bound would be the larger.
    given(a=(900, 630), b=(100, 40), c=(10**9, 10**9))
    assert shared.select(name, arms=["a", "b"])["arm"] == "a"
    assert shares(shared.select_many(2000, name, arms=["a", "b"])).keys() <= {"a", "b"}


def test_with_feedback_after_every_selection_it_is_ucb1(shared_site, shared, name):
    shared.declare(name, "abc")
    rng, counts = random.Random(1), dict.fromkeys("abc", (0, 0))
    for t in range(40):
        bounds = {
            arm: s / n + math.sqrt(2 * math.log(t) / n) if n else math.inf for arm, (n, s) in counts.items()
        }
        answer = shared.select(name, arms=list("abc") if t % 2 else None)
        arm = answer["arm"]
        assert bounds[arm] == pytest.approx(max(bounds.values()))
        click, now = int(rng.random() < {"a": 0.3, "b": 0.7, "c": 0.5}[arm]), time.time()
        shared_site.send("impressions", answer, at=now)
        shared_site.send("rewards", answer | {"reward": click}, at=now)
        counts[arm] = (counts[arm][0] + 1, counts[arm][1] + click)
        eventually(lambda: shared.counts(name), counts)


def test_an_arm_that_is_never_shown_does_not_take_the_traffic(shared, name, given):
    shared.declare(name, ["a", "b", "lost"])
    given(a=(1000, 300), b=(1000, 700))
    answers = []
    for _ in range(20):
        answers += shared.select_many(200, name)
        shared.experiment(name)  # flushes, so that the pending pulls go through Redis
    assert shares(answers)["lost"] < 0.1


@pytest.mark.parametrize("policy", POLICIES)
def test_changing_the_policy_keeps_the_counts_and_each_favours_the_best(shared, name, given, policy):
    given(a=(20_000, 2000), b=(20_000, 12_000))
    shared.declare(name, "ab", policy=policy, reward_range=[-1, 5])
    assert shared.counts(name) == {"a": (20_000, 2000), "b": (20_000, 12_000)}
    assert shares(shared.select_many(500, name))["b"] > 0.9


def test_a_failed_request_does_not_fail_its_array(shared, name):
    good = {"experiment": name, "arms": [7], "decision_id": 12, "segment": "de"}
    replies = shared.call(
        "POST", "/v1/select", [good, {"experiment": name}, good | {"armz": 1}, 5, good]
    ).json()
    assert replies[0] == replies[4] == {"experiment": name, "decision_id": "12", "arm": "7", "segment": "de"}
    assert [reply["error"]["code"] for reply in replies[1:4]] == ["not_found", "bad_request", "bad_request"]
    assert "armz" in replies[2]["error"]["message"]


def test_rank_gives_different_arms_best_first(shared, name, given):
    shared.declare(name, "abcd")
    given(a=(9000, 900), b=(9000, 8000), c=(9000, 4000), d=(9000, 10))
    ranking = shared.call("POST", "/v1/rank", {"experiment": name, "k": 3}).json()
    assert [answer["arm"] for answer in ranking] == ["b", "c", "a"]
    assert len({answer["decision_id"] for answer in ranking}) == 3
    assert [arm["selections"] for arm in shared.experiment(name)["stats"].values()] == [1, 1, 1, 0]
    assert shared.http.post("/v1/rank", json={"experiment": name, "k": 5}).status_code == 400


@pytest.mark.parametrize("policy", ["ucb1", "thompson", "auto"])
def test_segments_follow_their_own_counts_and_a_new_one_the_whole(shared, name, given, policy):
    shared.declare(name, ["a", "b", "bad"], policy=policy)
    given("de", a=(9000, 5000), b=(9000, 3000), bad=(9000, 0))
    given("fr", a=(9000, 3000), b=(9000, 5000), bad=(9000, 0))
    assert shares(shared.select_many(200, name, segment="de"))["a"] > 0.9
    assert shares(shared.select_many(200, name, segment="fr"))["b"] > 0.9
    assert shared.select(name, segment="new")["arm"] != "bad"


@pytest.mark.parametrize("policy", ["ucb1", "thompson"])
@pytest.mark.parametrize("arms", [None, ["a", "b", "c"]])
def test_shares_are_bounded(shared, name, given, policy, arms):
    shared.declare(name, "abc", policy=policy, min_share=0.1, max_share=0.6)
    given(a=(10**6, 900_000), b=(10**6, 500_000), c=(10**6, 100_000))
    seen = shares(shared.select_many(10_000, name, arms=arms))
    assert seen["a"] == pytest.approx(0.6, abs=0.03)
    assert min(seen["b"], seen["c"]) > 0.08


def test_the_holdout_is_uniform_and_a_user_stays_in_one_group(shared, name, given):
    shared.declare(name, "ab", holdout=0.2)
    given(a=(10**6, 900_000), b=(10**6, 0))
    requests = [{"experiment": name, "user": n} for n in range(10_000)]
    first, second = (shared.call("POST", "/v1/select", requests).json() for _ in range(2))
    assert [each.get("group") for each in first] == [each.get("group") for each in second]
    held = [each for each in first if each.get("group") == "holdout"]
    assert len(held) == pytest.approx(2000, abs=200)
    assert shares(held) == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.06)
    assert {each["propensity"] for each in held} == {0.5}
    assert {(each["arm"], each.get("propensity")) for each in first if "group" not in each} == {("a", None)}


@pytest.mark.parametrize("policy", ["thompson", {"name": "epsilon-greedy", "epsilon": 0.3}])
@pytest.mark.parametrize("arms", [None, ["c", "a", "b"]])
def test_propensities_match_the_observed_shares(shared, name, given, policy, arms):
    shared.declare(name, "abc", policy=policy, max_share=0.7)
    given(a=(100_000, 10_000), b=(100_000, 10_080), c=(100_000, 9950))
    answers = shared.select_many(10_000, name, arms=arms)
    for arm, share in shares(answers).items():
        logged = [answer["propensity"] for answer in answers if answer["arm"] == arm]
        assert sum(logged) / len(logged) == pytest.approx(share, abs=0.025)


def test_an_arm_whose_clicks_are_on_their_way_is_not_taken_for_a_bad_one(shared_site, shared, name):
    shared.declare(name, ["old", "new"], policy="thompson")
    rng, now, clicks = random.Random(1), time.time(), Counter()
    # Clicks come 10 minutes late on average. The new arm is the better, and has been shown for 5 minutes.
    for arm, rate, minutes, each in (("old", 0.2, 55, 200), ("new", 0.3, 5, 1000)):
        for minute in range(minutes):
            at = now - 60 * minute - 30
            shown = [
                {"experiment": name, "arm": arm, "decision_id": f"{arm}{minute}.{n}"} for n in range(each)
            ]
            shared_site.send("impressions", shown, at=at)
            for event in shown:
                if rng.random() < rate and (clicked := at + rng.expovariate(1 / 600)) < now:
                    clicks[arm] += 1
                    value = b'{"experiment":"%s","decision_id":"%s","reward":1}' % (
                        name.encode(),
                        event["decision_id"].encode(),
                    )
                    shared_site.producer.send(
                        shared_site.topic("rewards"), value, timestamp_ms=int(clicked * 1000)
                    )
    eventually(lambda: shared.counts(name), {"old": (11_000, clicks["old"]), "new": (5000, clicks["new"])})
    assert clicks["new"] / 5000 < clicks["old"] / 11_000 / 2
    eventually(lambda: shares(shared.select_many(200, name)).get("new", 0) > 0.9, timeout=10)
