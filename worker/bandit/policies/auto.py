from dataclasses import dataclass

import numpy as np

from worker.bandit.evidence import Evidence, Floats
from worker.bandit.policies.base import Field, IndexPolicy

# Fitted on two fifths of the Upworthy tests and on simulated arms. Regret is flat around both.
_PRIOR_CLICKS = 8.0
_EXPLORATION = 0.6


@dataclass(frozen=True)
class Auto(IndexPolicy):
    """`asin(sqrt(p)) + sqrt(0.6 ln(1 + (t / n - 1) / K) / (2 n + w))`, among K candidates.

    - p is the arm's mean under a prior of w impressions, or about 8 clicks, at the mean of a typical arm.
    - On the arcsine scale noise is the same at every rate, and twice the squared distance is close to the
      KL divergence: this is a KL index in closed form.
    - The logarithm is small for an arm that has had its even share, and grows as `ln t` for one left behind.
    - Rewards that vary less than clicks count for more impressions each, so a wide range costs little.
    """

    name = "auto"

    def index(self, evidence: Evidence, pulls: Floats, field: Field) -> Floats:
        typical, count, dispersion = evidence.everyone.typical, evidence.impressions, evidence.dispersion
        prior = dispersion * (_PRIOR_CLICKS * (1 - typical) / typical)
        # Overdue pulls count as misses, or an arm that is never shown would stay typical for ever.
        if np.count_nonzero(overdue := evidence.overdue):
            overdue = overdue * (pulls > count)  # but not in its second chance
        mean = (count * evidence.mean + prior * typical) / (count + overdue + prior)
        neglect = np.log1p(np.maximum(field.pulls / pulls - 1, 0.0) / field.arms)
        bonus = np.sqrt(_EXPLORATION * dispersion * neglect / (2 * pulls + prior))
        return np.asarray(np.arcsin(np.sqrt(mean)) + bonus)

    def as_mean(self, index: Floats) -> Floats:
        return np.where(np.isinf(index), index, np.sin(np.minimum(index, np.pi / 2)) ** 2)
