from dataclasses import dataclass

import numpy as np

from worker.bandit.evidence import Evidence, Floats
from worker.bandit.policies.base import Field, IndexPolicy


@dataclass(frozen=True)
class UcbNormal(IndexPolicy):
    """`mean + sqrt(16 * sample variance * ln(t - 1) / n)`; an arm with under `8 ln t` pulls goes first.

    UCB1-NORMAL of Auer, Cesa-Bianchi and Fischer (2002). It takes the spread of the rewards from the data,
    so a wide `reward_range` costs it nothing.
    """

    name = "ucb-normal"

    def index(self, evidence: Evidence, pulls: Floats, field: Field) -> Floats:
        count = np.maximum(evidence.impressions, 2.0)
        variance = evidence.variance * count / (count - 1)
        bound = evidence.mean + np.sqrt(16 * variance * np.log(np.maximum(field.pulls - 1, 1.0)) / pulls)
        return np.where(pulls < 8 * np.log(field.pulls), np.inf, bound)
