from dataclasses import dataclass

import numpy as np

from worker.bandit.evidence import TINY, Evidence, Floats
from worker.bandit.policies.base import Field, IndexPolicy

_NEWTON_STEPS = 3


@dataclass(frozen=True)
class KlUcb(IndexPolicy):
    """The largest q with `n KL(mean, q) <= ln t`. Garivier and Cappé (2011), without the `ln ln t` term."""

    name = "kl-ucb"

    def index(self, evidence: Evidence, pulls: Floats, field: Field) -> Floats:
        return kl_bound(evidence.mean, np.log(field.pulls) / pulls)


def kl_bound(mean: Floats, divergence: Floats) -> Floats:
    """The q above `mean` at which the Bernoulli `KL(mean, q)` reaches `divergence`."""
    p = np.minimum(np.maximum(mean, TINY), 1 - TINY)
    miss, divergence = 1 - p, np.maximum(divergence, TINY)
    # Newton's method in y = ln((1 - p) / (1 - q)), where KL is convex and soon nearly straight. The first
    # guess is right both for a small divergence and for a large one.
    y = (
        np.sqrt(2 * p * divergence + divergence * divergence / 4) * np.sqrt(miss)
        + divergence * (1 - miss / 2)
    ) / miss
    for _ in range(_NEWTON_STEPS):
        gap = -miss * np.expm1(-y)  # q - p
        y -= (miss * y - p * np.log1p(gap / p) - divergence) * (p + gap) / gap
    bound: Floats = p - miss * np.expm1(-y)
    return bound
