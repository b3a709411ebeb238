"""From evidence to selections. Serving and the simulator both choose here."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from worker.bandit.evidence import Bools, Evidence, Floats, Ints, RewardRange, row_sums
from worker.bandit.policies import IndexPolicy, Policy, RandomPolicy
from worker.bandit.policies.base import SECOND_CHANCE, Field, sample
from worker.bandit.policies.kl_ucb import KlUcb
from worker.bandit.shares import bound_chances, chances_by_rank

_BLOCK = 256  # selections planned from one table of indexes
_TURN = 64  # requests chosen for at once
_WIDE = 256  # candidates, past which a ranking does not sort them all
_FRESH_SLOTS = 16  # slots of a ranking for which a random policy works out its chances anew


@dataclass(frozen=True)
class Rules:
    """The shares bound each candidate's chance of a selection, or of the first slot of a ranking."""

    policy: Policy
    min_share: float = 0.0
    max_share: float = 1.0

    @property
    def bounded(self) -> bool:
        return self.min_share > 0 or self.max_share < 1


class Choices(NamedTuple):
    arms: Ints  # positions in the evidence
    probabilities: Floats | None  # with which the arms were really drawn; None under an index policy


def choose(rules: Rules, evidence: Evidence, count: int, rng: Generator, step: float = 1.0) -> Choices:
    """`count` selections in a row among all the arms, each adding `step` pending pulls to its arm.

    For evidence of shape (..., K), `arms` is (..., count) and any prefix of it may be used alone.
    `probabilities` is (..., K) and holds for every selection.
    """
    policy = rules.policy
    if isinstance(policy, RandomPolicy):
        chances = _chances(rules, policy, evidence, np.ones(evidence.mean.shape, dtype=bool))
        return Choices(sample(chances, count, rng), chances)
    pulls = evidence.impressions + evidence.pending
    if count == 1 and not rules.bounded:
        spared = rng.random(pulls.shape) < SECOND_CHANCE / pulls.shape[-1]
        arm = policy.best(evidence, np.where(spared, evidence.impressions, pulls), _field(pulls), rng)
        return Choices(arm[..., None], None)
    blocks = []
    while True:
        # A block is planned at one t, so it ends before t has grown by a quarter.
        size = min(count, _BLOCK, max(pulls.shape[-1], int(pulls.sum(-1).min() / step / 4)))
        blocks.append(_block(rules, policy, evidence, pulls, size, rng, step))
        if not (count := count - size):
            return Choices(np.concatenate(blocks, -1), None)
        pulls = pulls + step * tally(blocks[-1], pulls.shape[-1])


def choose_each(
    rules: Rules, evidence: Evidence, candidates: Ints, rng: Generator, k: int = 1, step: float = 1.0
) -> Choices:
    """`k` <= C different arms, best first, for each of R requests with candidates of their own.

    The evidence is (K,). `candidates` is (R, C): distinct positions in the evidence, at least one a row,
    padded with -1. `arms` is (R, k): positions in the evidence, and -1 once a row's candidates run out.
    `probabilities` is (R, k): the chance of each slot's arm, given the slots before it.
    """
    policy = rules.policy
    if len(candidates) > _TURN:
        turns = []
        for start in range(0, len(candidates), _TURN):
            turns.append(
                turn := choose_each(rules, evidence, candidates[start : start + _TURN], rng, k, step)
            )
            chosen = tally(turn.arms[turn.arms >= 0], len(evidence.pending))
            evidence = evidence.with_pending(evidence.pending + step * chosen)
        odds = [turn.probabilities for turn in turns if turn.probabilities is not None]
        return Choices(np.concatenate([turn.arms for turn in turns]), np.concatenate(odds) if odds else None)
    allowed, rows = candidates >= 0, np.arange(len(candidates))[:, None]
    if isinstance(policy, IndexPolicy):
        columns = _rank_by_index(rules, policy, evidence.take(candidates), allowed, k, rng, step)
        return Choices(candidates[rows, columns], None)
    columns, chances = _rank_at_random(rules, policy, evidence.take(candidates), allowed, k, rng)
    return Choices(np.where(chances > 0, candidates[rows, columns], -1), chances)


def work(rules: Rules, candidates: int, k: int) -> int:
    """What one request costs `choose_each`, as the number of times that a candidate is scored."""
    return candidates * (min(k, _FRESH_SLOTS) if k > 1 and isinstance(rules.policy, RandomPolicy) else 1)


def upper_bounds(policy: Policy, evidence: Evidence, reward_range: RewardRange = (0, 1)) -> Floats:
    """Each arm's index in reward units, without pending pulls: inf for an arm that must be tried first.

    A policy that draws at random has no index, so KL-UCB's stands in.
    """
    count = evidence.impressions
    indexed = policy if isinstance(policy, IndexPolicy) else KlUcb()
    index = indexed.index_or_inf(evidence.with_pending(np.zeros(count.shape)), count, _field(count))
    low, high = reward_range
    return low + (high - low) * indexed.as_mean(index)


def tally(arms: Ints, size: int) -> Floats:
    """How often each of `size` arms occurs along the last axis."""
    rows = int(np.prod(arms.shape[:-1]))
    flat = arms.reshape(rows, arms.shape[-1]) + size * np.arange(rows)[:, None]
    return np.bincount(flat.ravel(), None, rows * size).reshape(*arms.shape[:-1], size).astype(np.float64)


def _along(values: NDArray[Any], columns: Ints) -> NDArray[Any]:
    """`take_along_axis` on the last axis. For one row, plain indexing is ten times as quick."""
    return values[columns] if values.ndim == 1 else np.take_along_axis(values, columns, -1)


def _field(pulls: Floats, arms: Floats | None = None) -> Field:
    return Field(np.maximum(row_sums(pulls), 1.0), pulls.shape[-1] if arms is None else arms)


def _chances(rules: Rules, policy: RandomPolicy, evidence: Evidence, allowed: Bools) -> Floats:
    chances = policy.chances(evidence, allowed)
    return bound_chances(chances, rules.min_share, rules.max_share, allowed) if rules.bounded else chances


def _block(
    rules: Rules,
    policy: IndexPolicy,
    evidence: Evidence,
    pulls: Floats,
    size: int,
    rng: Generator,
    step: float,
) -> Ints:
    """The next `size` selections: the largest entries in a table of each arm's index after 0, 1, ... more."""
    field, width = _field(pulls), pulls.shape[-1]
    arms = rng.permutation(width)
    if width > size and pulls.ndim == 1:  # only the leading arms can be reached
        arms = arms[np.argpartition(-policy.priority(evidence, pulls, field)[arms], size)[:size]]
    more = step * np.arange(size, dtype=np.float64).reshape(-1, *[1] * pulls.ndim)
    table = policy.priority(evidence.take(arms), pulls.take(arms, -1), field, more)
    cost = -table.transpose(*range(1, pulls.ndim), 0, -1).reshape(*pulls.shape[:-1], -1)
    cells = np.argpartition(cost, size - 1, -1)[..., :size]
    cost = _along(cost, cells)
    plan: Ints = arms[_along(cells, cost.argsort(-1)) % len(arms)]

    spared = rng.integers(width, size=plan.shape)
    claim = _along(policy.priority(evidence, evidence.impressions, field), spared)
    plan = np.where(
        (claim > 1e-9 - np.sort(cost, -1)) & (rng.random(plan.shape) < SECOND_CHANCE), spared, plan
    )
    if not rules.bounded:
        return plan

    # The planned arm is of rank 0, and the others follow by their present index.
    order = np.lexsort((rng.random(pulls.shape), -policy.index_or_inf(evidence, pulls, field)))
    rank = sample(chances_by_rank(rules.min_share, rules.max_share, np.ones(pulls.shape, bool)), size, rng)
    place = np.take_along_axis(order.argsort(-1), plan, -1)
    return np.where(rank == 0, plan, np.take_along_axis(order, rank - (rank <= place), -1))


def _rank_by_index(
    rules: Rules, policy: IndexPolicy, evidence: Evidence, allowed: Bools, k: int, rng: Generator, step: float
) -> Ints:
    # A request cannot wait to see what the r before it chose, so it supposes for each candidate that any
    # number of them from 0 to r did. The first is exact, and the rest spread over the arms that are close.
    requests, width = allowed.shape
    luck = rng.random(allowed.shape)
    pulls = evidence.impressions + evidence.pending
    field = _field(pulls * allowed, row_sums(allowed))
    pulls += step * np.floor(luck * np.arange(1.0, requests + 1)[:, None])
    pulls = np.where(luck < SECOND_CHANCE / width, evidence.impressions, pulls)
    index = np.where(allowed, policy.index_or_inf(evidence, pulls, field), -np.inf)
    if k == 1 and not rules.bounded:
        return np.asarray(
            np.where(index == index.max(-1, keepdims=True), luck, -1.0).argmax(-1, keepdims=True)
        )
    if width > _WIDE and not rules.bounded:
        return _largest(index, luck, k)
    order = np.lexsort((luck, -index))
    if not rules.bounded:
        return order[:, :k]
    first = sample(chances_by_rank(rules.min_share, rules.max_share, allowed), 1, rng)
    slots = np.arange(k)
    return np.take_along_axis(order, np.where(slots == 0, first, slots - (slots <= first)), -1)


def _largest(index: Floats, luck: Floats, k: int) -> Ints:
    """The columns of each row's `k` largest indexes, in order. Of equal ones, less `luck` comes first."""
    least = np.partition(index, -k, -1)[:, -k, None]
    claim = np.where(index == least, luck, np.where(index > least, luck - 1, luck + 1))
    top = claim.argpartition(k - 1, -1)[:, :k]
    order = np.lexsort((np.take_along_axis(luck, top, -1), -np.take_along_axis(index, top, -1)))
    return np.take_along_axis(top, order, -1)


def _rank_at_random(
    rules: Rules, policy: RandomPolicy, evidence: Evidence, allowed: Bools, k: int, rng: Generator
) -> tuple[Ints, Floats]:
    rows = np.arange(len(allowed))
    columns, chances = np.empty((len(rows), k), np.intp), np.empty((len(rows), k))
    weights = _chances(rules, policy, evidence, allowed)
    columns[:, :1] = sample(weights, 1, rng)
    chances[:, 0] = weights[rows, columns[:, 0]]
    for slot in range(1, min(k, _FRESH_SLOTS)):
        allowed[rows, columns[:, slot - 1]] = False
        weights = (policy.chances(evidence, allowed | ~allowed.any(-1, keepdims=True)) + 1e-100) * allowed
        columns[:, slot : slot + 1] = sample(weights, 1, rng)
        chances[:, slot] = weights[rows, columns[:, slot]] / (weights.sum(-1) + 1e-300)
    if k > _FRESH_SLOTS:
        weights[rows, columns[:, _FRESH_SLOTS - 1]] = 0
        columns[:, _FRESH_SLOTS:], chances[:, _FRESH_SLOTS:] = _draw_in_turn(weights, k - _FRESH_SLOTS, rng)
    return columns, chances


def _draw_in_turn(weights: Floats, count: int, rng: Generator) -> tuple[Ints, Floats]:
    """`count` draws from each row without replacement, and each one's chance given those before it.

    Sorting exponential waiting times, at rates equal to the weights, makes all the draws at once.
    """
    never = np.full(weights.shape, np.inf)
    order = np.divide(rng.exponential(size=weights.shape), weights, out=never, where=weights > 0).argsort(-1)
    drawn = np.take_along_axis(weights, order, -1)
    left = drawn[:, ::-1].cumsum(-1)[:, ::-1]
    return order[:, :count], drawn[:, :count] / (left[:, :count] + 1e-300)
