from dataclasses import dataclass

import numpy as np

from worker.bandit.evidence import Evidence, Floats
from worker.bandit.policies.base import Field, IndexPolicy


@dataclass(frozen=True)
class Ucb1Tuned(IndexPolicy):
    """`mean + sqrt(ln t / n * min(1/4, variance + sqrt(2 ln t / n)))`.

    Auer, Cesa-Bianchi and Fischer (2002).
    """

    name = "ucb1-tuned"

    def index(self, evidence: Evidence, pulls: Floats, field: Field) -> Floats:
        doubt = np.log(field.pulls) / pulls
        return evidence.mean + np.sqrt(doubt * np.minimum(0.25, evidence.variance + np.sqrt(2 * doubt)))
