import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from worker.cli.main import main

HEADER = "arm,reward,propensity\n"
SMALL = HEADER + "a,1,0.5\nb,0,0.25\na,0,0.8\nb,1,0.2\n"


@pytest.fixture
def run(tmp_path):
    def run(log, *arguments):
        (path := tmp_path / "log.csv").write_text(log, encoding="utf-8")
        return CliRunner().invoke(main, ["evaluate", str(path), *arguments], catch_exceptions=False)

    return run


@pytest.fixture
def judged(run):
    def judged(log, *arguments):
        result = run(log, "--json", *arguments)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)["policies"]

    return judged


def logged(rows, chances, means=(0.3, 0.7, 0.5), seed=0, price=1):
    rng = np.random.default_rng(seed)
    arms = rng.choice(len(chances), rows, p=chances)
    rewards = price * (rng.random(rows) < np.take(means, arms))
    return HEADER + "".join(f"{a},{r},{chances[a]}\n" for a, r in zip(arms, rewards, strict=True))


def test_ips_and_snips_are_their_formulas_in_the_order_asked(judged):
    only_b, uniform = judged(SMALL, "--policy", "arm:b", "--policy", "uniform")
    assert (only_b["policy"], only_b["ips"], only_b["snips"]) == ("arm:b", 5 / 4, pytest.approx(5 / 9))
    assert (uniform["ips"], uniform["snips"]) == pytest.approx((3.5 / 4, 3.5 / 6.125))


def test_columns_may_have_other_names_and_many_neighbours(judged):
    others = "".join(f",f{column}" for column in range(500))
    wide = SMALL.replace(HEADER, "Item ID,click,p\n").replace("\n", others + "\n")
    names = "--arm-column=item_id", "--reward-column=click", "--propensity-column=p"
    assert judged(wide, *names) == judged(SMALL)


@pytest.mark.parametrize(("means", "price"), [((0.3, 0.7, 0.5), 1), ((0.01, 0.01, 0.01), 25)])
def test_both_intervals_cover_the_truth_under_heavy_weights(judged, means, price):
    truth = price * np.mean(means)
    found = [judged(logged(2000, (0.01, 0.9, 0.09), means, seed, price))[0] for seed in range(60)]
    assert np.mean([each["lower"] <= truth <= each["upper"] for each in found]) >= 0.9
    assert np.mean([each["ips_lower"] <= truth <= each["ips_upper"] for each in found]) >= 0.9


def test_a_log_without_clicks_does_not_prove_a_rate_of_zero(judged):
    (found,) = judged(logged(1000, (0.5, 0.5), (0, 0)))
    assert (found["snips"], found["lower"], found["upper"]) == pytest.approx((0, 0, 0.0038), abs=1e-4)


@pytest.mark.parametrize("policy", ["ucb1:c=1.5", "thompson", "auto"])
def test_a_replayed_policy_learns_the_best_arm_that_the_log_avoided(judged, policy):
    (found,) = judged(logged(40_000, (0.7, 0.1, 0.2), price=5), "--policy", policy, "--batch", "10")
    assert found["effective_rows"] == pytest.approx(4000, rel=0.1)
    assert (found["snips"], found["ips"]) == pytest.approx((5 * 0.69, 5 * 0.69), rel=0.06)


def test_a_replay_is_not_biased_by_propensities_that_change(judged):
    early = logged(10_000, (0.9, 0.1), (1, 0))
    late = logged(10_000, (0.1, 0.9), (0, 1)).removeprefix(HEADER)
    (found,) = judged(early + late, "--policy", "epsilon-greedy:epsilon=1", "--batch", "10")
    assert found["snips"] == pytest.approx(0.5, abs=0.04)


def test_a_seed_repeats_a_replay_even_from_a_pipe(judged):
    log, options = logged(1000, (0.4, 0.3, 0.3)), ["--policy", "ucb1", "--seed", "7"]
    command = [sys.executable, "-m", "worker", "evaluate", "/dev/stdin", "--json", *options]
    piped = subprocess.run(command, input=log, text=True, capture_output=True, check=True)
    assert json.loads(piped.stdout)["policies"] == judged(log, *options) != judged(log, *options[:2])


def test_a_log_of_ucb1_answers_is_judged_on_one_experiments_holdout(run, judged):
    rows = SMALL.removeprefix(HEADER).replace("\n", ",home,holdout\n")
    log = "arm,reward,propensity,experiment,group\n" + rows + "a,1,,home,\nz,1,1,cart,holdout\n"
    assert "line 7, column 'experiment': 'cart' follows rows of 'home'" in run(log).stderr
    refusal = run(log, "--experiment", "home").stderr
    assert "line 6, column 'propensity': '' gives no propensity" in refusal
    assert "--holdout-only" in refusal
    assert judged(log, "--experiment", "home", "--holdout-only") == judged(SMALL)
    assert "no row with experiment 'hom'" in run(log, "--experiment", "hom").stderr
    assert "needs the column 'experiment'" in run(SMALL, "--experiment", "home").stderr


REFUSALS = {
    "no column 'propensity'. If it has another name": ("arm,reward\na,1\n", "uniform"),
    "no column 'arm' among 'item', 'reward'. Name your columns": ("item,reward\na,1\n", "uniform"),
    "line 6, column 'propensity': '0' is not a chance": (SMALL + "a,1,0\n", "uniform"),
    "'50' is not a chance": (SMALL + "a,1,50\n", "uniform"),
    "'' gives no reward. Write 0": (SMALL + "a,,0.5\n", "uniform"),
    "'1e200' is too large": (SMALL + "a,1e200,0.5\n", "uniform"),
    "never shows 'c'. Its arms are 'a', 'b'": (SMALL, "arm:c"),
    "no policy 'ucb2'": (SMALL, "ucb2"),
    "every propensity is 1": (HEADER + "a,1,1\nb,0,1\n", "arm:a"),
    "weights average 0.25, not 1": (HEADER + "a,1,1\n" * 1500 + "a,1,0.5\nb,0,0.5\n" * 250, "arm:b"),
    "rows are worth only 2": (HEADER + "a,1,0.999\n" * 2000 + "b,0,0.001\n" * 2, "arm:b"),
    "cannot teach a policy about 2 arms": (SMALL, "ucb1"),
    "more than 10,000 arms": (HEADER + "".join(f"u{user},1,0.5\n" for user in range(10_001)), "uniform"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_question_that_the_log_cannot_answer_is_refused(run, message):
    log, policy = REFUSALS[message]
    result = run(log, "--policy", policy)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_an_arm_missing_from_a_few_rows_gets_a_warning(run):
    result = run(HEADER + "a,1,1\n" * 1000 + "a,1,0.5\nb,0,0.5\n" * 4500, "--policy", "arm:b")
    assert result.exit_code == 0
    assert "Doubt the figures for 'arm:b': its weights average 0.90" in result.stderr


def test_two_spellings_of_an_arm_get_a_warning(run):
    assert "'b' and 'B.' count as two arms" in run(SMALL + "B.,1,0.5\n").stderr
    assert run(SMALL).stderr == ""


def test_the_table_shows_a_name_as_it_is(run):
    output = run(SMALL.replace("b,", "[red]:smile:,"), "--policy", "arm:[red]:smile:").stdout
    assert output.splitlines()[-1].split()[:2] == ["arm:[red]:smile:", "0.55556"]
