"""Checks the verdict, the lift and `evaluate` against known truths: python -m benchmarks.statistics"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from worker.bandit.choice import Rules, choose, tally
from worker.bandit.evidence import Evidence
from worker.bandit.intervals import moments
from worker.bandit.lift import Group, estimate_lift
from worker.bandit.policies import parse_policy
from worker.bandit.verdict import has_won

POLICIES = "thompson", "auto", "ucb1"
RUNS, BATCH, HOLDOUT = 600, 100, 0.05

# A child's peak memory starts at its parent's, so a small process stands between.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def campaign(policy, means, rounds, holdout=0.0):
    """Yields after every batch: impressions and clicks by group (bandit, holdout), run and arm."""
    rules, rng = Rules(parse_policy(policy)), np.random.default_rng(0)
    impressions, clicks = np.zeros((2, 2, RUNS, len(means)))
    held = round(holdout * BATCH)
    for _ in range(rounds // BATCH):
        evidence = Evidence.of(impressions.sum(0), clicks.sum(0), clicks.sum(0))
        arms = choose(rules, evidence, BATCH - held, rng).arms, rng.integers(len(means), size=(RUNS, held))
        shown = np.array([tally(group, len(means)) for group in arms])
        impressions += shown
        clicks += rng.binomial(shown.astype(int), means)
        yield impressions, clicks


def winner_rate(policy, means, rounds, holdout=0.0):
    """The share of runs that ever name a best arm the winner; so with equal arms, a false winner."""
    named = np.zeros(RUNS, dtype=bool)
    for groups in campaign(policy, means, rounds, holdout):
        impressions, clicks = (counts.sum(0) for counts in groups)
        named |= (has_won(moments(impressions, clicks, clicks, (0, 1))) & np.equal(means, max(means))).any(-1)
    return named.mean()


def lift_coverage(policy, means, rounds):
    """The worse of the absolute and the relative interval. The truth is that of the arms really shown."""
    *_, (impressions, clicks) = campaign(policy, means, rounds, HOLDOUT)
    uniform, absolute, relative = np.mean(means), [], []
    for shown, won in zip(impressions.swapaxes(0, 1), clicks.sum(-1).T, strict=True):
        lift = estimate_lift(*map(Group, shown.sum(-1), won, won), (0, 1))
        truth = shown[0] @ means / shown[0].sum() - uniform
        absolute.append(lift.absolute.lower <= truth <= lift.absolute.upper)
        if lift.relative:
            relative.append(lift.relative.lower <= truth / uniform <= lift.relative.upper)
    return min(np.mean(absolute), np.mean(relative))


def simulated_rows():
    clear = [([0.3, 0.7, 0.5], 5000), ([0.02, 0.04], 40_000)]
    sections = {
        ("false winner, at most 5%", winner_rate, 0, 0.05): [
            ([0.02] * 2, 100_000),
            ([0.02] * 5, 50_000),
            ([0.5] * 2, 100_000),
        ],
        ("true winner, no holdout, no target", winner_rate, 0, 1): clear,
        ("true winner, with a holdout, at least 80%", partial(winner_rate, holdout=HOLDOUT), 0.8, 1): clear,
        ("lift covered, at least 90%", lift_coverage, 0.9, 1): [
            ([0.02, 0.03, 0.04], 5000),
            ([0.02, 0.03, 0.04], 50_000),
            ([0.02] * 5, 20_000),
            ([0.3, 0.7, 0.5], 5000),
        ],
    }
    for (title, measure, least, most), settings in sections.items():
        for means, rounds in settings:
            rates = {policy: measure(policy, means, rounds) for policy in POLICIES}
            figures = ", ".join(f"{policy} {rate:.1%}" for policy, rate in rates.items())
            met = all(least <= rate <= most for rate in rates.values())
            yield f"{title}: {means}, {rounds:,} rounds: {figures}", met


def evaluate(*arguments):
    """The first policy's figures, CPU seconds and peak MiB."""
    command = [
        sys.executable,
        "-c",
        MEASURED,
        sys.executable,
        "-m",
        "worker",
        "evaluate",
        "--json",
        *arguments,
    ]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    result, usage = output.rstrip().rsplit("\n", 1)
    return json.loads(result)["policies"][0], *map(float, usage.split())


def open_bandit_rows(data):
    if not data or not (log := data / "open_bandit_men_bts.csv").exists():
        print("skipped the Open Bandit values: --data names no folder with open_bandit_men_bts.csv")
        return
    columns = "--arm-column=item_id", "--reward-column=click", "--propensity-column=propensity_score"
    found, *_ = evaluate(log, *columns)
    ips, snips = round(found["ips"], 7), round(found["snips"], 7)
    yield f"Open Bandit, uniform on bts: IPS {ips}, SNIPS {snips}", (ips, snips) == (0.0030086, 0.0031894)


def long_log_rows():
    rng, means, chances = np.random.default_rng(0), np.array([0.02, 0.03, 0.04]), [0.2, 0.3, 0.5]
    peaks = {}
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log.csv")).open("w") as file:
        file.write("experiment,decision_id,arm,propensity,reward\n")
        for rows in range(100_000, 10_000_001, 100_000):
            arms = rng.choice(3, 100_000, p=chances)
            clicks = rng.random(len(arms)) < means[arms]
            ends = [f"ad-{arm},{chances[arm]},{click}\n" for arm in range(3) for click in (0, 1)]
            kinds = enumerate((2 * arms + clicks).tolist(), rows)
            file.writelines(f"home,d{row},{ends[kind]}" for row, kind in kinds)
            file.flush()
            for policy, truth in [("uniform", 0.03), ("thompson", 0.04)] if rows in (10**6, 10**7) else []:
                found, seconds, peak = evaluate(log, "--policy", policy)
                met = peak < 1.2 * peaks.setdefault(policy, peak) and abs(found["snips"] - truth) < 0.002
                figures = f"{seconds:.1f} CPU s, {peak:.0f} MiB, SNIPS {found['snips']:.4f}"
                yield f"evaluate {policy}, {rows:,} rows, memory flat: {figures}", met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder that holds open_bandit_men_bts.csv")
    missed = 0
    for rows in open_bandit_rows(parser.parse_args().data), simulated_rows(), long_log_rows():
        for text, met in rows:
            print("ok    " if met else "MISSED", text, flush=True)
            missed += not met
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
