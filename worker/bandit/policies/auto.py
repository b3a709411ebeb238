from dataclasses import dataclass

import numpy as np

from worker.bandit.evidence import Evidence, Floats
from worker.bandit.policies.base import IndexPolicy


@dataclass(frozen=True)
class Auto(IndexPolicy):
    """An index for rare clicks and many similar arms, with a prior pooled from the experiment's arms."""

    name = "auto"

    def index(self, evidence: Evidence, pulls: Floats, total: Floats) -> Floats:
        typical, dispersion = evidence.everyone.mean, evidence.everyone.dispersion
        prior = 3 * dispersion / typical
        count = evidence.impressions
        mean = (count * evidence.mean + prior * typical) / (count + evidence.overdue + prior)
        doubt = 0.15 * dispersion * np.log(np.maximum(total / pulls, 1.0)) / (pulls + prior)
        index: Floats = np.sin(np.minimum(np.arcsin(np.sqrt(mean)) + np.sqrt(doubt), np.pi / 2)) ** 2
        return index
