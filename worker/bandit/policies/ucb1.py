from dataclasses import dataclass

import numpy as np

from worker.bandit.evidence import Evidence, Floats
from worker.bandit.policies.base import Field, IndexPolicy, require_number


@dataclass(frozen=True)
class Ucb1(IndexPolicy):
    """`mean + sqrt(c ln t / n)`. Auer, Cesa-Bianchi and Fischer (2002), where c is 2."""

    name = "ucb1"
    c: float = 2.0

    def __post_init__(self) -> None:
        require_number("c", self.c, 1e-9, 1000)

    def index(self, evidence: Evidence, pulls: Floats, field: Field) -> Floats:
        return evidence.mean + np.sqrt(self.c * np.log(field.pulls) / pulls)
