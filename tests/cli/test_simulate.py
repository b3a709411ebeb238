import json
import time

import pytest
from click.testing import CliRunner

from tests.support.direct import Direct
from worker.cli.main import main

RATES = "test,arm,impressions,clicks\n1,a,100,0\n1,b,50,50\n2,a,10,5\n2,b,10,5\n2,c,10,2\n1,b,50,30\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(arguments, file=""):
        (tmp_path / "in.csv").write_text(file, encoding="utf-8")
        return CliRunner().invoke(main, ["simulate", *arguments.split()], catch_exceptions=False)

    return run


@pytest.fixture
def policies(run):
    return lambda arguments, file="": json.loads(run(arguments + " --json", file).stdout)["policies"]


@pytest.mark.parametrize(
    ("source", "file", "warning"),
    [
        (
            "rates",
            "test,arm,impressions,clicks\nSpring,a,9,1\nspring,b,9,2\n",
            "'Spring' and 'spring' count as two tests",
        ),
        ("rates", "arm,impressions,clicks\nAd 1,9,1\nad-1,9,2\n", "'Ad 1' and 'ad-1' count as two arms"),
        ("table", "Blue,blue\n0,1\n1,0\n", "'Blue' and 'blue' count as two arms"),
    ],
)
def test_names_that_differ_only_in_spelling_get_a_warning(run, source, file, warning):
    assert warning in run(f"--{source} in.csv --rounds 2", file).stderr


def test_arms_of_different_tests_may_be_spelt_differently(run):
    assert run("--rates in.csv --rounds 2", RATES.replace("2,a", "2,A")).stderr == ""


def test_figures_come_in_the_order_asked_and_add_up(policies):
    found = policies(
        "--means 0.3,0.7,0.5 --policy thompson --policy ucb1:c=1.5 --rounds 1e3 --batch 30 --seed 1"
    )
    assert [each["policy"] for each in found] == ["thompson", "ucb1:c=1.5"]
    for each in found:
        assert sum(each["pulls"]) == pytest.approx(1000)
        assert each["regret"] == pytest.approx(0.4 * each["pulls"][0] + 0.2 * each["pulls"][2])
        assert each["reward"] == pytest.approx(700 - each["regret"], abs=6)
        assert 0 < each["regret_se"] < 2


def test_a_seed_repeats_a_run_whatever_else_is_asked(policies):
    setting = "--means 1%,5% --rounds 300 --batch 10 --delay 50 --policy auto --seed"
    assert policies(f"{setting} 4") == policies(f"--policy ucb1 {setting} 4")[1:] != policies(f"{setting} 5")


@pytest.mark.parametrize("batch", [1, 10])
def test_a_table_pays_what_its_row_says(policies, batch):
    table = "a,b\n" + "1,1\n" * 30 + "0,0\n" * 20
    assert {each["reward"] for each in policies(f"--table in.csv --batch {batch}", table)} == {30}
    assert policies("--table in.csv --rounds 7", table)[0]["reward"] == 7
    (found,) = policies(f"--table in.csv --policy ucb1 --batch {batch}", "a,b\n" + "0,1\n" * 50)
    assert found["reward"] == pytest.approx(found["pulls"][1]) == pytest.approx(50 - found["regret"])


def test_columns_that_are_not_arms_are_left_out_aloud(run):
    result = run("--table in.csv --json", "round;a;b;remarks\n1;0;1,0;\n2;TRUE;1;checked\n3;0;0;\n")
    assert json.loads(result.stdout)["arms"] == ["a", "b"]
    assert "'round' is left out" in result.stderr
    assert "'remarks' is left out" in result.stderr


def test_rates_give_the_mean_over_tests(policies):
    (found,) = policies("--rates in.csv --policy ucb1 --rounds 600 --batch 600 --seed 1", RATES)
    assert found["regret"] == pytest.approx((300 * 0.8 + 200 * 0.3) / 2, rel=0.03)
    assert found["pulls"] == pytest.approx([250, 250, 100], rel=0.03)


def test_like_takes_the_means_of_a_live_experiment(site):
    now, events = time.time(), [{"experiment": "home", "arm": arm, "event_count": 100} for arm in "ab"]
    clicks = events[1] | {"reward": 1, "event_count": 25}
    Direct(site.settings).count(("impressions", now, events), ("rewards", now, clicks))
    found = json.loads(site.run("simulate", "--like", "home", "--rounds", "2", "--json").stdout)
    assert (found["arms"], found["policies"][0]["regret"]) == (["a", "b"], 0.25)
    assert "'away'" in site.run("simulate", "--like", "away", check=False).stderr


def test_the_trace_shows_what_each_choice_was_made_from(run):
    lines = run("--table in.csv --trace", "no,yes\n" + "0,1\n" * 4).stdout.splitlines()
    assert "bounds [  inf   inf]" in lines[1]
    assert (
        lines[3] == "round   3  counts [  1   1]  sums [  0   1]  bounds [1.177 2.177]  chose yes  earned 1"
    )
    assert lines[-1].split() == ["ucb1", "1.0", "-", "3.0", "75.0%"]


def test_a_plot_keeps_names_as_text(run, tmp_path):
    run("--table in.csv --plot out.svg", "$\\frac$,_b\n" + "0,1\n" * 9)
    drawn = (tmp_path / "out.svg").read_text()
    assert drawn.count("$\\frac$") == drawn.count("<!-- _b -->") == 2


@pytest.mark.parametrize(
    ("arguments", "file", "message"),
    [
        ("", "", "Give one of --means"),
        ("--means .5 --rates in.csv", RATES, "Give one of --means"),
        ("--means 0.3,7", "", "'7' is not a chance from 0 to 1"),
        ("--means 0.3,nan", "", "'nan' is not a chance"),
        ("--means .5 --policy ucb", "", "there is no policy 'ucb'"),
        ("--means .5 --policy ucb1:c", "", "'c' is not PARAMETER=NUMBER"),
        ("--means .5 --rounds 0", "", "'0' is not a whole number"),
        ("--means .5 --plot out.txt", "", "must end in .png"),
        ("--means .5 --plot none/out.png", "", "there is no folder none"),
        ("--table in.csv", "a,b\n1,0\n2,1\n0,1\n", "line 3, column 'a': '2' must be 0 or 1"),
        ("--table in.csv", "arm,clicks\na,50\nb,70\n", "no column of 0s and 1s"),
        ("--table in.csv --rounds 3", "a,b\n1,0\n0,1\n", "only 2 rows"),
        ("--rates in.csv", RATES + "3,a,5,6\n", "line 8, column 'clicks': '6' must not exceed"),
        ("--rates in.csv", RATES + "3,a,0,0\n", "arm 'a' of test '3' has no impressions"),
    ],
)
def test_bad_input_is_named(run, arguments, file, message):
    result = run(arguments, file)
    assert result.exit_code != 0
    assert message in result.stderr
