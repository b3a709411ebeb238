"""How a batch of selections falls on the arms, at a cost that hardly grows with the batch."""

from functools import lru_cache

import numpy as np
from numpy.random import Generator

from worker.bandit.choice import Rules, choose, tally
from worker.bandit.evidence import Evidence, Floats, row_sums
from worker.bandit.policies import Policy, RandomPolicy
from worker.bandit.policies.base import SECOND_CHANCE, Field

_LISTED = 8  # batches up to this size are chosen one selection after another


def spread(policy: Policy, evidence: Evidence, size: int, rng: Generator) -> Floats:
    """Each arm's count among the `size` selections of `choose`, without listing them."""
    width = evidence.mean.shape[-1]
    if isinstance(policy, RandomPolicy):
        chances = policy.chances(evidence, np.ones(evidence.mean.shape, dtype=bool))
        return rng.multinomial(size, chances).astype(np.float64)
    if size <= _LISTED:
        return tally(choose(Rules(policy), evidence, size, rng).arms, width)

    # As in `choose`, the largest entries win in a table of each arm's index after more and more pulls.
    # But an entry here stands for a streak of pulls, and the streaks lengthen down the table.
    arms = rng.permutation(width)
    evidence = evidence.take(arms)
    pulls = evidence.impressions + evidence.pending
    total = row_sums(pulls) + size / 2
    field = Field(total, width)
    middles, lengths = _streaks(size, 1.6 if total.min() > 30 * size else 1.05)
    table = policy.priority(evidence, pulls, field, middles.reshape(-1, *[1] * pulls.ndim))
    table = np.moveaxis(table, 0, -2).reshape(-1, len(lengths) * width)
    order = np.argsort(-table)[:, :size]
    ends = np.minimum(np.repeat(lengths, width)[order].cumsum(-1), size)
    rows = np.arange(len(table))
    cells = np.tile(np.arange(width), len(lengths))[order] + width * rows[:, None]
    counts = np.bincount(cells.ravel(), np.diff(ends, prepend=0.0).ravel(), pulls.size).reshape(-1, width)

    # An arm whose plain index is above the last one chosen also takes its second chances.
    level = table[rows, order[rows, ends.argmax(-1)]][:, None]
    claims = policy.priority(evidence, evidence.impressions, field).reshape(-1, width) > level + 1e-9
    spared = rng.binomial(size * claims, SECOND_CHANCE / width / 2)  # that is so for about half the batch
    counts = counts * (1 - spared.sum(-1, keepdims=True) / size) + spared
    whole = np.floor(counts.cumsum(-1).round(6) + rng.random((len(rows), 1)))
    return np.asarray(np.diff(whole, prepend=0.0).take(arms.argsort(), -1).reshape(pulls.shape))


@lru_cache(maxsize=8)
def _streaks(size: int, growth: float) -> tuple[Floats, Floats]:
    """The middle and the length of each streak."""
    edges = [0]
    while edges[-1] < size:
        edges.append(min(max(int(edges[-1] * growth + 0.5), edges[-1] + 1), size))
    lengths = np.diff(edges).astype(np.float64)
    return edges[:-1] + (lengths - 1) / 2, lengths
