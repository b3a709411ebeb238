from dataclasses import dataclass

import numpy as np

from worker.bandit.evidence import Bools, Evidence, Floats
from worker.bandit.policies.base import RandomPolicy, require_number


@dataclass(frozen=True)
class EpsilonGreedy(RandomPolicy):
    """A uniform choice with chance `epsilon / (1 + decay * t)`, else the best mean, untried arms first.

    With `decay` above 0 the chance falls as 1 / t, as in Auer, Cesa-Bianchi and Fischer (2002).
    """

    name = "epsilon-greedy"
    epsilon: float = 0.05
    decay: float = 0.0

    def __post_init__(self) -> None:
        require_number("epsilon", self.epsilon, 0, 1)
        require_number("decay", self.decay, 0, 1)

    def chances(self, evidence: Evidence, allowed: Bools) -> Floats:
        count = evidence.impressions
        # Overdue pulls count as misses, or an arm that is not being shown could stay the best for ever.
        pulls = count + evidence.overdue
        worth = np.divide(evidence.mean * count, pulls, out=np.full(count.shape, 2.0), where=pulls > 0)
        worth = np.where(allowed, worth, -1.0)
        best = worth >= worth.max(-1, keepdims=True) - 1e-15
        epsilon = self.epsilon / (1 + self.decay * (count * allowed).sum(-1, keepdims=True))
        chances: Floats = best * ((1 - epsilon) / best.sum(-1, keepdims=True))
        chances += allowed * (epsilon / allowed.sum(-1, keepdims=True))
        return chances
