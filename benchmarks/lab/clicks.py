import numpy as np

from benchmarks.lab.common import at_most, near, regrets
from worker.lab.problems import Problem, from_rates
from worker.lab.simulator import groups

SKIPPED = "skipped: --data names no folder with upworthy.csv", None


def _tests(data):
    return from_rates(data / "upworthy.csv").tests if data and (data / "upworthy.csv").exists() else None


def _regret(policy, tests, rounds, batch, runs=1):
    each = [regrets(policy, means, rounds, batch) for means in groups(Problem([], tests), runs)]
    return np.concatenate(each).mean()


def upworthy(data):
    """mean regret over the Upworthy tests, 100,000 rounds in batches of 100"""
    if not (tests := _tests(data)):
        yield SKIPPED
        return
    yield near("even split", np.mean([10**5 * (test.max() - test.mean()) for test in tests]), 431)
    for policy, expected in {"ucb1": 338, "ucb1-tuned": 164, "kl-ucb": 108}.items():
        yield near(policy, _regret(policy, tests, 10**5, 100), expected)
    fitted = [test for number, test in enumerate(tests) if number % 5 in (1, 2)]
    unseen = [test for number, test in enumerate(tests) if number % 5 not in (1, 2)]
    auto, thompson = (
        [_regret(policy, part, 10**5, 100, runs=3) for part in (fitted, unseen)]
        for policy in ("auto", "thompson")
    )
    whole = [np.average(parts, weights=[len(fitted), len(unseen)]) for parts in (auto, thompson)]
    yield near("thompson", whole[1], 70)
    yield at_most("auto over thompson, all tests", *whole, 0.75)
    yield at_most("auto over thompson, tests that it was not fitted on", auto[1], thompson[1], 0.75)


def long_horizons(data):
    """auto over thompson on every fifth Upworthy test (none was used in fitting), in 1,000 batches"""
    if not (tests := _tests(data)):
        yield SKIPPED
        return
    for rounds in 10**6, 10**7:
        found = (
            _regret(policy, tests[::5], rounds, rounds // 1000, runs=4) for policy in ("auto", "thompson")
        )
        yield at_most(f"{rounds:,} rounds", *found, 1.2)


def many_arms(_):
    """400 problems with means 0.015 exp(0.3 z), 100,000 rounds in batches of 100"""
    rng, ratios = np.random.default_rng(2024), []
    for arms, expected in {10: 156, 20: 299, 50: 648}.items():
        tests = list(0.015 * np.exp(0.3 * rng.standard_normal((400, arms))))
        auto, thompson = (_regret(policy, tests, 10**5, 100) for policy in ("auto", "thompson"))
        ratios.append(auto / thompson)
        yield near(f"{arms} arms, thompson", thompson, expected)
        yield f"{arms} arms, auto: {auto:.1f}, or {ratios[-1]:.3f} of that", None
    yield f"the mean of the three: {np.mean(ratios):.3f}, at most 0.55", np.mean(ratios) <= 0.55
