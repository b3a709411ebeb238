"""Plays a policy against a problem, many runs side by side. Memory does not grow with the rounds."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from worker.bandit.choice import Rules, choose, tally
from worker.bandit.evidence import Bools, Evidence, Floats, Ints
from worker.bandit.policies import IndexPolicy, Policy
from worker.bandit.policies.base import Field
from worker.lab.late import LateClicks
from worker.lab.problems import Problem
from worker.lab.spread import spread

_CELLS = 2000  # runs times arms that are played side by side
_CHECKPOINTS = 200


@dataclass(frozen=True)
class Plan:
    rounds: int
    runs: int = 1  # of each test
    batch: int = 1
    delay: float = 0.0  # the mean rounds that a click takes
    seed: int = 0


class Moment(NamedTuple):
    """The runs after a batch, by run and arm. The arrays change in place."""

    late: LateClicks | None
    pulls: Floats
    clicks: Floats  # earned, whether or not they have arrived

    def evidence(self) -> Evidence:
        """What the policy will choose from next."""
        if self.late:
            return Evidence.of(self.late.effective_impressions(), self.late.clicks, self.late.clicks)
        return Evidence.of_clicks(self.pulls, self.clicks)


@dataclass(frozen=True)
class Outcome:
    """Means over all runs of all tests, in reward units."""

    rounds: Ints  # the checkpoints
    regret: Floats  # at each checkpoint
    regret_se: Floats  # 0 for a single run
    reward: float
    pulls: Floats
    first_run: Floats  # impressions and clicks, by checkpoint and arm: (2, checkpoints, arms)


def simulate(
    policy: Policy, problem: Problem, plan: Plan, advance: Callable[[int], object] = lambda pulls: None
) -> Outcome:
    """`advance` is told now and then how many more pulls have been made."""
    rng = np.random.default_rng(plan.seed)
    batches = math.ceil(plan.rounds / plan.batch)
    marks = np.unique(np.linspace(0, batches, _CHECKPOINTS + 1).round().astype(np.intp))[1:]
    rounds = np.minimum(marks * plan.batch, plan.rounds)
    regrets, pulls, clicks = np.zeros((2, len(marks))), np.zeros(len(problem.arms)), 0.0
    first_run = np.zeros((2, len(marks), len(problem.arms)))
    for group, means in enumerate(groups(problem, plan.runs)):
        moments = play(policy, means, plan, rng, problem.table)
        gaps, width = means.max(-1, keepdims=True) - means, means.shape[1]
        for at, (skip, played) in enumerate(np.diff([marks, rounds], prepend=0).T.tolist()):
            moment = next(itertools.islice(moments, skip - 1, None))
            regret = (moment.pulls * gaps).sum(-1)
            regrets[:, at] += regret.sum(), regret @ regret
            if group == 0:
                first_run[:, at, :width] = moment.pulls[0], moment.clicks[0]
            advance(played * len(means))
        pulls[:width] += moment.pulls.sum(0)
        clicks += moment.clicks.sum()
    runs, (low, high) = plan.runs * len(problem.tests), problem.reward_range
    mean, square = regrets / runs
    error = np.sqrt(np.maximum(square - mean * mean, 0.0) / max(runs - 1, 1))
    reward = low * plan.rounds + (high - low) * clicks / runs
    return Outcome(rounds, (high - low) * mean, (high - low) * error, reward, pulls / runs, first_run)


def play(
    policy: Policy, means: Floats, plan: Plan, rng: Generator, table: Bools | None = None
) -> Iterator[Moment]:
    """Yields after every batch. `means` is (runs, arms)."""
    late = LateClicks(means.shape, plan.delay, plan.batch, rng) if plan.delay else None
    moment = Moment(late, np.zeros(means.shape), np.zeros(means.shape))
    return (_batches if late or plan.batch > 1 else _pulls)(policy, means, plan, rng, table, moment)


def _pulls(
    policy: Policy, means: Floats, plan: Plan, rng: Generator, table: Bools | None, moment: Moment
) -> Iterator[Moment]:
    """Feedback after every pull. Here the time goes into the number of numpy calls, so they are few."""
    (runs, width), (_, pulls, clicks) = means.shape, moment
    starts, ones = width * np.arange(runs), np.ones(runs)
    chances, flat_pulls, flat_clicks = means.ravel(), pulls.ravel(), clicks.ravel()
    for done in range(plan.rounds):
        seen = Evidence.of_clicks(pulls, clicks)
        if isinstance(policy, IndexPolicy):
            arms = policy.best(seen, pulls, Field(float(done or 1), width), rng)
        else:
            arms = policy.draw(seen, rng)
        cells = starts + arms
        flat_pulls[cells] += ones
        flat_clicks[cells] += rng.random(runs) < chances[cells] if table is None else table[done, arms]
        yield moment


def _batches(
    policy: Policy, means: Floats, plan: Plan, rng: Generator, table: Bools | None, moment: Moment
) -> Iterator[Moment]:
    late, pulls, clicks = moment
    for done in range(0, plan.rounds, plan.batch):
        size, seen = min(plan.batch, plan.rounds - done), moment.evidence()
        if table is None:
            shown = spread(policy, seen, size, rng)
            won = rng.binomial(shown.astype(np.intp), means).astype(np.float64)
        else:
            shown, won = _read_off(Rules(policy), seen, table[done : done + size], rng)
        pulls += shown
        clicks += won
        if late:
            late.add(shown, won, size)
        yield moment


def _read_off(rules: Rules, seen: Evidence, rows: Bools, rng: Generator) -> tuple[Floats, Floats]:
    """The impressions and clicks of a batch that meets these rows of the table."""
    arms, width = choose(rules, seen, len(rows), rng).arms, rows.shape[1]
    paid = np.where(rows[np.arange(len(rows)), arms], arms, width)
    return tally(arms, width), tally(paid, width + 1)[:, :width]


def groups(problem: Problem, runs: int) -> Iterator[Floats]:
    """The means of every run, (runs, arms), in groups that have the same number of arms."""
    for width in dict.fromkeys(map(len, problem.tests)):
        tests = np.array([test for test in problem.tests if len(test) == width])
        count = len(tests) * runs
        size = math.ceil(count / math.ceil(count * width / _CELLS))
        for start in range(0, count, size):
            yield tests[np.arange(start, min(start + size, count)) // runs]
